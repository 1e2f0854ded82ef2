"""The projection to the vocabulary and its cross-entropy, forward plus backward."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

import fastlm
from benchmarks.harness import OURS, Bench, forward_and_backward, shapes
from benchmarks.machine import DEVICE, Run

EAGER, CHUNKED = "eager", "F.linear_cross_entropy"


class Shape(NamedTuple):
    tokens: int
    width: int = 768
    vocabulary: int = 50257


def _contenders(shape: Shape, chunked: bool) -> dict[str, Run]:
    hidden = torch.randn(shape.tokens, shape.width, device=DEVICE, requires_grad=True)
    weight = (0.02 * torch.randn(shape.vocabulary, shape.width, device=DEVICE)).requires_grad_()
    labels = torch.randint(shape.vocabulary, (shape.tokens,), device=DEVICE)
    forwards = {
        OURS: lambda: fastlm.linear_cross_entropy(hidden, weight, labels),
        EAGER: lambda: F.cross_entropy(F.linear(hidden, weight), labels),
    }
    # Older PyTorch lacks this function. Without the options it is the eager code above.
    if chunked and hasattr(torch.nn, "LinearCrossEntropyOptions"):
        options = torch.nn.LinearCrossEntropyOptions()
        forwards[CHUNKED] = lambda: F.linear_cross_entropy(hidden, weight, labels, options=options)
    return {name: forward_and_backward(forward, [hidden, weight]) for name, forward in forwards.items()}


@shapes(tiny=[Shape(24, 8, 50)], quick=[Shape(1024)], full=[Shape(4096)])
def test_linear_cross_entropy(bench: Bench, shape: Shape) -> None:
    flops = 6 * shape.tokens * shape.width * shape.vocabulary
    bench.time("linear_cross_entropy", _contenders(shape, chunked=True), {EAGER: 1, CHUNKED: 1}, flops=flops)


@shapes(tiny=[Shape(24, 8, 50)], quick=[Shape(4096)])
def test_linear_cross_entropy_memory(bench: Bench, shape: Shape) -> None:
    bench.memory("linear_cross_entropy, memory", _contenders(shape, chunked=False), {EAGER: 4})
