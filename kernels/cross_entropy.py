"""The loss of each row of logits, and its gradient in their place. One program takes one row."""

import triton
import triton.language as tl
from torch import Tensor

from fastlm.kernels.launch import launch, power_of_two
from fastlm.kernels.tiles import LOWEST

_SMALLEST_BLOCK, _LARGEST_BLOCK = 512, 8192
_VALUES_A_WARP = 512


@triton.jit
def _absorb(top: tl.tensor, sums: tl.tensor, logits: tl.tensor) -> tl.tuple:
    """One step of the online softmax."""
    new_top = tl.maximum(top, tl.max(logits, 0))
    return new_top, sums * tl.exp(top - new_top) + tl.exp(logits - new_top)


@triton.jit
def _gradient(logits: tl.tensor, is_label: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.exp(logits - top) * (1 / total) - is_label.to(tl.float32)


@triton.jit(do_not_specialize_on_alignment=["labels", "losses"])
def _cross_entropy(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    stride: tl.tensor,
    vocabulary: tl.tensor,
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    row = logits + index * stride
    label = tl.load(labels + index).to(tl.int32)
    chosen = tl.load(row + label).to(tl.float32)
    # Only the tail is masked: a mask at an odd vocabulary would forbid 16-byte loads everywhere.
    within = tl.arange(0, BLOCK)
    whole = vocabulary // BLOCK * BLOCK
    tail = whole + within
    tail_logits = tl.load(row + tail, tail < vocabulary, 0.0).to(tl.float32)
    tail_logits = tl.where(tail < vocabulary, tail_logits, -float("inf"))
    top, sums = _absorb(tl.full((), LOWEST, tl.float32), tl.zeros((BLOCK,), tl.float32), tail_logits)
    for first in range(0, whole, BLOCK):
        top, sums = _absorb(top, sums, tl.load(row + first + within).to(tl.float32))
    total = tl.sum(sums, 0)
    tl.store(losses + index, top - chosen + tl.log(total))
    if GRADIENT:
        tl.debug_barrier()  # every thread has read the label's logit
        tl.store(row + tail, _gradient(tail_logits, tail == label, top, total), tail < vocabulary)
        for first in range(0, whole, BLOCK):
            columns = first + within
            values = tl.load(row + columns).to(tl.float32)
            tl.store(row + columns, _gradient(values, columns == label, top, total))


def rows(logits: Tensor, labels: Tensor, losses: Tensor, gradient: bool) -> None:
    count, vocabulary = logits.shape
    block = min(max(power_of_two(vocabulary) // 8, _SMALLEST_BLOCK), _LARGEST_BLOCK)
    arguments = (logits, labels, losses, logits.stride(0), vocabulary)
    warps = block // _VALUES_A_WARP
    launch(_cross_entropy, (count,), *arguments, GRADIENT=gradient, BLOCK=block, num_warps=warps)
