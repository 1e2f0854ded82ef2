"""Laying out a task's examples as the rows that a model reads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, models, processors

from fastlm.inference.rows import Frame, Row, cut_rows, token_ids, windows
from fastlm.inference.words import Pieces, Words, pieces_of, split_words
from fastlm.text.tasks.examples import Example
from fastlm.text.tasks.task import Task

_AT_ONCE = 5_000  # texts; a tokenizer's own results take some hundred bytes a token


class Item(NamedTuple):
    """What a batch counts as one: an example, or a window of a long one."""

    example: int
    rows: list[Row]  # one, or one a choice, or one for each order of a pair
    target: Any  # the example's; for a window, its words' tags or the answer's first and last column
    places: Sequence[int] = ()  # the column that stands for each word to be tagged

    @property
    def tokens(self) -> int:
        return sum(len(row.ids) for row in self.rows)


@dataclass(frozen=True)
class Encoder:
    """ELMo has no `tokenizer`: its rows hold words in place of ids, and types tell a pair's texts apart."""

    task: Task
    tokenizer: Tokenizer | None

    def __call__(self, examples: Sequence[Example]) -> list[Item]:
        """Long texts are read in windows for tags and answers. Others lose their ends, with a warning."""
        if self.task.kind not in ("tagging", "span"):
            return self._sequences(examples)
        arrange = self._tagged if self.task.kind == "tagging" else self._spans
        firsts = range(0, len(examples), _AT_ONCE)
        return [item for first in firsts for item in arrange(examples[first : first + _AT_ONCE], first)]

    def _frame(self, texts: int) -> Frame:
        if self.tokenizer is not None and not self.task.delimiters:
            return Frame(self.tokenizer, texts)
        framer = Tokenizer(models.BPE())
        marks = list(zip(("start", "delimiter", "extract"), self.task.delimiters, strict=False))
        layouts = ("start $A extract", "start $A delimiter $B extract") if marks else ("$A", "$A $B:1")
        framer.post_processor = processors.TemplateProcessing(*layouts, special_tokens=marks)
        return Frame(framer, texts)

    def _room(self, frame: Frame) -> int:
        if self.task.max_length < frame.specials + len(frame.slots):
            raise ValueError(f"a limit of {self.task.max_length} tokens leaves no room for text")
        return self.task.max_length - frame.specials

    def _passes(self, example: Example) -> list[tuple[str, ...]]:
        if self.task.kind == "choice":
            context = (" ".join(example.texts),) if example.texts else ()
            return [(*context, choice) for choice in example.choices]
        if self.task.kind == "similarity" and self.task.delimiters:  # GPT reads the two texts unequally
            return [example.texts, example.texts[::-1]]
        return [example.texts]

    def _sequences(self, examples: Sequence[Example]) -> list[Item]:
        passes = [self._passes(example) for example in examples]
        columns = list(zip(*(texts for own in passes for texts in own), strict=True))
        distinct = list(dict.fromkeys(text for column in columns for text in column))
        tokens: dict[str, list[Any]] = {}
        for texts in (distinct[first : first + _AT_ONCE] for first in range(0, len(distinct), _AT_ONCE)):
            if self.tokenizer is None:
                tokens.update(zip(texts, (words.strings() for words in split_words(texts)), strict=True))
            else:
                tokens.update(zip(texts, token_ids(self.tokenizer, texts), strict=True))
        split = [[tokens[text] for text in column] for column in columns]
        rows = iter(cut_rows(self._frame(len(columns)), split, self.task.max_length) if examples else ())
        return [Item(n, list(islice(rows, len(own))), examples[n].target) for n, own in enumerate(passes)]

    def _tagged(self, examples: Sequence[Example], first: int) -> Iterator[Item]:
        """BERT tags a word at its first piece, and GPT at its last, which alone has seen all of it."""
        frame, causal = self._frame(1), bool(self.task.delimiters)
        room, texts = self._room(frame), [example.texts for example in examples]
        split = (
            map(_whole, texts) if self.tokenizer is None else pieces_of(self.tokenizer, split_words(texts))
        )
        for number, (example, (ids, starts, ends)) in enumerate(zip(examples, split, strict=True), first):
            # A word that the tokenizer removes, such as a control character, borrows a neighbour's piece.
            anchors = (ends - 1 if causal else starts).clip(0, max(len(ids) - 1, 0))
            for window in windows(max(len(ids), 1), room, causal):
                start = window.tokens.start
                words = slice(
                    *np.searchsorted(anchors, [start + window.kept.start, start + window.kept.stop])
                )
                if places := (anchors[words] - start + frame.slots[0]).tolist():
                    target = example.target and example.target[words]
                    yield Item(number, [frame(ids[window.tokens])], target, places)

    def _spans(self, examples: Sequence[Example], first: int) -> Iterator[Item]:
        """A window that lacks the answer is taught to point at its first token."""
        assert self.tokenizer is not None
        frame, limit = self._frame(2), self.task.max_length
        questions = token_ids(self.tokenizer, [example.texts[0] for example in examples])
        answers = [Words(example.texts[1], example.target) for example in examples]
        for n, (ids, starts, ends) in enumerate(pieces_of(self.tokenizer, answers)):
            if not ids or len(questions[n]) + frame.specials > limit * 3 // 4:
                cause = f"leaves too few of {limit} tokens for its context" if ids else "has no context"
                raise ValueError(f"question {first + n + 1} {cause}")
            for tokens, _ in windows(len(ids), self._room(frame) - len(questions[n])):
                inside = (tokens.start <= starts) & (starts < ends) & (ends <= tokens.stop)
                shift = frame.slots[1] - 1 + len(questions[n]) - tokens.start
                columns = (np.stack([starts, ends - 1], 1)[inside] + shift).tolist()
                yield Item(first + n, [frame(questions[n], ids[tokens])], columns[0] if columns else [0, 0])


def _whole(words: Sequence[Any]) -> Pieces:
    return Pieces(list(words), np.arange(len(words)), np.arange(len(words)) + 1)
