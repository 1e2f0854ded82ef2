"""Training text, which is streamed each time that it is needed and never held whole."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

from fastlm.text.files import BLOCK, read_blocks
from fastlm.text.splitting import next_sentence, pieces

Reader = Callable[[], Iterable[str]]  # gives one text's blocks
_HELD_OUT_SHARE = 0.1
_HELD_OUT_CHARACTERS = 200_000


class Source:
    """Texts less their held-out ends, which are about a tenth of each, and less in a large corpus."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers = [partial(_composed, read) for read in readers]
        digest, self._lengths, self._bytes = hashlib.sha256(), [0] * len(readers), 0
        for index, read in enumerate(self._readers):
            for block in read():
                digest.update(encoded := block.encode())
                self._lengths[index] += len(block)
                self._bytes += len(encoded)
            digest.update(b"\0")
        self.fingerprint = digest.hexdigest()[:16]
        self.held_out = [end for end in self._cut_ends() if end.strip()]

    @classmethod
    def of_files(cls, files: Sequence[str | Path], encoding: str) -> "Source":
        paths = [Path(file).expanduser() for file in files]
        for path in paths:
            if path.is_fifo() or path.is_char_device():
                raise ValueError(f"{path} is a pipe or device; the text is read twice, so save it to a file")
        return cls([partial(read_blocks, path, encoding) for path in paths])

    @classmethod
    def of_texts(cls, texts: Sequence[str]) -> "Source":
        if isinstance(texts, str):
            raise TypeError("texts must be a list of strings")
        return cls([partial(_blocks, text) for text in texts])

    def kept(self) -> Iterator[Iterator[str]]:
        """For each text, the pieces of what is not held out."""
        for read, length in zip(self._readers, self._lengths, strict=True):
            if length:
                yield _between(read(), 0, length)

    def sample(self, size: int) -> list[str]:
        """Kept pieces of about `size` bytes in all, evenly spread; all of them if there are no more."""
        share, owed, chosen = size / max(1, self._bytes), 0.0, []
        for piece in (piece for text in self.kept() for piece in text):
            weight = len(piece.encode())
            if owed >= 0:
                chosen.append(piece)
                owed -= weight
            owed += share * weight
        return chosen

    def alphabet(self) -> list[str]:
        found: set[str] = set()
        for text in self.kept():
            for piece in text:
                found.update(piece)
        return sorted(found)

    def _cut_ends(self) -> Iterator[str]:
        share, owed = min(_HELD_OUT_SHARE, _HELD_OUT_CHARACTERS / max(1, sum(self._lengths))), 0.0
        for index, (read, length) in enumerate(zip(self._readers, self._lengths, strict=True)):
            # What a text is too short to give is taken from later ones: of one-sentence texts, every tenth.
            owed += share * length
            rest = "".join(_between(read(), length - round(owed), length))
            end = rest[next_sentence(rest, length) :]
            owed -= len(end)
            self._lengths[index] -= len(end)
            yield end


def _composed(read: Reader) -> Iterator[str]:
    """Pieces in which an accent and its letter are one character, however they were saved."""
    return (unicodedata.normalize("NFC", piece) for piece in pieces(read()))


def _blocks(text: str) -> Iterator[str]:
    return (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))


def _between(blocks: Iterable[str], start: int, stop: int) -> Iterator[str]:
    offset = 0
    for block in blocks:
        if part := block[max(0, start - offset) : max(0, stop - offset)]:
            yield part
        offset += len(block)
