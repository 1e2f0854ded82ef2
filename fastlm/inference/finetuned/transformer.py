"""GPT and BERT under the heads that transformers knows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor

from fastlm.inference.batches import padded
from fastlm.inference.finetuned.model import TASK_FILE, TaskModel, task_file
from fastlm.inference.rows import Row
from fastlm.models.base import Transformer
from fastlm.models.gpt import GPT
from fastlm.nn.packing import move
from fastlm.text.tasks.task import Task


class TransformerTask(TaskModel):
    def __init__(self, base: Transformer, task: Task, tokenizer: Tokenizer) -> None:
        super().__init__(task, tokenizer)
        self.base = base

    @classmethod
    def untrained(cls, base: Transformer, task: Task, tokenizer: Tokenizer) -> "TransformerTask":
        """Gives `base` a new head and, if it is a GPT, its three delimiters."""
        limit = base.config.max_length
        if task.max_length > limit:
            raise ValueError(f"--max-length {task.max_length} is past the model's limit of {limit} tokens")
        task = replace(task, max_length=task.max_length or limit)
        base.set_task(task.head, task.outputs, "regression" if task.numeric else None)
        if isinstance(base, GPT):
            task = replace(task, delimiters=tuple(base.add_tokens(3)))
            if base.final_norm is not None and base.task_head is not None:
                # GPT-2's few features with a large gain are up to 600 times the usual size, in any text.
                base.task_head.weight.data /= base.final_norm.weight.data.abs().clamp(min=1)
        return cls(base, task, tokenizer)

    def inputs(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        """The arguments of the model's call, on the host. The model packs them by the mask."""
        ids, mask = padded([row.ids for row in rows])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids) if mask is None else mask}
        if rows[0].types and getattr(self.base.config, "segments", 0) > 1:
            inputs["token_type_ids"] = padded([row.types or [] for row in rows])[0]
        return inputs

    def logits(self, rows: Sequence[Row], lm_weight: float) -> tuple[Tensor, Tensor | float]:
        inputs = self.inputs(rows)
        out = self.base(**inputs)
        is_span = self.task.kind == "span"
        logits = torch.stack([out.start_logits, out.end_logits], 2) if is_span else out.logits
        if not lm_weight:
            return logits, 0.0
        ids = inputs["input_ids"]
        row, column = inputs["attention_mask"][:, 1:].nonzero(as_tuple=True)
        places = move(row * ids.shape[1] + column, logits.device)
        hidden = out.last_hidden_state.flatten(0, 1).index_select(0, places)
        return logits, lm_weight * self.base.lm_loss(hidden, ids[row, column + 1])

    def save(self, folder: Path) -> None:
        task, state = self.task, self.base.state_dict()
        if task.numeric and "task_head.bias" in state:  # then transformers, too, gives the user's units
            state["task_head.weight"] = state["task_head.weight"] * task.scale
            state["task_head.bias"] = state["task_head.bias"] * task.scale + task.offset
            task = replace(task, offset=0.0, scale=1.0)
        self.base.companions[TASK_FILE] = task_file(task)
        self.base.save_pretrained(folder, state)
