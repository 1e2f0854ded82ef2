"""Finding a delimited file's header, if it has one."""

import re
from collections.abc import Sequence

from fastlm.text.tables.names import KNOWN
from fastlm.text.tables.table import fold

Rows = Sequence[Sequence[str]]

TITLE_ROWS = 10
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
_PROSE = re.compile(r"[.!?。！？，]$|(\S+\s+){4}|.{41}", re.DOTALL)


def named_header(rows: Rows) -> int | None:
    """The row near the top that has most of the usual column names, and nothing that looks like data."""
    scores = {
        index: (known, sum(map(bool, row)))
        for index, row in enumerate(rows[:TITLE_ROWS])
        if (known := _known_names(row))
        and ((known > 1 and not index) or not _blends_in(row, rows[index + 1 :]))
    }
    best = max(scores, key=scores.__getitem__, default=None)
    if best and _known_names(rows[best]) == 1 and _blends_in(rows[best], rows[:best]):
        return None
    return best


def is_header(row: Sequence[str], below: Rows) -> bool | None:
    """Whether a row names the columns of those below it; None where that cannot be told."""
    if len(row) > 1 and [cell for cell in row if cell] == [str(i) for i in range(sum(map(bool, row)))]:
        return True  # pandas numbers the columns that have no name
    prose = any(_PROSE.search(cell) for cell in row)
    if _blends_in(row, below):
        return None if _known_names(row) and not prose else False
    if any(_stands_out(cell, _cells(below, index)) for index, cell in enumerate(row)):
        return None if prose else True
    return False if prose else None


def _known_names(row: Sequence[str]) -> int:
    if any(len(cell) > 40 for cell in row) and len(row) < 3:
        return 0
    return sum(any(names.fullmatch(name) for names in KNOWN) for name in set(map(fold, row)))


def _cells(rows: Rows, index: int) -> list[str]:
    return [row[index] for row in rows if index < len(row) and row[index]]


def _blends_in(row: Sequence[str], others: Rows) -> bool:
    """Whether a cell is a number, or comes again in its column, as no column's name would."""
    others = [other for other in others if other != row]
    return any(NUMBER.fullmatch(cell) or cell in _cells(others, index) for index, cell in enumerate(row))


def _stands_out(cell: str, column: Sequence[str]) -> bool:
    """Whether a word heads a column of numbers, or of a few recurring values."""
    if not (cell and column):
        return False
    return all(map(NUMBER.fullmatch, column)) or 2 * len(set(column)) <= len(column)
