"""Reading a user's text files."""

from pathlib import Path


def read_text(path: str | Path, encoding: str = "utf-8") -> str:
    """A file's text, with plain newlines and no byte-order mark. Refuses an empty or binary file."""
    advice = "if it is text in another encoding, name that with --encoding (such as utf-16, gbk or cp1252)"
    try:
        text = Path(path).read_text(encoding).removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"--encoding {encoding} is not a text encoding that Python knows") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(f"{path}, line {line}: not {encoding} text; {advice}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ValueError(f"{path}, line {line}: a zero byte, so this looks like a binary file; {advice}")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text
