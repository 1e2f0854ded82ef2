"""Tokenised text as flat files, which are written as a stream and read through memory maps."""

import json
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_COLUMNS = ("tokens", "boundaries", "document_starts", "counts", "spellings", "spelling_starts")


@dataclass(frozen=True)
class Corpus:
    """A token at or beyond `len(counts)` is a word outside the vocabulary, kept by its spelling."""

    tokens: NDArray[Any]
    boundaries: NDArray[np.int64]  # where one sentence of a document ends and another starts
    document_starts: NDArray[np.int64]  # the last is the number of tokens
    counts: NDArray[np.int64]  # of each token of the vocabulary
    spellings: NDArray[np.uint8]
    spelling_starts: NDArray[np.int64]

    @classmethod
    def open(cls, folder: Path) -> "Corpus":
        types = json.loads((folder / "types.json").read_text())
        return cls(*(_mapped(folder / name, types[name]) for name in _COLUMNS))

    def rare_word(self, token: int) -> str:
        index = token - len(self.counts)
        return self.spellings[slice(*self.spelling_starts[index : index + 2])].tobytes().decode()


def _mapped(path: Path, dtype: str) -> NDArray[Any]:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


class CorpusWriter(ExitStack):
    """Use it in a `with` statement. Sentences and documents without a token leave no trace."""

    def __init__(self, folder: Path, vocab_size: int, rare_words: bool = False) -> None:
        super().__init__()
        tokens = "int64" if rare_words else np.min_scalar_type(vocab_size).name
        self._types = dict.fromkeys(_COLUMNS, "int64") | {"tokens": tokens, "spellings": "uint8"}
        folder.mkdir()
        (folder / "types.json").write_text(json.dumps(self._types))
        self._files = {name: self.enter_context((folder / name).open("wb")) for name in _COLUMNS}
        self._counts = np.zeros(vocab_size, np.int64)
        self._size = self._document_start = self._spelled = 0
        self._next_rare = vocab_size
        self._append("document_starts", [0])
        self._append("spelling_starts", [0])
        self.callback(lambda: self._append("counts", self._counts))

    def add(self, passages: Iterable[Iterable[Sequence[int]]]) -> None:
        """Adds passages of sentences. The first continues the open document; each other starts a new one."""
        tokens: list[int] = []
        boundaries = []
        for index, sentences in enumerate(passages):
            if index:
                self.end_document()
            for ids in sentences:
                if ids and self._size > self._document_start:
                    boundaries.append(self._size)
                tokens += ids
                self._size += len(ids)
        self._append("boundaries", boundaries)
        written = self._append("tokens", tokens)
        np.add.at(self._counts, written[written < len(self._counts)], 1)

    def end_document(self) -> None:
        if self._size > self._document_start:
            self._document_start = self._size
            self._append("document_starts", [self._size])

    def spell(self, word: str) -> int:
        """Stores a word that is outside the vocabulary, and returns a token for it."""
        self._spelled += self._files["spellings"].write(word.encode())
        self._append("spelling_starts", [self._spelled])
        self._next_rare += 1
        return self._next_rare - 1

    def _append(self, name: str, values: Any) -> NDArray[Any]:
        array = np.asarray(values, self._types[name])
        self._files[name].write(array.tobytes())
        return array
