"""Replacing words that BERT finds far less likely than another in their place.

Each word is masked in turn. A candidate's evidence is its log-probability less the word's, and it must
exceed the cost of mistaking the one for the other, which is least for a slip of one key.
"""

import functools
import math
import string
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

from tokenizers import Tokenizer
from torch import Tensor

from fastlm.inference.masked import log_chances, mask_id
from fastlm.inference.results import Correction, Edit
from fastlm.inference.rows import Frame, token_ids
from fastlm.models.bert import BERT
from fastlm.text.splitting import documents

SLIP_COST, UNRELATED_COST = 5.0, 12.0  # in nats
_UNRELATED_CHANCE = 0.5  # an unrelated word must also be this likely
_CONTEXT = 32  # tokens on each side, within the sentence
_NEIGHBOURS = 2  # a wrong word makes this many on each side look wrong too
_WORDS_AT_ONCE, _LONGEST_WORD, _LARGEST_ALPHABET = 4096, 24, 80


class _Word(NamedTuple):
    text: str
    start: int
    space: str  # what precedes it, which byte-level tokens take in
    before: list[int]
    tokens: list[int]
    after: list[int]


class _Proposal(NamedTuple):
    worth: float  # its log-probability less its cost
    text: str
    log_chance: float


class Corrector:
    def __init__(self, model: BERT, tokenizer: Tokenizer, text: str) -> None:
        self.model, self.tokenizer, self.text = model, tokenizer, text
        self.frame, self.mask = Frame(tokenizer), mask_id(model, tokenizer)
        self.specials = {id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        letters = dict.fromkeys(filter(str.islower, string.ascii_lowercase + text))
        self.alphabet = "".join(letters)[:_LARGEST_ALPHABET]
        self.near_words = functools.cache(self._near_words)

    def run(self, margin: float) -> Correction:
        if math.isnan(margin):
            raise ValueError("the margin must be a number")
        edits, words = [], self._words()
        while some := list(islice(words, _WORDS_AT_ONCE)):
            edits += sorted(self._edits(some, margin), key=lambda edit: edit.start)
        ends = [0, *(edit.end for edit in edits)]
        parts = [
            self.text[end : edit.start] + edit.replacement for end, edit in zip(ends, edits, strict=False)
        ]
        return Correction("".join(parts) + self.text[ends[-1] :], edits)

    def _words(self) -> Iterator[_Word]:
        offset = 0
        for sentence in (sentence for document in documents(self.text) for sentence in document):
            offset = self.text.index(sentence, offset)
            yield from self._words_of(sentence, offset)
            offset += len(sentence)

    def _words_of(self, sentence: str, offset: int) -> Iterator[_Word]:
        """Leaves out names, numbers and what the tokenizer does not know."""
        encoding = self.tokenizer.encode(sentence, add_special_tokens=False)
        ids, offsets, room = (
            encoding.ids,
            encoding.offsets,
            self.model.config.max_length - self.frame.specials,
        )
        for _, group in groupby(range(len(ids)), encoding.word_ids.__getitem__):
            members = list(group)
            first, last, end = members[0], members[-1] + 1, offsets[members[-1]][1]
            word = sentence[offsets[first][0] : end].lstrip()
            start, side = end - len(word), min(_CONTEXT, (room - len(members)) // 2)
            is_name = word[1:] != word[1:].lower() or (first > 0 and word[:1].isupper())
            is_word = (
                word.isalpha() and len(word) <= _LONGEST_WORD and self.specials.isdisjoint(ids[first:last])
            )
            if is_word and not is_name and side > 0:
                context = ids[max(0, first - side) : first], ids[first:last], ids[last : last + side]
                yield _Word(word, offset + start, " " * (sentence[start - 1 : start] == " "), *context)

    def _edits(self, words: Sequence[_Word], margin: float) -> Iterator[Edit]:
        proposals, evidence = self._weigh(words)
        changed: set[int] = set()
        for index in sorted(evidence, key=evidence.__getitem__, reverse=True):
            word, proposal = words[index], proposals[index]
            left, right = (min(_NEIGHBOURS, len(side)) for side in (word.before, word.after))
            if evidence[index] > margin and changed.isdisjoint(range(index - left, index + right + 1)):
                changed.add(index)
                end = word.start + len(word.text)
                yield Edit(word.text, proposal.text, word.start, end, math.exp(proposal.log_chance))

    def _weigh(self, words: Sequence[_Word]) -> tuple[dict[int, _Proposal], dict[int, float]]:
        """The best candidate of each word that has one, and its worth less the word's log-probability."""
        proposals, evidence, pieces = {}, {}, []
        for index, chances in self._masked([(word, 0, 1) for word in words]):
            tokens = words[index].tokens
            if proposal := max(self._proposals(words[index], chances), default=None):
                proposals[index], evidence[index] = proposal, proposal.worth
                if len(tokens) == 1:
                    evidence[index] -= float(chances[tokens[0]])
                else:
                    pieces += [(index, piece) for piece in range(len(tokens))]
        # A word of several pieces is scored piece by piece, with the later ones still masked.
        queries = [(words[index], piece, len(words[index].tokens) - piece) for index, piece in pieces]
        for query, chances in self._masked(queries):
            index, piece = pieces[query]
            evidence[index] -= float(chances[words[index].tokens[piece]])
        return proposals, evidence

    def _masked(self, queries: Sequence[tuple[_Word, int, int]]) -> Iterator[tuple[int, Tensor]]:
        """For each (word, pieces shown, masks): its index, and the log-probabilities at its first mask."""
        rows = [
            self.frame([*word.before, *word.tokens[:shown], *[self.mask] * masks, *word.after])
            for word, shown, masks in queries
        ]
        columns = [self.frame.slots[0] + len(word.before) + shown for word, shown, _ in queries]
        for indices, chances in log_chances(self.model, rows, columns):
            yield from zip(indices, chances.cpu(), strict=True)

    def _proposals(self, word: _Word, chances: Tensor) -> Iterator[_Proposal]:
        costs = [(*near, SLIP_COST) for near in self.near_words(word.text, word.space).items()]
        best = int(chances.numpy().argmax())
        if len(word.tokens) == 1 and chances[best] > math.log(_UNRELATED_CHANCE):
            found = self._whole_words([self.tokenizer.decode([best]).strip()], word.text, word.space)
            costs += [(*other, UNRELATED_COST) for other in found.items()]
        scores = chances[[token for token, _, _ in costs]].tolist()
        for (token, spelling, cost), score in zip(costs, scores, strict=True):
            if [token] != word.tokens:
                yield _Proposal(score - cost, spelling, score)

    def _near_words(self, word: str, space: str) -> dict[int, str]:
        return self._whole_words(slips(word.lower(), self.alphabet), word, space)

    def _whole_words(self, spellings: Sequence[str], word: str, space: str) -> dict[int, str]:
        """Those that would be one token in the word's place, by that token, and capitalised like the word."""
        spellings = [x.capitalize() if word[0].isupper() else x for x in spellings if x.isalpha()]
        found: dict[int, str] = {}
        for ids, spelling in zip(
            token_ids(self.tokenizer, [space + x for x in spellings]), spellings, strict=True
        ):
            if len(ids) == 1 and ids[0] not in self.specials and spelling.lower() != word.lower():
                found.setdefault(ids[0], spelling)
        return found


def slips(word: str, alphabet: str) -> list[str]:
    """What a word becomes with two neighbours swapped, or one letter dropped, added or changed."""
    cuts = [(word[:place], word[place:]) for place in range(len(word) + 1)]
    found = [left + right[1] + right[0] + right[2:] for left, right in cuts[:-2]]
    found += [left + right[1:] for left, right in cuts[:-1]]
    for letter in alphabet:
        found += [left + letter + right for left, right in cuts]
        if len(word) > 1:  # with its only letter changed, nothing of the word is left
            found += [left + letter + right[1:] for left, right in cuts[:-1]]
    return list(dict.fromkeys(found))
