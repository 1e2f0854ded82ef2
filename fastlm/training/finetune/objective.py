"""A task's loss, as the training loop takes it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlm.inference.finetuned.encoding import Item
from fastlm.inference.finetuned.model import TaskModel
from fastlm.models.losses import class_loss
from fastlm.nn.packing import move
from fastlm.text.tasks.task import Task
from fastlm.training.finetune.data import Data
from fastlm.training.finetune.metrics import metrics
from fastlm.training.loop import Job, MicroBatch


def targets(task: Task, items: Sequence[Item]) -> Tensor:
    """One for each row of the items' scores. Numbers are standardised, so that one recipe suits any unit."""
    if task.numeric:
        return torch.tensor([(item.target - task.offset) / task.scale for item in items])
    if task.kind in ("tagging", "span"):
        return torch.tensor([index for item in items for index in item.target])
    return torch.tensor([item.target for item in items])


def loss(task: Task, scores: Tensor, items: Sequence[Item]) -> Tensor:
    wanted = targets(task, items)
    return (
        F.mse_loss(scores[:, 0], move(wanted, scores.device)) if task.numeric else class_loss(scores, wanted)
    )


@dataclass(frozen=True)
class Objective:
    model: TaskModel
    data: Data
    batch_size: int
    lm_weight: float
    seed: int

    def job(self) -> Job:
        return Job(
            model=self.model,
            batch=self.batch,
            evaluate=self.evaluate,
            save=lambda model, folder: model.save(folder),
            evaluate_first=False,
        )

    def batch(self, step: int, part: int, parts: int) -> MicroBatch:
        whole = self.data.batch(step, self.batch_size, self.seed)
        own = whole[part::parts]
        items = own or whole[:1]
        # The loop weighs a share by its labels, but every token is to count equally in the auxiliary loss.
        lm_weight = self.lm_weight and self.lm_weight * self._per_label(items) / self._per_label(whole)

        def run() -> Tensor:
            scores, side_loss = self.model(items, lm_weight)
            return loss(self.model.task, scores, items) + side_loss

        return MicroBatch(run, sum(map(self.model.count, own)), sum(item.tokens for item in own))

    def tokens(self, steps: int) -> int:
        return sum(self.batch(step, 0, 1).tokens for step in range(steps))

    def _per_label(self, items: Sequence[Item]) -> float:
        return sum(item.tokens - len(item.rows) for item in items) / sum(map(self.model.count, items))

    def evaluate(self) -> dict[str, float]:
        model, items = self.model, self.data.held_out
        scores = model.score(items)
        total = sum(
            float(loss(model.task, own, [x])) * len(own) for x, own in zip(items, scores, strict=True)
        )
        return {"loss": total / sum(map(len, scores)), **metrics(model, self.data, scores)}
