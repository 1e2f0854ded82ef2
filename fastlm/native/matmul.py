"""Whole matrix products on the microkernel, where it is ahead of PyTorch's libraries."""

import torch
from torch import Tensor

from fastlm import _C

_INTEL = _C.is_intel()
# Up to this many rows a product is bound by reading the weights, and up to this many multiplications by the
# cost of a library call.
_FEW_ROWS, _LITTLE_WORK = 4, 1 << 20


def beats_library(dtype: torch.dtype, rows: int, weights: int) -> bool:
    """MKL is at its best only on Intel processors, and oneDNN's 16-bit products only with bf16 hardware."""
    if rows <= _FEW_ROWS or rows * weights <= _LITTLE_WORK:
        return rows * weights > 0
    instruction_set = _C.instruction_set()
    library_is_tuned = _INTEL and (dtype.itemsize > 2 or instruction_set == "avx512_bf16")
    return instruction_set != "baseline" and not library_is_tuned


def _operand(x: Tensor) -> Tensor:
    return x if 1 in x.stride() else x.clone(memory_format=torch.contiguous_format)


def try_matmul(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool) -> bool:
    """Does what fastlm.ops.linear.matmul describes, or returns False to leave that to a library."""
    if not beats_library(a.dtype, a.shape[0], b.numel()):
        return False
    bias = None if bias is None else bias.contiguous()
    _C.matmul(torch.get_num_threads(), _operand(a), _operand(b), out, bias, accumulate)
    return True


def try_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """x @ weight.T + bias, or None to leave that to a library."""
    rows = x.shape[0]
    if not beats_library(x.dtype, rows, weight.numel()):
        return None
    out, bias = x.new_empty(rows, weight.shape[0]), None if bias is None else bias.contiguous()
    _C.linear(torch.get_num_threads(), _operand(x), _operand(weight), bias, out)
    return out


def int8_linear(
    x: Tensor, weight: Tensor, row_scales: Tensor, column_scales: Tensor, bias: Tensor | None, out: Tensor
) -> None:
    _C.int8_linear(torch.get_num_threads(), x, weight, row_scales, column_scales, bias, out)
