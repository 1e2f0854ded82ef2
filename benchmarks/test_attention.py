"""Attention, forward plus backward, against scaled_dot_product_attention."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import fastlm
from benchmarks.harness import OURS, Bench, forward_and_backward, shapes
from benchmarks.machine import DEVICE, Run, peak_memory

SDPA = "scaled_dot_product_attention"


class Shape(NamedTuple):
    batch: int
    heads: int
    length: int
    dim: int
    causal: bool


def _contenders(shape: Shape, dtype: torch.dtype, dropout: float) -> dict[str, Run]:
    # Token-major, as the projections of a model leave them.
    size = (4, shape.batch, shape.length, shape.heads, shape.dim)
    *qkv, grad = torch.randn(size, dtype=dtype, device=DEVICE).transpose(2, 3)
    qkv = [x.detach().requires_grad_() for x in qkv]
    forwards = {
        OURS: lambda: fastlm.attention(*qkv, causal=shape.causal, dropout=dropout),
        SDPA: lambda: F.scaled_dot_product_attention(*qkv, is_causal=shape.causal, dropout_p=dropout),
    }
    return {name: forward_and_backward(forward, qkv, grad) for name, forward in forwards.items()}


@shapes(
    tiny=[Shape(2, 2, 9, 8, True), Shape(1, 2, 16, 8, False)],
    quick=[Shape(4, 12, 128, 64, False), Shape(1, 4, 1024, 64, True)],
    full=[
        Shape(12, 4, 64, 32, True),
        Shape(16, 12, 64, 64, False),
        Shape(4, 12, 197, 64, False),
        Shape(4, 8, 333, 80, True),
        Shape(2, 12, 512, 64, True),
        Shape(2, 8, 512, 128, False),
        Shape(1, 4, 2048, 64, False),
        Shape(1, 4, 2048, 64, True),
    ],
)
@pytest.mark.parametrize(
    ("variant", "dtype", "dropout", "target"),
    [
        pytest.param("float32", torch.float32, 0.0, 1.5, id="float32"),
        pytest.param("bf16", torch.bfloat16, 0.0, 2, id="bf16"),
        pytest.param("dropout 0.1", torch.float32, 0.1, 4, id="dropout"),
    ],
)
def test_attention(
    bench: Bench, shape: Shape, variant: str, dtype: torch.dtype, dropout: float, target: float
) -> None:
    # Two products forward and four backward; recomputing the scores is not counted as useful work.
    flops = 12 * shape.batch * shape.heads * shape.length**2 * shape.dim / (2 if shape.causal else 1)
    bench.skip_if_slower_than(2 * bench.effort.seconds, flops, dtype)
    checked = _contenders(shape, dtype, 0.0) if dropout else None
    contenders = _contenders(shape, dtype, dropout)
    bench.time(f"Attention, {variant}", contenders, {SDPA: target}, flops=flops, dtype=dtype, checked=checked)


@shapes(
    tiny=[Shape(1, 2, 32, 8, True)], quick=[Shape(1, 4, 2048, 64, True)], full=[Shape(1, 4, 8192, 64, False)]
)
def test_attention_memory(bench: Bench, shape: Shape) -> None:
    long, short = (
        peak_memory(_contenders(shape._replace(length=length), torch.float32, 0.1)[OURS])[0]
        for length in (shape.length, shape.length // 4)
    )
    peer = "4x its own at 1/4 the length"
    bench.report("Attention with dropout, memory", {OURS: [long], peer: [4 * short]}, {peer: 1}, unit="bytes")
