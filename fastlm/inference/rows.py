"""From text to rows of token ids that fit a model: framed by its special tokens, and cut or windowed."""

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

from fastlm.inference.results import TruncationWarning

_PLACEHOLDER = 2**32 - 1


class Row(NamedTuple):
    ids: list[int]
    types: list[int] | None = None  # None for all zeros


class Frame:
    """The special tokens that a tokenizer puts around one text, or around a pair."""

    def __init__(self, tokenizer: Tokenizer, texts: int = 1) -> None:
        slot = tokenizer.encode("", add_special_tokens=False)
        slot.pad(1, pad_id=_PLACEHOLDER)
        framed = tokenizer.post_process(slot, slot if texts == 2 else None)
        self.ids, self.types = framed.ids, framed.type_ids
        self.slots = [column for column, token in enumerate(self.ids) if token == _PLACEHOLDER]
        self.specials = len(self.ids) - texts

    def __call__(self, *texts: list[int]) -> Row:
        ids, types = self.ids.copy(), self.types.copy() if any(self.types) else None
        for column, text in zip(self.slots[::-1], texts[::-1], strict=True):
            ids[column : column + 1] = text
            if types:
                types[column : column + 1] = [types[column]] * len(text)
        return Row(ids, types)


def token_ids(tokenizer: Tokenizer, texts: Sequence[str]) -> list[list[int]]:
    """Each text's own tokens, with no special ones added."""
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def cut_rows(frame: Frame, columns: Sequence[list[list[int]]], limit: int) -> list[Row]:
    """Rows from one column of texts, or from two. Those past `limit` lose their ends, with a warning."""
    room, rows, count = limit - frame.specials, [], 0
    if room < len(columns):
        raise ValueError(f"a limit of {limit} tokens leaves no room beside the special ones")
    for texts in zip(*columns, strict=True):
        if sum(map(len, texts)) > room:
            texts, count = _shortened(texts, room), count + 1
        rows.append(frame(*texts))
    if count:
        warnings.warn(TruncationWarning(count, limit), stacklevel=5)
    return rows


def _shortened(texts: tuple[list[int], ...], room: int) -> tuple[list[int], ...]:
    """Of a pair the longer text is cut first, as in transformers."""
    if len(texts) == 1:
        return (texts[0][:room],)
    first, second = texts
    kept = min(len(first), len(second), room // 2)
    if len(first) > len(second):
        return first[: room - kept], second[:kept]
    return first[:kept], second[: room - kept]


class Window(NamedTuple):
    tokens: slice  # of the text
    kept: slice  # of the window: the tokens that no other window gives more context


def windows(length: int, room: int, causal: bool = False) -> Iterator[Window]:
    """Windows that overlap by a quarter or more. Their kept parts cover the text once."""
    done = 0
    for start in [*range(0, length - room, room - room // 4), max(0, length - room)]:
        end = min(start + room, length)
        last = end if causal or end == length else end - room // 8
        yield Window(slice(start, end), slice(done - start, last - start))
        done = last
