"""Each objective's batches, built on the host. A batch depends on nothing but its arguments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fastlm.models.inputs import IGNORED
from fastlm.text.corpus import Corpus

Ids = NDArray[np.int64]
IS_RANDOM = 1  # transformers' next-sentence label; 0 is a true pair
_CHOSEN, _MASKED, _REPLACED = 0.15, 0.8, 0.1


def random_windows(corpus: Corpus, rows: int, length: int, random: Generator) -> Ids:
    """(rows, length) runs of consecutive tokens; shorter if the corpus is."""
    length = min(length, len(corpus.tokens))
    starts = random.integers(len(corpus.tokens) - length + 1, size=(rows, 1))
    return corpus.tokens[starts + np.arange(length)].astype(np.int64)


def stream_windows(corpus: Corpus, rows: int, length: int, seed: int, step: int) -> Ids:
    """(2, rows, length + 1): the text and its reverse, each row going on from the previous step's last token.

    Rows start evenly spaced round the corpus, which is read as a ring.
    """
    size = len(corpus.tokens)
    starts = np.random.default_rng(seed).integers(size) + np.arange(rows)[:, None] * size // rows
    positions = (starts + step * length + np.arange(length + 1)) % size
    return corpus.tokens[np.stack([positions, size - 1 - positions])].astype(np.int64)


@dataclass(frozen=True)
class BertIds:
    """The ids of BERT's special tokens, and of all the others."""

    pad: int
    cls: int
    sep: int
    mask: int
    words: Ids


def mask_tokens(ids: Ids, vocabulary: BertIds, random: Generator) -> tuple[Ids, Ids]:
    """Inputs and labels. Of each row's words 15% are chosen, and at least one; special tokens never are."""
    is_word = np.isin(ids, vocabulary.words)
    # Rounding at random keeps the share at 15% in short rows too.
    counts = np.maximum(1, np.floor(_CHOSEN * is_word.sum(1) + random.random(len(ids))))
    ranks = np.where(is_word, random.random(ids.shape), np.inf).argsort(1).argsort(1)
    chosen = is_word & (ranks < counts[:, None])
    fate = random.random(ids.shape)
    disguises = np.select(
        [fate < _MASKED, fate < _MASKED + _REPLACED],
        [vocabulary.mask, random.choice(vocabulary.words, ids.shape)],
        default=ids,
    )
    return np.where(chosen, disguises, ids), np.where(chosen, ids, IGNORED)


def _masked_batch(
    rows: Sequence[tuple[list[int], list[int]]], vocabulary: BertIds, random: Generator
) -> dict[str, Ids]:
    """BERT's keyword arguments for rows that each have a first and a second segment."""
    lengths = np.array([[len(first), len(first) + len(second)] for first, second in rows])
    positions = np.arange(lengths.max())
    real = positions < lengths[:, 1:]
    ids = np.full(real.shape, vocabulary.pad)
    ids[real] = [token for first, second in rows for token in first + second]
    inputs, labels = mask_tokens(ids, vocabulary, random)
    return {
        "input_ids": inputs,
        "attention_mask": real.astype(np.int64),
        "token_type_ids": (real & (positions >= lengths[:, :1])).astype(np.int64),
        "labels": labels,
    }


@dataclass
class MaskedWindows:
    """Single passages, for a model that predicts masked tokens alone."""

    corpus: Corpus
    vocabulary: BertIds
    length: int

    def batch(self, rows: int, random: Generator) -> dict[str, Ids]:
        windows, ids = random_windows(self.corpus, rows, self.length - 2, random).tolist(), self.vocabulary
        return _masked_batch([([ids.cls, *window, ids.sep], []) for window in windows], ids, random)


class SentencePairs:
    """Pairs of passages that meet at a sentence boundary, and as many that do not."""

    def __init__(self, corpus: Corpus, vocabulary: BertIds, length: int) -> None:
        self.corpus, self.vocabulary, self.boundaries = corpus, vocabulary, corpus.boundaries
        self.passage_length = (length - 3) // 2
        passages = (self._after(index) for index in range(len(self.boundaries)))
        first = next(passages, None)
        if first is None or all(_start_alike(first, passage) for passage in passages):
            raise ValueError(
                "BERT's next-sentence pairs need documents of two or more different sentences, in the "
                "held-out last tenth of the text too. Punctuation or a line end ends a sentence. A blank "
                "line ends a document: if one follows every sentence, remove them"
            )

    def batch(self, rows: int, random: Generator) -> dict[str, Ids]:
        """BERT's keyword arguments for `rows` masked pairs, true and random in turn."""
        order = (np.arange(rows) + random.integers(2)) % 2
        pairs = [self._pair(label, random) for label in order]
        return _masked_batch(pairs, self.vocabulary, random) | {"next_sentence_label": order}

    def _pair(self, label: int, random: Generator) -> tuple[list[int], list[int]]:
        index = int(random.integers(len(self.boundaries)))
        second = self._after(index)
        if label == IS_RANDOM:
            # Drawn as true ones are, so that neither length nor style gives the label away.
            others = (other for other in self._all_from(random) if not _start_alike(other, second))
            if (other := next(others, None)) is None:
                return self._pair(label, random)
            second = other
        return [self.vocabulary.cls, *self._before(index), self.vocabulary.sep], [
            *second,
            self.vocabulary.sep,
        ]

    def _all_from(self, random: Generator) -> Iterator[list[int]]:
        count = len(self.boundaries)
        start = int(random.integers(count))
        return (self._after((start + offset) % count) for offset in range(count))

    def _before(self, index: int) -> list[int]:
        boundary, starts = self.boundaries[index], self.corpus.document_starts
        start = starts[starts.searchsorted(boundary) - 1]
        return self.corpus.tokens[max(start, boundary - self.passage_length) : boundary].tolist()

    def _after(self, index: int) -> list[int]:
        boundary, starts = self.boundaries[index], self.corpus.document_starts
        end = starts[starts.searchsorted(boundary)]
        return self.corpus.tokens[boundary : min(end, boundary + self.passage_length)].tolist()


def _start_alike(one: list[int], other: list[int]) -> bool:
    """Whether one passage is the start of the other, so that it would be a true sequel wherever that is."""
    return one[: len(other)] == other[: len(one)]
