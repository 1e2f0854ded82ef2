"""Words, which are the same for every model, and the tokens that make them up."""

import functools
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from fastlm.text.tokenizer_files import word_splitter

_splitter = functools.cache(word_splitter)


class Words(NamedTuple):
    text: str
    spans: list[tuple[int, int]]

    def strings(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]


class Pieces(NamedTuple):
    """A text's tokens. Word w overlaps those from first[w] up to last[w]; none, if it was normalised away."""

    ids: list[int]
    first: NDArray[np.int64]
    last: NDArray[np.int64]


def split_words(texts: Sequence[str | Sequence[str]]) -> list[Words]:
    """A text that is already a list of words keeps them, and is read with a space between each two."""
    strings = [text for text in texts if isinstance(text, str)]
    found = iter(_splitter().encode_batch(strings, add_special_tokens=False))
    return [Words(text, next(found).offsets) if isinstance(text, str) else _joined(text) for text in texts]


def _joined(words: Sequence[str]) -> Words:
    ends = accumulate(len(word) + 1 for word in words)
    spans = [(end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True)]
    return Words(" ".join(words), spans)


def pieces_of(tokenizer: Tokenizer, texts: Sequence[Words]) -> list[Pieces]:
    encodings = tokenizer.encode_batch([words.text for words in texts], add_special_tokens=False)
    found = []
    for words, encoding in zip(texts, encodings, strict=True):
        tokens, spans = (np.array(x, np.int64).reshape(-1, 2) for x in (encoding.offsets, words.spans))
        first = np.searchsorted(tokens[:, 1], spans[:, 0], side="right")
        found.append(Pieces(encoding.ids, first, np.searchsorted(tokens[:, 0], spans[:, 1]).clip(first)))
    return found
