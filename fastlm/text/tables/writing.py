"""Writing a CSV that is safe to open in a spreadsheet."""

import csv
import os
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import TextIO

from fastlm.text.tables.header import NUMBER

_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def write_csv(
    target: str | os.PathLike[str] | TextIO, header: Sequence[str], rows: Iterable[Sequence[str | float]]
) -> None:
    """Text that would be run as a formula gets an apostrophe in front.

    A file gets a byte-order mark, without which Excel misreads UTF-8. All text is quoted, so that a
    spreadsheet that splits at semicolons finds no formula inside it either.
    """
    if isinstance(target, str | os.PathLike):
        with open(target, "w", encoding="utf-8-sig", newline="") as file:
            write_csv(file, header, rows)
        return
    writer = csv.writer(target, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(_inert, row) for row in chain([header], rows))


def _inert(cell: str | float) -> str | float:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS)
    return f"'{cell}" if is_formula and not NUMBER.fullmatch(str(cell)) else cell
