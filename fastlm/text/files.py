"""Reading a user's text files."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

BLOCK = 1 << 15  # characters
_ADVICE = "if it is text in another encoding, name that with --encoding (such as utf-16, gbk or cp1252)"
# Python decodes ahead of what it hands out, so its own error cannot give the line. A mark in the text can.
_UNDECODABLE = "\udfff"
codecs.register_error("fastlm.mark", lambda error: (_UNDECODABLE, error.end))
_FAULT = re.compile(f"[\0{_UNDECODABLE}]")


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    """A file's text, with plain newlines and no byte-order mark. Refuses an empty or binary file."""
    return "".join(read_blocks(path, encoding))


def read_blocks(path: str | Path, encoding: str = "utf-8") -> Iterator[str]:
    """`read_text`, a little at a time."""
    line, blank = 1, True
    for block in _decoded(path, encoding):
        if fault := _FAULT.search(block):
            line += block.count("\n", 0, fault.start())
            cause = (
                "a zero byte, so this looks like a binary file"
                if fault[0] == "\0"
                else f"not {encoding} text"
            )
            raise ValueError(f"{path}, line {line}: {cause}; {_ADVICE}")
        line, blank = line + block.count("\n"), blank and not block.strip()
        yield block
    if blank:
        raise ValueError(f"{path} is empty")


def _decoded(path: str | Path, encoding: str) -> Iterator[str]:
    try:
        with open(path, encoding=encoding, errors="fastlm.mark") as file:
            yield file.read(1).removeprefix("\ufeff") + file.read(BLOCK)
            while block := file.read(BLOCK):
                yield block
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not a text encoding that Python knows") from None
    except UnicodeError as error:  # UTF-16 without a byte-order mark
        raise ValueError(f"{path}, line 1: not {encoding} text ({error}); {_ADVICE}") from None
