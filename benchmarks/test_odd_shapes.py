"""Sizes far from the usual models', where fixed costs and the ends of rows decide."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastlm
from benchmarks.harness import OURS, Bench, forward_and_backward, shapes
from benchmarks.machine import DEVICE

EAGER = "eager"


class Layer(NamedTuple):
    name: str
    sizes: tuple[int, ...]
    input: tuple[int, ...]
    dtype: str = "float32"


class Attention(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    dim: int


class Loss(NamedTuple):
    tokens: int
    width: int
    vocabulary: int


class Parameters(NamedTuple):
    tensors: int
    elements: int
    dtype: str


each_pass = pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])


def _time(
    bench: Bench,
    work: str,
    training: bool,
    contenders: dict[str, tuple[Callable[[], Tensor], list[Tensor]]],
) -> None:
    """Each contender is a forward pass, and the tensors to differentiate by."""
    with torch.no_grad():
        grad = torch.randn_like(contenders[OURS][0]())
    runs = {
        name: forward_and_backward(forward, inputs, grad) if training else torch.no_grad()(forward)
        for name, (forward, inputs) in contenders.items()
    }
    work = f"Odd shapes: {work}, {'training' if training else 'inference'}"
    bench.time(work, runs, {EAGER: 1}, dtype=grad.dtype)


@shapes(
    tiny=[Layer("LayerNorm", (5,), (3, 5))],
    full=[
        Layer("LayerNorm", (8,), (1, 8)),
        Layer("LayerNorm", (5,), (100000, 5)),
        Layer("LayerNorm", (768,), (8000, 768)),
        Layer("LayerNorm", (33,), (5000, 33), "bfloat16"),
        Layer("LayerNorm", (100003,), (1, 100003), "bfloat16"),
        Layer("Linear", (4, 4), (1, 4)),
        Layer("Linear", (7, 30000), (5, 7)),
        Layer("Linear", (64, 1), (20000, 64)),
        Layer("TransformerEncoderLayer", (8, 2, 32, 0), (3, 1, 8)),
    ],
)
@each_pass
def test_odd_layers(bench: Bench, shape: Layer, training: bool) -> None:
    options = {"device": DEVICE, "dtype": getattr(torch, shape.dtype)}
    theirs = getattr(nn, shape.name)(*shape.sizes, **options).train(training)
    ours = fastlm.fuse(copy.deepcopy(theirs))
    x = torch.randn(shape.input, requires_grad=True, **options)
    # PyTorch sums a bf16 norm's weight gradients in bf16, too coarsely to compare, so those are frozen.
    for layer in (ours, theirs):
        layer.requires_grad_(shape.dtype == "float32")
    contenders = {
        name: (functools.partial(layer, x), [x, *(p for p in layer.parameters() if p.requires_grad)])
        for name, layer in ((OURS, ours), (EAGER, theirs))
    }
    _time(bench, shape.name, training, contenders)


@shapes(
    tiny=[Attention(1, 1, 3, 3, 4)],
    full=[
        Attention(1, 1, 3, 3, 4),
        Attention(4, 4, 100, 100, 1),
        Attention(1, 1, 3001, 3001, 40),
        Attention(1, 12, 1, 3000, 64),
    ],
)
@each_pass
def test_odd_attention(bench: Bench, shape: Attention, training: bool) -> None:
    qkv = [
        torch.randn(shape.batch, shape.heads, length, shape.dim, device=DEVICE, requires_grad=True)
        for length in (shape.queries, shape.keys, shape.keys)
    ]
    contenders = {
        OURS: (lambda: fastlm.attention(*qkv), qkv),
        EAGER: (lambda: F.scaled_dot_product_attention(*qkv), qkv),
    }
    _time(bench, "attention", training, contenders)


@shapes(tiny=[Loss(3, 8, 5)], full=[Loss(3, 8, 5), Loss(64, 32, 10), Loss(20000, 16, 7)])
@each_pass
def test_odd_losses(bench: Bench, shape: Loss, training: bool) -> None:
    inputs = [torch.randn(rows, shape.width, device=DEVICE, requires_grad=True) for rows in shape[::2]]
    labels = torch.randint(shape.vocabulary, (shape.tokens,), device=DEVICE)
    contenders = {
        OURS: (lambda: fastlm.linear_cross_entropy(*inputs, labels), inputs),
        EAGER: (lambda: F.cross_entropy(F.linear(*inputs), labels), inputs),
    }
    _time(bench, "linear_cross_entropy", training, contenders)


@shapes(
    tiny=[Parameters(2, 5, "float32")],
    full=[Parameters(1, 20_000_003, "bfloat16"), Parameters(10_000, 3, "float32")],
)
def test_odd_adamw(bench: Bench, shape: Parameters) -> None:
    dtype, peer = getattr(torch, shape.dtype), "torch.optim, fused"
    grads = [torch.randn(shape.elements, dtype=dtype, device=DEVICE) for _ in range(shape.tensors)]

    def stepping(kind: type[torch.optim.AdamW]) -> Callable[[], Tensor]:
        parameters = [nn.Parameter(torch.zeros_like(grad)) for grad in grads]
        for parameter, grad in zip(parameters, grads, strict=True):
            parameter.grad = grad
        optimizer = kind(parameters, fused=True)
        return lambda: (optimizer.step(), parameters[-1])[1]

    contenders = {OURS: stepping(fastlm.optim.AdamW), peer: stepping(torch.optim.AdamW)}
    bench.time("Odd shapes: AdamW", contenders, {peer: 1}, dtype=dtype)
