"""Tokenised text as flat arrays, which is all that batches are drawn from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Encoder = Callable[[Sequence[str]], Iterable[Sequence[int]]]
_SENTENCES_AT_ONCE = 10_000  # a tokenizer's own results take some hundred bytes a token


@dataclass(frozen=True)
class Corpus:
    tokens: NDArray[np.int32]
    sentence_starts: NDArray[np.int64]  # offsets into tokens, the last being their number
    document_starts: NDArray[np.int64]  # likewise

    @classmethod
    def build(cls, documents: Sequence[Sequence[str]], encode: Encoder) -> "Corpus":
        """Encodes documents made of sentences. Sentences and documents without a token leave no trace."""
        sentences = [sentence for document in documents for sentence in document]
        encoded = [
            np.asarray(ids, dtype=np.int32)
            for start in range(0, len(sentences), _SENTENCES_AT_ONCE)
            for ids in encode(sentences[start : start + _SENTENCES_AT_ONCE])
        ]
        starts = np.cumsum([0, *map(len, encoded)])
        first_sentences = np.cumsum([0, *map(len, documents)])
        tokens = np.concatenate([np.empty(0, np.int32), *encoded])
        return cls(tokens, np.unique(starts), np.unique(starts[first_sentences]))
