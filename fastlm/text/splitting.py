"""Cutting text into documents, sentences and a held-out part."""

import re
from collections.abc import Sequence

_BLANK_LINE = re.compile(r"\n\s*\n")
_SENTENCE_END = re.compile(r"""\n|[.!?]["'”’)\]]{0,3}[ \t]+|[。！？][”’」』）]{0,3}""")
_HELD_OUT_SHARE = 0.1
_HELD_OUT_CHARACTERS = 200_000
_LONGEST_SENTENCE = 1_000


def documents(text: str) -> list[list[str]]:
    """Documents end at blank lines; their sentences end at line ends and at sentence punctuation."""
    return [found for block in _BLANK_LINE.split(text) if (found := _sentences(block))]


def _sentences(text: str) -> list[str]:
    ends = [match.end() for match in _SENTENCE_END.finditer(text)]
    pieces = (text[start:end].strip() for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return [piece for piece in pieces if piece]


def hold_out(texts: Sequence[str]) -> tuple[list[str], list[str]]:
    """The texts less their ends, and those ends: about a tenth of each, less in a large corpus."""
    share = min(_HELD_OUT_SHARE, _HELD_OUT_CHARACTERS / max(1, sum(map(len, texts))))
    kept, held, owed = [], [], 0.0
    for text in texts:
        # What a text is too short to give is taken from later ones: of one-sentence texts, every tenth.
        owed += share * len(text)
        cut = _sentence_start(text, len(text) - round(owed))
        owed -= len(text) - cut
        kept.append(text[:cut])
        held.append(text[cut:])
    return [text for text in kept if text.strip()], [text for text in held if text.strip()]


def _sentence_start(text: str, position: int) -> int:
    """Where the next sentence starts; `position` itself in text without punctuation or line ends."""
    if position <= 0:
        return 0
    if match := _SENTENCE_END.search(text, position, position + _LONGEST_SENTENCE):
        return match.end()
    return position if len(text) > _LONGEST_SENTENCE else len(text)
