"""Replacing words that BERT finds far less likely than another in their place.

Each word is masked in turn. A candidate's evidence is its log-probability less the word's, and it must
exceed the cost of mistaking the one for the other, which is least for a near spelling.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer

from fastlm.inference.masked import log_chances, mask_id
from fastlm.inference.results import Correction, Edit
from fastlm.inference.rows import Frame, Row
from fastlm.models.bert import BERT
from fastlm.text.splitting import documents

_CANDIDATES = 50
_CONTEXT = 32  # tokens on each side, within the sentence
_WORDS_AT_ONCE = 4096
# In nats: the cost of one and of two slips of the keys, and of an unrelated word, which must also be likely.
_SLIP_COSTS, _UNRELATED_COST, _UNRELATED_CHANCE = {1: 5.0, 2: 9.0}, 12.0, 0.5
_NEIGHBOURS = 2  # a wrong word makes this many on each side look wrong too


class _Word(NamedTuple):
    text: str
    start: int
    before: list[int]
    tokens: list[int]
    after: list[int]


class _Proposal(NamedTuple):
    worth: float  # its log-probability less its cost
    token: int
    text: str
    chance: float


class Corrector:
    def __init__(self, model: BERT, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer
        self.frame, self.mask = Frame(tokenizer), mask_id(model, tokenizer)
        self.room = model.config.max_length - self.frame.specials
        self.specials = {id for id, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self.spelling = functools.cache(lambda token: tokenizer.decode([token]).strip())

    def __call__(self, text: str, margin: float) -> Correction:
        if math.isnan(margin):
            raise ValueError("the margin must be a number")
        found = [edit for words in self._words(text) for edit in self._edits(text, words, margin)]
        edits = sorted(found, key=lambda edit: edit.start)
        kept = zip([0, *(edit.end for edit in edits)], edits, strict=False)
        parts = [text[start : edit.start] + edit.replacement for start, edit in kept]
        return Correction("".join(parts) + text[edits[-1].end if edits else 0 :], edits)

    def _words(self, text: str) -> Iterator[list[_Word]]:
        """The words to check, some thousands at a time."""
        words, offset = [], 0
        for sentence in (sentence for document in documents(text) for sentence in document):
            offset = text.index(sentence, offset)
            words += self._words_of(
                sentence, self.tokenizer.encode(sentence, add_special_tokens=False), offset
            )
            offset += len(sentence)
            if len(words) >= _WORDS_AT_ONCE:
                yield words
                words = []
        yield words

    def _words_of(self, sentence: str, encoding: Encoding, offset: int) -> Iterator[_Word]:
        ids, offsets, owners = encoding.ids, encoding.offsets, encoding.word_ids
        for _, group in groupby(range(len(ids)), owners.__getitem__):
            members = list(group)
            first, last, end = members[0], members[-1] + 1, offsets[members[-1]][1]
            word = sentence[offsets[first][0] : end].lstrip()
            side = min(_CONTEXT, (self.room - len(members)) // 2)
            is_name = word[1:] != word[1:].lower() or (first > 0 and word[:1].isupper())
            if word.isalpha() and not is_name and side > 0 and self.specials.isdisjoint(ids[first:last]):
                context = ids[max(0, first - side) : first], ids[first:last], ids[last : last + side]
                yield _Word(word, offset + end - len(word), *context)

    def _edits(self, text: str, words: Sequence[_Word], margin: float) -> Iterator[Edit]:
        proposals, own = self._propose(text, words)
        evidence = {index: proposal.worth - own[index] for index, proposal in proposals.items()}
        changed: set[int] = set()
        for index in sorted(evidence, key=evidence.__getitem__, reverse=True):
            word, proposal = words[index], proposals[index]
            near = range(
                index - min(_NEIGHBOURS, len(word.before)), index + 1 + min(_NEIGHBOURS, len(word.after))
            )
            if evidence[index] > margin and changed.isdisjoint(near):
                changed.add(index)
                spelling = proposal.text.capitalize() if word.text[0].isupper() else proposal.text
                yield Edit(word.text, spelling, word.start, word.start + len(word.text), proposal.chance)

    def _propose(self, text: str, words: Sequence[_Word]) -> tuple[dict[int, _Proposal], dict[int, float]]:
        """The best candidate of each word that has one, and the log-probability of those words."""
        proposals, own = {}, {}
        for indices, chances in log_chances(self.model, *self._masked([(word, 0, 1) for word in words])):
            first_pieces = chances[range(len(indices)), [words[index].tokens[0] for index in indices]]
            rankings = (x.tolist() for x in (*chances.topk(min(_CANDIDATES, chances.shape[1])), first_pieces))
            for index, scores, tokens, score in zip(indices, *rankings, strict=True):
                if proposal := self._best(text, words[index], tokens, scores):
                    proposals[index], own[index] = proposal, score if len(words[index].tokens) == 1 else 0.0
        # A word of several pieces is scored piece by piece, with the later ones still masked.
        sizes = {index: len(words[index].tokens) for index in proposals}
        pieces = [(index, piece) for index, size in sizes.items() if size > 1 for piece in range(size)]
        queries = [(words[index], piece, sizes[index] - piece) for index, piece in pieces]
        for indices, chances in log_chances(self.model, *self._masked(queries)):
            for row, (index, piece) in zip(chances.cpu(), (pieces[n] for n in indices), strict=True):
                own[index] += float(row[words[index].tokens[piece]])
        return proposals, own

    def _masked(self, queries: Sequence[tuple[_Word, int, int]]) -> tuple[list[Row], list[int]]:
        """For each (word, pieces shown, masks), a row and the column of its first mask."""
        rows = [
            self.frame([*word.before, *word.tokens[:shown], *[self.mask] * masks, *word.after])
            for word, shown, masks in queries
        ]
        return rows, [self.frame.slots[0] + len(word.before) + shown for word, shown, _ in queries]

    def _best(self, text: str, word: _Word, tokens: list[int], scores: list[float]) -> _Proposal | None:
        found = []
        for token, score in zip(tokens, scores, strict=True):
            if [token] == word.tokens:
                break  # the rest are less likely than the word itself
            if (spelling := self.spelling(token)).isalpha() and (cost := _cost(word, spelling, score)):
                found.append(_Proposal(score - cost, token, spelling, math.exp(score)))
        space = " " if word.before and text[word.start - 1] == " " else ""
        # A token that only continues a word is not what its own spelling would become here.
        fitting = (
            proposal
            for proposal in sorted(found, reverse=True)
            if self.tokenizer.encode(space + proposal.text, add_special_tokens=False).ids == [proposal.token]
        )
        return next(fitting, None)


def _cost(word: _Word, spelling: str, score: float) -> float | None:
    a, b = word.text.lower(), spelling.lower()
    if a == b:
        return None
    if (
        abs(len(a) - len(b)) <= 2
        and 2 * (count := slips(a, b)) <= max(len(a), len(b))
        and count in _SLIP_COSTS
    ):
        return _SLIP_COSTS[count]
    return _UNRELATED_COST if len(word.tokens) == 1 and score > math.log(_UNRELATED_CHANCE) else None


def slips(a: str, b: str) -> int:
    """The fewest letters to add, drop, change or swap with a neighbour, to make `a` into `b`."""
    table = [list(range(len(b) + 1))]
    for i, x in enumerate(a):
        row = [i + 1]
        for j, y in enumerate(b):
            swapped = table[-2][j - 1] if i and j and (x, y) == (b[j - 1], a[i - 1]) else math.inf
            row.append(int(min(table[-1][j] + (x != y), 1 + min(table[-1][j + 1], row[j], swapped))))
        table.append(row)
    return table[-1][-1]
