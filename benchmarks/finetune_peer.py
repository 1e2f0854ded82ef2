"""`fastlm finetune`'s recipe for a BERT, run by transformers and PyTorch at their best.

    python -m benchmarks.finetune_peer MODEL FILE --eval FILE [--epochs N] [--stop-after N] ...

The first weights, batches, schedule, optimiser settings, precision and metrics are fastlm's own. The model is
transformers' with scaled_dot_product_attention, rows are padded to the batch's longest, and AdamW is fused.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor

from fastlm.inference.finetuned.model import TaskModel
from fastlm.inference.finetuned.transformer import TransformerTask
from fastlm.inference.rows import Row
from fastlm.models.bert import BERT
from fastlm.training.finetune.objective import Objective
from fastlm.training.finetune.run import prepare
from fastlm.training.learner import _precision
from fastlm.training.loop import Settings

_CLASSES = {
    "sequence": transformers.AutoModelForSequenceClassification,
    "token": transformers.AutoModelForTokenClassification,
}


class Peer(TaskModel):
    def __init__(self, ours: TaskModel) -> None:
        if not (
            isinstance(ours, TransformerTask) and isinstance(ours.base, BERT) and ours.task.head in _CLASSES
        ):
            raise ValueError("the peer runs a BERT with a sequence or token head")
        super().__init__(ours.task, None)
        self.inputs = ours.inputs
        with tempfile.TemporaryDirectory() as folder:
            ours.base.save_pretrained(folder)
            self.theirs = _CLASSES[ours.task.head].from_pretrained(folder, attn_implementation="sdpa")
            for parameter in self.theirs.parameters():  # they would otherwise stay mapped from the file
                parameter.data = parameter.data.clone()

    def logits(self, rows: Sequence[Row], lm_weight: float) -> tuple[Tensor, float]:
        inputs = {name: x.to(self.theirs.device, torch.int64) for name, x in self.inputs(rows).items()}
        return self.theirs(**inputs).logits, 0.0


def train(objective: Objective, settings: Settings, steps: int, device: torch.device) -> float:
    """Returns the seconds that the steps took."""
    parameters = list(objective.model.to(device).train().parameters())
    groups = [
        {"params": [x for x in parameters if x.dim() > 1]},
        {"params": [x for x in parameters if x.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(
        groups, betas=settings.betas, weight_decay=settings.weight_decay, fused=True
    )
    dtype = _precision(settings.precision, device)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    start = time.perf_counter()
    for step in range(steps):
        batches = [objective.batch(step, part, settings.accumulate) for part in range(settings.accumulate)]
        for batch in batches:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = batch.loss() * (batch.labels / sum(x.labels for x in batches))
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm, foreach=True)
        for group in optimizer.param_groups:
            group["lr"] = settings.rate(step)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    loss.item()  # waits for the device
    return time.perf_counter() - start


def run(model: str, file: str, stop_after: int | None = None, **options: Any) -> dict[str, float]:
    ours, settings = prepare(model, file, **options)
    objective = replace(ours, model=Peer(ours.model))
    device = torch.device(settings.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    steps = min(stop_after or settings.steps, settings.steps)
    seconds = train(objective, settings, steps, device)
    figures = {"steps": steps, "seconds": seconds, "tokens_per_second": objective.tokens(steps) / seconds}
    if steps < settings.steps:
        return figures | {"share_of_tokens": objective.tokens(steps) / objective.tokens(settings.steps)}
    objective.model.eval()
    with torch.no_grad():
        return figures | objective.evaluate()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    for name in ("model", "file", "--eval", "--task", "--precision", "--device"):
        parser.add_argument(name)
    for name in ("--steps", "--batch-size", "--max-length", "--warmup-steps", "--accumulate", "--seed"):
        parser.add_argument(name, type=int)
    for name in ("--epochs", "--learning-rate", "--weight-decay"):
        parser.add_argument(name, type=float)
    parser.add_argument("--stop-after", type=int, help="time only the run's first steps, and score nothing")
    for name, value in run(**vars(parser.parse_args())).items():
        print(f"{name} {value:.6g}")


if __name__ == "__main__":
    main()
