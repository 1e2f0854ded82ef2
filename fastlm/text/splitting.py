"""Cutting text into documents, sentences, and pieces that can be tokenised apart."""

import re
from collections.abc import Iterable, Iterator

_BLANK_LINE = re.compile(r"\n\s*\n")
_SENTENCE_END = re.compile(r"""\n|[.!?]["'”’)\]]{0,3}[ \t]+|[。！？][”’」』）]{0,3}""")
# No tokenizer joins a word to the white space after it. The last such place in a block, best first:
_CUTS = [re.compile(rf"(?s).*{end}") for end in (r"\S(?=\s*?\n)", r"\S(?=\s)", "[。！？]")]
_LONGEST_SENTENCE = 1_000


def documents(text: str) -> list[list[str]]:
    """Documents end at blank lines; their sentences end at line ends and at sentence punctuation."""
    return [found for found in passages(text) if found]


def passages(piece: str) -> list[list[str]]:
    """`documents` and the empty ones too, so that the first always continues the previous piece's last."""
    return [_sentences(block) for block in _BLANK_LINE.split(piece)]


def _sentences(text: str) -> list[str]:
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    pieces = (text[start:end].strip() for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return [piece for piece in pieces if piece]


def pieces(blocks: Iterable[str]) -> Iterator[str]:
    """The same text, cut where a line ends; failing that, a word or a sentence."""
    blocks = iter(blocks)
    piece = next(blocks, "")
    for block in blocks:
        cut = next((match.end() for pattern in _CUTS if (match := pattern.match(block))), len(block))
        yield piece + block[:cut]
        piece = block[cut:]
    yield piece


def next_sentence(rest: str, length: int) -> int:
    """Where a sentence first starts in `rest`, the end of a text of `length` characters.

    A long text without punctuation or line ends is cut anywhere, and a short one is not cut.
    """
    if len(rest) >= length:
        return 0
    if match := _SENTENCE_END.search(rest, 0, _LONGEST_SENTENCE):
        return match.end()
    return 0 if length > _LONGEST_SENTENCE else len(rest)
