"""What every reader returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Table:
    """Cells are text as typed. JSON Lines and CoNLL also give lists and objects of text."""

    path: str
    columns: Sequence[str]  # "1", "2"... where the file names none
    rows: Sequence[Sequence[Any]]
    lines: Sequence[int]  # where each row starts
    named: bool = True
    notes: Sequence[str] = ()  # what was passed over, for the user to see

    def index(self, name: str) -> int:
        """The column of this name, in any letter case, or of this number, counted from 1."""
        found = [i for i, column in enumerate(self.columns) if fold(column) == fold(name)]
        if len(found) > 1:
            numbers = " and ".join(str(i + 1) for i in found)
            raise ValueError(f"{self.path}: columns {numbers} are each named {name!r}; give a number")
        if found:
            return found[0]
        if name.isdecimal() and 1 <= int(name) <= len(self.columns):
            return int(name) - 1
        raise ValueError(f"{self.path} has no column {name!r}; it has {self.describe()}")

    def column(self, index: int) -> list[Any]:
        return [row[index] for row in self.rows]

    def describe(self) -> str:
        """Each column with its first value."""
        pairs = zip(self.columns, self.rows[0], strict=True)
        return ", ".join(f"{name!r} (such as {brief(cell)})" for name, cell in pairs)

    def error(self, row: int, cause: str) -> ValueError:
        return ValueError(f"{self.path}, line {self.lines[row]}: {cause}")


def fold(name: str) -> str:
    """A column's name without the case, spaces and punctuation in which its spellings differ."""
    return "".join(filter(str.isalnum, name.casefold())) or name


def brief(cell: Any) -> str:
    text = repr(cell)
    return text if len(text) <= 40 else f"{text[:36]}...{text[-1]}"


def numbered(count: int) -> list[str]:
    return [str(number + 1) for number in range(count)]
