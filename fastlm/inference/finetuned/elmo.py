"""A frozen ELMo under its learned layer weights and a head."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fastlm.inference.finetuned.encoding import Item
from fastlm.inference.finetuned.model import HEAD_FILE, TASK_FILE, TaskModel, task_file
from fastlm.inference.rows import Row
from fastlm.models.elmo import ELMo
from fastlm.models.elmo_head import ELMoHead
from fastlm.text.tasks.task import Task

_LONGEST = 1024  # words
_SAMPLE = 64  # texts, and words of each


class ELMoTask(TaskModel):
    def __init__(self, base: ELMo, task: Task) -> None:
        super().__init__(replace(task, max_length=task.max_length or _LONGEST), None)
        base.requires_grad_(False).mix.requires_grad_(True)
        paired = bool(task.texts) if task.kind == "choice" else len(task.texts) == 2
        self.base = base.eval()
        self.head = ELMoHead(
            base.config.layers + 1,
            2 * base.config.projection_size,
            len(task.outputs),
            task.kind == "tagging",
            paired,
        )

    @classmethod
    def trained(cls, base: ELMo, task: Task) -> "ELMoTask":
        """With the head that is saved among the model's files."""
        with torch.device("meta"):
            model = cls(base, task)
        try:
            model.head.load_state_dict(safetensors.torch.load(base.companions[HEAD_FILE]), assign=True)
        except (KeyError, RuntimeError, safetensors.SafetensorError) as error:
            raise ValueError(f"the model's {HEAD_FILE} is missing or damaged") from error
        model.head.to(base.mix.gamma)
        return model

    def train(self, mode: bool = True) -> "ELMoTask":
        super().train(mode)
        self.base.eval()
        return self

    def measure(self, items: Sequence[Item]) -> None:
        """Shows the head a sample of the training text."""
        sample = items[:: -(-len(items) // _SAMPLE)]
        out = self.base(
            self.base.encode([text[:_SAMPLE] for x in sample for text in self._texts(x.rows[:1])])
        )
        self.head.measure(out.layers[:, out.mask])

    def logits(self, rows: Sequence[Row], lm_weight: float) -> tuple[Tensor, Tensor | float]:
        texts = self._texts(rows)
        places = {words: n for n, words in enumerate(dict.fromkeys(texts))}  # choices share a context
        out = self.base(self.base.encode(list(places)))
        mixed = self.base.mix(self.head.standardise(out.layers))
        return self.head(mixed, out.mask, list(map(len, places)), [places[words] for words in texts]), 0.0

    def _texts(self, rows: Sequence[Row]) -> list[tuple[Any, ...]]:
        """Each row's first text, then each row's second. An empty one is read as one empty word."""
        cuts = [(row.ids, len(row.ids) - sum(row.types or ())) for row in rows]
        texts = [ids[:cut] for ids, cut in cuts] + [ids[cut:] for ids, cut in cuts if self.head.paired]
        return [tuple(words) or ("",) for words in texts]

    def save(self, folder: Path) -> None:
        head = safetensors.torch.save({name: x.cpu() for name, x in self.head.state_dict().items()})
        self.base.companions |= {TASK_FILE: task_file(self.task), HEAD_FILE: head}
        self.base.save_pretrained(folder)
