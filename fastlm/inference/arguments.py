"""Checks of the texts that callers pass."""

from collections.abc import Iterable
from typing import Any


def check_text(text: Any, name: str = "the text") -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"{name} holds undecodable bytes at character {error.start}") from None
    return text


def strings(texts: str | Iterable[str]) -> list[str]:
    """One string is a list of one."""
    listed = [texts] if isinstance(texts, str) else texts
    return [check_text(text, f"text {number}") for number, text in enumerate(listed, 1)]


def strings_or_lists(texts: str | Iterable[Any]) -> list[Any]:
    """Like `strings`, where an item may also be a list or tuple of strings: words, or a pair."""
    return [
        [check_text(part, f"each part of text {number}") for part in text]
        if isinstance(text, list | tuple)
        else check_text(text, f"text {number}")
        for number, text in enumerate([texts] if isinstance(texts, str) else texts, 1)
    ]


def columns(texts: list[Any]) -> list[list[str]]:
    """One column of texts, or two from pairs."""
    if all(isinstance(text, str) for text in texts):
        return [texts]
    if any(isinstance(text, str) or len(text) != 2 for text in texts):
        raise ValueError("give a list of texts, or a list of pairs of texts")
    return [list(column) for column in zip(*texts, strict=True)]
