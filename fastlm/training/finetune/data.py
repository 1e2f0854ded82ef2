"""From a user's files to the items to train on and the items to hold out."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fastlm.inference import TruncationWarning
from fastlm.inference.finetuned.encoding import Item
from fastlm.inference.finetuned.model import TaskModel
from fastlm.text.tables import Table
from fastlm.text.tasks.examples import Example, read_examples, renamed
from fastlm.text.tasks.task import Task

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 1000
_NOTED = 5


@dataclass(frozen=True)
class Data:
    training: list[Item]
    held_out: list[Item]
    examples: list[Example]  # those that the held-out items refer to
    notes: list[str]

    @classmethod
    def read(cls, model: TaskModel, table: Table, evaluation: Table | None) -> "Data":
        """Tokenises every text, once."""
        notes: list[str] = []
        examples, items = _encode(model, model.task, table, notes)
        notes += _lone_labels(model.task, table, examples)
        if evaluation is not None:
            task = renamed(model.task, evaluation, [*table.columns])
            examples, held_out = _encode(model, task, evaluation, notes)
            notes.append(f"training on {len(table.rows):,} rows, evaluating on {len(examples):,}")
            return cls(items, held_out, examples, notes)
        held = _hold_out(model.task, examples)
        notes.append(
            f"training on {len(examples) - len(held):,} rows, holding out {len(held):,}; --eval takes a file"
            if held
            else "too few rows to hold any out: the scores are those of the training rows"
        )
        training = [item for item in items if item.example not in held]
        return cls(training, [item for item in items if item.example in held] or training, examples, notes)

    def batch(self, step: int, size: int, seed: int) -> list[Item]:
        """Each epoch takes every item once, in an order of its own."""
        epoch, place = divmod(step, self.steps_an_epoch(size))
        chosen = _order(len(self.training), seed, epoch)[place * size : (place + 1) * size]
        return [self.training[index] for index in chosen]

    def steps_an_epoch(self, size: int) -> int:
        return -(-len(self.training) // size)


@lru_cache(maxsize=1)
def _order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)


def _encode(model: TaskModel, task: Task, table: Table, notes: list[str]) -> tuple[list[Example], list[Item]]:
    examples = read_examples(task, table)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", TruncationWarning)
        try:
            items = model.encode(examples)
        except ValueError as error:
            raise ValueError(f"{table.path}: {error}") from None
    notes += [*table.notes, *(f"{table.path}: {warning.message}" for warning in caught)]
    return examples, items


def _lone_labels(task: Task, table: Table, examples: Sequence[Example]) -> list[str]:
    """A class of one row is often a slip, such as n/a or #DIV/0!."""
    counts = Counter(example.target for example in examples if task.classifies)
    lone = [(n, x.target) for n, x in enumerate(examples) if task.classifies and counts[x.target] == 1]
    return [str(table.error(n, f"no other row has the label {task.labels[x]!r}")) for n, x in lone[:_NOTED]]


def _hold_out(task: Task, examples: Sequence[Example]) -> set[int]:
    """The same rows whatever the seed. Rows with one text stay together, and no class loses all its rows."""
    groups: dict[bytes, list[int]] = {}
    for index, example in enumerate(examples):
        groups.setdefault(hashlib.sha256(repr(example[:2]).encode()).digest(), []).append(index)
    needed = {example.target: index for index, example in enumerate(examples) if task.classifies}.values()
    kept, wanted = set(needed), min(int(_HELD_OUT_SHARE * len(examples)), _MOST_HELD_OUT)
    held: set[int] = set()
    for key in sorted(groups):
        if len(held) + len(groups[key]) <= wanted and kept.isdisjoint(groups[key]):
            held.update(groups[key])
    return held
