"""The one training loop. An objective reaches it as a stream of losses."""

import math
import time
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from torch import Tensor, nn

from fastlm.optim import AdamW
from fastlm.training.recipes import Recipe

_WARM_UP_SHARE, _FINAL_RATE = 0.05, 0.1
_REPORT_EVERY = 10  # reading the loss waits for a GPU
_LOG_LINES = 10


class Step(NamedTuple):
    loss: Tensor
    tokens: int


def learning_rate(step: int, recipe: Recipe) -> float:
    """A linear rise to the recipe's rate, then half a cosine down to a tenth of it."""
    warm_up = math.ceil(_WARM_UP_SHARE * recipe.steps)
    if step < warm_up:
        return recipe.learning_rate * (step + 1) / warm_up
    cosine = (1 + math.cos(math.pi * (step + 1 - warm_up) / (recipe.steps - warm_up))) / 2
    return recipe.learning_rate * (_FINAL_RATE + (1 - _FINAL_RATE) * cosine)


@torch.no_grad()
def evaluate(model: nn.Module, steps: Iterator[Step], batches: int) -> float:
    model.eval()
    return torch.stack([step.loss for step in islice(steps, batches)]).mean().item()


def fit(model: nn.Module, steps: Iterator[Step], recipe: Recipe, console: Console, title: str) -> float:
    """Trains the model on the recipe's number of steps, and returns the tokens it read a second."""
    optimizer, tokens = _optimizer(model.train(), recipe), 0
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
    with Progress(*columns, TimeRemainingColumn(), console=console, disable=not console.is_terminal) as bar:
        task, start = bar.add_task("", total=recipe.steps), time.perf_counter()
        for done, step in enumerate(islice(steps, recipe.steps), 1):
            step.loss.backward()
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(done - 1, recipe)
            optimizer.step()
            optimizer.zero_grad()
            tokens += step.tokens
            logged = done % math.ceil(recipe.steps / _LOG_LINES) == 0 or done == recipe.steps
            if logged or done % _REPORT_EVERY == 0:
                loss, speed = step.loss.item(), tokens / (time.perf_counter() - start)
                status = f"loss {loss:.3f}, {speed:,.0f} tokens/s"
                bar.update(task, completed=done, description=status)
                if logged and not console.is_terminal:
                    console.print(f"{title} {done}/{recipe.steps}: {status}")
    return speed


def _optimizer(model: nn.Module, recipe: Recipe) -> AdamW:
    groups = [
        {"params": [x for x in model.parameters() if x.dim() > 1], "weight_decay": recipe.weight_decay},
        {"params": [x for x in model.parameters() if x.dim() <= 1], "weight_decay": 0.0},
    ]
    return AdamW(groups, recipe.learning_rate, betas=(0.9, 0.99), max_grad_norm=recipe.max_grad_norm)
