"""What a task model does, whatever lies under its head."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from fastlm.inference.batches import batch_tokens, by_length
from fastlm.inference.finetuned.encoding import Encoder, Item
from fastlm.inference.rows import Row
from fastlm.nn.packing import move
from fastlm.text.tasks.task import Task

# These names match the files that travel with any model, to the Hub and back.
TASK_FILE, HEAD_FILE = "0_Task/config.json", "0_Task/model.safetensors"
FORMAT_VERSION = 1


class TaskModel(nn.Module):
    def __init__(self, task: Task, tokenizer: Tokenizer | None) -> None:
        super().__init__()
        self.task, self.encode = task, Encoder(task, tokenizer)

    def logits(self, rows: Sequence[Row], lm_weight: float) -> tuple[Tensor, Tensor | float]:
        """The head's outputs, (rows, outputs) or (rows, length, outputs), and the weighted auxiliary loss."""
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        raise NotImplementedError

    def forward(self, items: Sequence[Item], lm_weight: float = 0.0) -> tuple[Tensor, Tensor | float]:
        """Scores, with a row for each item, word or end of an answer; and the auxiliary loss."""
        logits, side_loss = self.logits([row for item in items for row in item.rows], lm_weight)
        return self._gather(logits.float(), items), side_loss

    def _gather(self, logits: Tensor, items: Sequence[Item]) -> Tensor:
        kind = self.task.kind
        if kind == "tagging":
            places = [
                row * logits.shape[1] + place for row, item in enumerate(items) for place in item.places
            ]
            return logits.flatten(0, 1).index_select(0, move(torch.tensor(places), logits.device))
        if kind == "span":
            padding = torch.arange(logits.shape[1]) >= torch.tensor([[item.tokens] for item in items])
            logits = logits.masked_fill(move(padding[..., None], logits.device), -torch.inf)
            return logits.transpose(1, 2).flatten(0, 1)
        if kind == "choice":
            choices = logits[:, 0].split([len(item.rows) for item in items])
            return nn.utils.rnn.pad_sequence(list(choices), batch_first=True, padding_value=-torch.inf)
        # A pair's two orders. GPT's head has no bias, so this is the head on the sum of their states.
        return logits.unflatten(0, (len(items), -1)).sum(1)

    def count(self, item: Item) -> int:
        """Its rows of scores."""
        return {"tagging": len(item.places), "span": 2}.get(self.task.kind, 1)

    def score(self, items: Sequence[Item]) -> list[Tensor]:
        """Each item's own scores, on the host, from batches of like length."""
        found: dict[int, Tensor] = {}
        for indices in self._batches(items):
            batch = [items[index] for index in indices]
            scores = self(batch)[0].cpu().split([self.count(item) for item in batch])
            found.update(zip(indices, scores, strict=True))
        return [found[index] for index in range(len(items))]

    def _batches(self, items: Sequence[Item]) -> Iterator[list[int]]:
        device = next(self.parameters()).device
        return by_length([max(item.tokens, 1) for item in items], batch_tokens(device))


def by_example(items: Sequence[Item], scores: Sequence[Tensor]) -> dict[int, Tensor]:
    """Joins the scores of each example's windows."""
    parts: dict[int, list[Tensor]] = {}
    for item, own in zip(items, scores, strict=True):
        parts.setdefault(item.example, []).append(own)
    return {example: torch.cat(own) for example, own in parts.items()}


def task_file(task: Task) -> bytes:
    return json.dumps({"fastlm_format": FORMAT_VERSION, **asdict(task)}, indent=2).encode() + b"\n"
