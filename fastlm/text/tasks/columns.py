"""Working out the task, and the part that each column plays in it."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, pstdev
from typing import Any

from fastlm.text.tables import Table, names
from fastlm.text.tables.header import NUMBER
from fastlm.text.tables.table import fold
from fastlm.text.tasks.examples import choice_names, filled, numbers, words_of
from fastlm.text.tasks.task import Task

_WRITTEN_LIST = re.compile(r"""\[ *(['"\d].*)?\]""", re.DOTALL)  # as pandas writes one into a CSV
_TEXT_COUNTS = {"pairs": (2,), "similarity": (2,), "span": (2,), "tagging": (1,), "choice": range(9)}


def infer_task(
    table: Table,
    kind: str | None = None,
    texts: Sequence[str] = (),
    label: str | None = None,
    choices: Sequence[str] = (),
) -> Task:
    """Fills in what is not given, or raises a ValueError that lists the columns and the option to pass."""
    _check_last_row(table)
    found = _Columns(table, [*texts, *choices, *([label] if label else [])])
    options = [*map(table.index, choices)] or found.choices(kind)
    given = table.index(label) if label else None
    kind = kind or ("choice" if options else found.structured_kind(given))
    target = found.label(kind) if given is None else given
    _check_lists(table, target)
    inputs = [*map(table.index, texts)] or found.texts(kind)
    if kind is None:
        numeric = _is_numeric(table, target)
        kinds = ("classification", "regression") if len(inputs) == 1 else ("pairs", "similarity")
        kind = kinds[numeric]
        if not numeric:
            _check_spellings(table, target)
    task = Task(
        kind=kind, texts=found.keys(inputs), choices=found.keys(options), label=found.keys([target])[0]
    )
    if len(inputs) not in (counts := _TEXT_COUNTS.get(kind, (1, 2))):
        raise found.doubt(f"the {' or '.join(map(str, counts))} text columns of {kind}", "--text for each")
    if bool(options) != (kind == "choice"):
        raise found.doubt("the choices", "--task choice, and --choice for each")
    return _with_labels(task, table, target)


def _check_last_row(table: Table) -> None:
    first, *rest = table.rows[-1]
    if names.TOTAL.fullmatch(fold(str(first))) and all(not x or NUMBER.fullmatch(str(x)) for x in rest):
        raise table.error(-1, f"{first!r} looks like a row of totals, not an example; delete it")


def _check_lists(table: Table, column: int) -> None:
    cells = table.column(column)
    if all(isinstance(cell, str) and _WRITTEN_LIST.fullmatch(cell) for cell in cells):
        cause = f"column {table.columns[column]!r} holds lists written as text; save the table as JSON Lines"
        raise table.error(0, cause)


def _with_labels(task: Task, table: Table, column: int) -> Task:
    if task.kind == "span":
        return task
    if task.kind == "choice":
        return replace(task, labels=choice_names(task, table))
    if task.kind == "regression" or (task.kind == "similarity" and _has_many_numbers(table, column)):
        values = numbers(table, column)
        task, distinct = replace(task, offset=fmean(values), scale=pstdev(values)), len(set(values))
    else:
        cells = words_of(table, column) if task.kind == "tagging" else [filled(table, column)]
        task = replace(task, labels=tuple(sorted({name for cell in cells for name in cell}, key=_in_order)))
        distinct = len(task.labels)
    if distinct < 2:
        raise ValueError(f"{table.path}: column {task.label!r} has one value, so there is nothing to learn")
    return task


def _check_spellings(table: Table, column: int) -> None:
    seen: dict[str, str] = {}
    for row, cell in enumerate(filled(table, column)):
        first = seen.setdefault(unicodedata.normalize("NFKC", cell).casefold().rstrip("."), cell)
        if first != cell:
            cause = f"the label {cell!r} is nearly {first!r}; spell them alike, or pass --task to keep both"
            raise table.error(row, cause)


def _in_order(name: str) -> tuple[int, str]:
    return len(name) if name.isdecimal() else 0, name


def _has_many_numbers(table: Table, column: int) -> bool:
    cells = filled(table, column)
    return len(set(cells)) > 2 and 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in cells) > len(cells)


def _is_numeric(table: Table, column: int) -> bool:
    """Fractions are quantities; a few recurring values are classes; anything else is in doubt."""
    cells, numeric = filled(table, column), _has_many_numbers(table, column)
    if numeric and any(re.search(r"[.,]\d*[1-9]", cell) for cell in cells):
        return True
    distinct = len(set(cells))
    if distinct <= 10 or (4 if numeric else 2) * distinct <= len(cells):
        return False
    raise ValueError(
        f"{table.path}: column {table.columns[column]!r} has {distinct} different values in {len(cells)} "
        "rows; pass --task regression or --task classification, or name another column with --label"
    )


class _Columns:
    """Hands out each column once: by its name where that is a usual one, otherwise by its contents."""

    def __init__(self, table: Table, taken: Sequence[str]) -> None:
        self.table = table
        used = {table.index(name) for name in taken}
        if len(used) < len(taken):
            raise ValueError("--text, --label and --choice must name different columns")
        self.free = [i for i in range(len(table.columns)) if i not in used and not self._counts_rows(i)]
        self.free = [i for i in self.free if any(table.column(i)) or i in self._named(names.TEXT)]

    def keys(self, columns: Sequence[int]) -> tuple[str, ...]:
        """Names that find these columns again: their numbers, where names are repeated."""
        folded = list(map(fold, self.table.columns))
        return tuple(self.table.columns[i] if folded.count(folded[i]) == 1 else str(i + 1) for i in columns)

    def doubt(self, role: str, option: str) -> ValueError:
        found = self.table.describe()
        return ValueError(f"{self.table.path}: cannot find {role} among {found}; pass {option}")

    def choices(self, kind: str | None) -> list[int]:
        found = self._named(names.CHOICE) if kind in (None, "choice") else []
        listed = len(found) == 1 and self._holds(found[0], list)
        return self._take(found) if listed or len(found) > (1 if kind else 2) or self._two(found) else []

    def _two(self, found: Sequence[int]) -> bool:
        """Two columns named "a" and "b" are more likely a pair."""
        return len(found) == 2 and len(self.table.columns[found[0]]) > 1

    def structured_kind(self, label: int | None) -> str | None:
        if self._named(names.ANSWER) and self._named(names.QUESTION) and self._named(names.CONTEXT):
            lengths = map(len, self.table.column(self._named(names.ANSWER)[0]))
            if label is None and not self._named(names.LABEL) and any(lengths):
                return "span"
        lists = [i for i in range(len(self.table.columns)) if self._holds(i, list)]
        return "tagging" if len(lists) > 1 and label in (None, *lists) else None

    def label(self, kind: str | None) -> int:
        usual = {"tagging": [names.TAGS], "span": [names.ANSWER], "choice": [names.LABEL, names.ANSWER]}
        found = self._named(*usual.get(kind or "", [names.LABEL]))
        found = [i for i in found if fold(self.table.columns[i]) == "label"] or found
        others = [i for i in self.free if i not in self._named(names.TEXT, names.WORDS)]
        if not found and kind not in ("tagging", "span"):
            found = [i for i in others if self._holds_labels(i)]
        found = found or others
        if len(found) != 1:
            raise self.doubt("the one column to predict", "--label")
        return self._take(found)[0]

    def texts(self, kind: str | None) -> list[int]:
        if kind == "span":
            found = self._named(names.QUESTION)[:1] + self._named(names.CONTEXT)[:1]
        elif kind == "tagging":
            found = self._named(names.WORDS) or self._named(names.TEXT)
        else:
            second = self._named(names.SECOND_TEXT)
            found = sorted(self._named(names.TEXT), key=second.__contains__)
            prose = [i for i in self.free if self._holds(i, str) and not self._holds_labels(i)]
            paired = kind in ("pairs", "similarity") and len(found) < 2
            if kind is None and len(found) == 1 and set(prose) & set(self._named(names.REPLY)):
                raise self.doubt("the text, which may be a pair,", "--text (twice for a pair)")
            found = prose if paired or not found else found
        found = found or self.free
        if kind not in ("choice", "span") and len(found) not in (1, 2):
            raise self.doubt("the text", "--text (twice for a pair)")
        return found

    def _take(self, columns: list[int]) -> list[int]:
        self.free = [i for i in self.free if i not in columns]
        return columns

    def _named(self, *patterns: re.Pattern[str]) -> list[int]:
        return [i for i in self.free if any(p.fullmatch(fold(self.table.columns[i])) for p in patterns)]

    def _holds(self, column: int, kind: Any) -> bool:
        return all(isinstance(cell, kind) for cell in self.table.column(column) if cell)

    def _holds_labels(self, column: int) -> bool:
        """Numbers, or short values that recur."""
        cells = [cell for cell in self.table.column(column) if cell]
        if not self._holds(column, str):
            return False
        recurring = 2 * len(set(cells)) <= len(cells) and all(len(cell.split()) < 4 for cell in cells)
        return recurring or 2 * sum(bool(NUMBER.fullmatch(cell)) for cell in cells) > len(cells)

    def _counts_rows(self, column: int) -> bool:
        name, cells = fold(self.table.columns[column]), self.table.column(column)
        counting = any(cells == [str(first + i) for i in range(len(cells))] for first in (0, 1))
        return bool(names.IDENTIFIER.fullmatch(name)) or (
            counting and column == 0 and not names.LABEL.fullmatch(name) and len(self.table.columns) > 2
        )
