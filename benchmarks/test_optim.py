"""Gradient clipping, alone and with AdamW."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor, nn

import fastlm
from benchmarks.harness import OURS, Bench, shapes
from benchmarks.machine import DEVICE, Run

TORCH = "torch.nn.utils"
# On a CPU, PyTorch's float32 norm of a gradient as large as GPT-2's embeddings is off by about 0.3%.
_TOLERANCE = 1e-2


class GPT2(NamedTuple):
    layers: int = 12
    width: int = 768
    vocabulary: int = 50257

    def sizes(self) -> list[torch.Size]:
        with torch.device("meta"):
            model = fastlm.GPT(layers=self.layers, width=self.width, heads=1, vocab_size=self.vocabulary)
        return [parameter.shape for parameter in model.parameters()]


class Small(NamedTuple):
    tensors: int
    elements: int

    def sizes(self) -> list[tuple[int]]:
        return [(self.elements,)] * self.tensors


gpt2 = shapes(tiny=[GPT2(1, 8, 50)], quick=[GPT2()])


def _copies(shape: GPT2 | Small, count: int) -> list[list[Tensor]]:
    """Equal lists of zero parameters with random gradients."""
    grads = [torch.randn(size, device=DEVICE) for size in shape.sizes()]
    copies = [[nn.Parameter(torch.zeros_like(grad)) for grad in grads] for _ in range(count)]
    for parameters in copies:
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad.clone()
    return copies


def _clipping(clip: Callable[..., Tensor], parameters: list[Tensor], over: bool) -> Run:
    limit = 1.0 if over else 1e12

    def run() -> Any:
        nonlocal limit
        limit *= 0.999  # keeps clipped gradients over the limit, without a pass to restore them
        return clip(parameters, limit), parameters[-1].grad

    return run


def _clippers(shape: GPT2 | Small, over: bool) -> dict[str, Run]:
    ours, theirs = _copies(shape, 2)
    return {
        OURS: _clipping(fastlm.clip_grad_norm_, ours, over),
        TORCH: _clipping(nn.utils.clip_grad_norm_, theirs, over),
    }


@gpt2
@pytest.mark.parametrize(("side", "target"), [("under", 2), ("over", 1)])
def test_clip(bench: Bench, shape: GPT2, side: str, target: float) -> None:
    work = f"Clipping GPT-2's gradients, {side} the limit"
    bench.time(work, _clippers(shape, side == "over"), {TORCH: target}, tolerance=_TOLERANCE)


@shapes(tiny=[Small(5, 7)], quick=[Small(1000, 768)], full=[Small(1000, 17), Small(1000, 4096)])
@pytest.mark.parametrize("side", ["under", "over"])
def test_clip_small_tensors(bench: Bench, shape: Small, side: str) -> None:
    bench.time(f"Clipping small tensors, {side} the limit", _clippers(shape, side == "over"), {TORCH: 3})


@gpt2
def test_clip_and_adamw(bench: Bench, shape: GPT2) -> None:
    ours, default, fused = _copies(shape, 3)

    def step(parameters: list[Tensor], optimizer: torch.optim.Optimizer) -> Any:
        if parameters is not ours:
            nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        return parameters[-1], optimizer.state[parameters[-1]]["exp_avg"]

    contenders = {
        OURS: functools.partial(step, ours, fastlm.optim.AdamW(ours, max_grad_norm=1.0)),
        "torch.optim, default": functools.partial(step, default, torch.optim.AdamW(default)),
        "torch.optim, fused": functools.partial(step, fused, torch.optim.AdamW(fused, fused=True)),
    }
    targets = {"torch.optim, default": 3.5, "torch.optim, fused": 1.2}
    bench.time("Clipping plus AdamW", contenders, targets, tolerance=_TOLERANCE)
