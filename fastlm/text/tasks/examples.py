"""A task's examples, read from a table. Every row becomes one, or raises an error with its line."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fastlm.text.tables import Table
from fastlm.text.tables.header import NUMBER
from fastlm.text.tables.table import brief, fold, numbered
from fastlm.text.tasks.task import Task

_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


class Example(NamedTuple):
    texts: tuple[str, ...]  # for tagging, the words
    choices: tuple[str, ...] = ()
    target: Any = None  # a class's or choice's index, a number, each word's index, or (start, end) pairs


def read_inputs(task: Task, table: Table) -> list[Example]:
    """Examples without targets."""
    if task.kind == "tagging":
        return [Example(tuple(words)) for words in words_of(table, table.index(task.texts[0]))]
    columns = [_texts(table, table.index(name)) for name in task.texts]
    choices = _choices(task, table) if task.choices else [()] * len(table.rows)
    return [Example(tuple(column[row] for column in columns), choices[row]) for row in range(len(choices))]


def read_examples(task: Task, table: Table) -> list[Example]:
    examples, column = read_inputs(task, table), table.index(task.label)
    for row, example in enumerate(examples):
        if task.kind not in ("tagging", "choice") and not all(map(str.strip, example.texts)):
            raise table.error(row, "a text is missing; fill it in or delete the row")
    targets: Sequence[Any]
    if task.kind == "span":
        targets = [_answers(table, row, column, example.texts[1]) for row, example in enumerate(examples)]
    elif task.kind == "choice":
        targets = _chosen(task, table, examples)
    elif task.kind == "tagging":
        targets = _classes(task, table, words_of(table, column))
        for row, (example, tags) in enumerate(zip(examples, targets, strict=True)):
            if len(tags) != len(example.texts):
                raise table.error(row, f"{len(example.texts)} words have {len(tags)} tags")
    elif task.numeric:
        targets = numbers(table, column)
    else:
        targets = [found[0] for found in _classes(task, table, [[cell] for cell in filled(table, column)])]
    return [example._replace(target=target) for example, target in zip(examples, targets, strict=True)]


def _texts(table: Table, column: int) -> list[str]:
    cells = table.column(column)
    for row, cell in enumerate(cells):
        if not isinstance(cell, str):
            raise table.error(row, f"column {table.columns[column]!r} holds {brief(cell)}, not one value")
    return cells


def filled(table: Table, column: int) -> list[str]:
    cells = [cell.strip() for cell in _texts(table, column)]
    if "" in cells:
        cause = f"column {table.columns[column]!r} is empty; fill it in or delete the row"
        raise table.error(cells.index(""), cause)
    return cells


def words_of(table: Table, column: int) -> list[list[str]]:
    """Each cell's words: a list, or text with spaces between them."""
    cells = [cell.split() if isinstance(cell, str) else cell for cell in table.column(column)]
    for row, cell in enumerate(cells):
        if not (cell and isinstance(cell, list) and all(isinstance(word, str) and word for word in cell)):
            raise table.error(row, f"column {table.columns[column]!r} holds {brief(cell)}, not words")
    return cells


def numbers(table: Table, column: int) -> list[float]:
    """A decimal comma is read as such, unless it might as well mark thousands."""
    cells = filled(table, column)
    commas = [row for row, cell in enumerate(cells) if "," in cell]
    if commas and (all(_GROUPED.fullmatch(cells[row]) for row in commas) or "." in "".join(cells)):
        raise table.error(commas[0], f"{cells[commas[0]]!r} is ambiguous; write numbers as 1234.5")
    values = [float(cell.replace(",", ".")) if NUMBER.fullmatch(cell) else math.nan for cell in cells]
    for row, value in enumerate(values):
        if not math.isfinite(value):
            raise table.error(row, f"{brief(cells[row])} is not a number; for classes, pass --task")
    return values


def _classes(task: Task, table: Table, cells: Sequence[Sequence[str]]) -> list[list[int]]:
    indices = {name: index for index, name in enumerate(task.labels)}
    for row, cell in enumerate(cells):
        if unknown := [name for name in cell if name not in indices]:
            cause = f"the label {brief(unknown[0])} is not among the training file's, {brief(task.labels)}"
            raise table.error(row, cause)
    return [[indices[name] for name in cell] for cell in cells]


def _choices(task: Task, table: Table) -> list[tuple[str, ...]]:
    """Rows may leave their last choices empty."""
    columns = [table.index(name) for name in task.choices]
    found = []
    for row, cells in enumerate(table.rows):
        choices = [cells[column] for column in columns]
        choices = list(choices[0]) if len(choices) == 1 and isinstance(choices[0], list) else choices
        while choices and not choices[-1]:
            choices.pop()
        if len(choices) < 2 or not all(choice and isinstance(choice, str) for choice in choices):
            raise table.error(row, f"expected two or more choices, not {brief(choices)}")
        found.append(tuple(choices))
    return found


def choice_names(task: Task, table: Table) -> tuple[str, ...]:
    """How the labels name the choices: by column, letter or number. Labels that quote them get numbers."""
    choices, cells = _choices(task, table), filled(table, table.index(task.label))
    count, used = max(map(len, choices)), set(cells)
    schemes = [task.choices, numbered(count), [str(i) for i in range(count)], _LETTERS, _LETTERS.lower()]
    fitting = list(dict.fromkeys(tuple(names[:count]) for names in schemes if used <= set(names[:count])))
    if len(fitting) > 1 and fitting[0][0].isdecimal():
        raise ValueError(f"{table.path}: cannot tell whether the labels count from 0 or 1; use letters")
    if fitting:
        return fitting[0]
    if _quotes(cells, choices):
        return tuple(numbered(count))
    return tuple(max(schemes[1:], key=lambda names: sum(cell in names[:count] for cell in cells))[:count])


def _quotes(cells: Sequence[str], choices: Sequence[Sequence[str]]) -> bool:
    return all(cell in offered for cell, offered in zip(cells, choices, strict=True))


def _chosen(task: Task, table: Table, examples: Sequence[Example]) -> list[int]:
    cells, choices = filled(table, table.index(task.label)), [example.choices for example in examples]
    quoting = not set(cells) <= set(task.labels) and _quotes(cells, choices)
    offered = choices if quoting else [task.labels[: len(each)] for each in choices]
    for row, (cell, names) in enumerate(zip(cells, offered, strict=True)):
        if cell not in names:
            raise table.error(row, f"the label {brief(cell)} is not one of the choices {brief(names)}")
    return [names.index(cell) for cell, names in zip(cells, offered, strict=True)]


def _answers(table: Table, row: int, column: int, context: str) -> list[tuple[int, int]]:
    """Takes SQuAD's two layouts, or text. Each answer is found at, or else nearest to, its stated start."""
    cell = table.rows[row][column]
    if isinstance(cell, str):
        beside = {fold(name): value for name, value in zip(table.columns, table.rows[row], strict=True)}
        cell = {"text": cell, "answerstart": beside.get("answerstart")}
    spans = []
    for answer in cell if isinstance(cell, list) else [cell]:
        answer = answer if isinstance(answer, dict) else {"text": answer}
        texts, starts = _listed(answer.get("text", "")), _listed(answer.get("answerstart"))
        for index, text in enumerate(texts):
            text, start = str(text).strip(), str(starts[index]) if index < len(starts) else ""
            places = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)]
            if not (text and places):
                advice = "[] marks no answer, and if the answers are classes, name their column with --label"
                raise table.error(row, f"the answer {brief(text)} is not in the context; {advice}")
            if not start.isdecimal():  # then "king" is not the end of "looking"
                whole = rf"(?<!\w){re.escape(text)}(?!\w)"
                places = [match.start() for match in re.finditer(whole, context)] or places
            near = int(start) if start.isdecimal() else 0
            place = min((abs(place - near), place) for place in places)[1]
            spans.append((place, place + len(text)))
    return spans


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def renamed(task: Task, table: Table, columns: Sequence[str]) -> Task:
    """The task as `table` names its columns. One without a header is laid out as `columns` are."""
    if table.named or len(table.columns) != len(columns):
        return task
    numbers = {name: str(index + 1) for index, name in enumerate(columns)}
    texts, choices = (tuple(numbers.get(x, x) for x in names) for names in (task.texts, task.choices))
    return replace(task, texts=texts, choices=choices, label=numbers.get(task.label, task.label))
