"""Whole matrix products on the microkernel, where it is ahead of PyTorch's libraries."""

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.arrays import DTYPE_CODES, array, output

_INTEL = _C.is_intel()
# Up to this many rows a product is bound by reading the weights, or by the cost of a library call.
_FEW_ROWS = 4


def _beats_library(dtype: torch.dtype, rows: int) -> bool:
    """MKL is at its best only on Intel processors, and oneDNN's 16-bit products only with bf16 hardware."""
    instruction_set = _C.instruction_set()
    if instruction_set == "baseline":
        return rows <= _FEW_ROWS
    if dtype.itemsize == 2:
        return rows <= _FEW_ROWS or not (_INTEL and instruction_set == "avx512_bf16")
    return rows <= _FEW_ROWS or not _INTEL


def _operand(x: Tensor) -> tuple[Tensor, tuple[object, ...]]:
    """The matrix, copied unless its rows or its columns are contiguous, and its description."""
    strides = x.stride()
    if 1 not in strides:
        x = x.clone(memory_format=torch.contiguous_format)
        strides = x.stride()
    return x, (x.data_ptr(), DTYPE_CODES[x.dtype], x.shape, strides, False)


def try_matmul(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool) -> bool:
    """Does what fastlm.ops.linear.matmul describes, or returns False to leave that to a library."""
    (rows, depth), (_, cols) = a.shape, b.shape
    if not (rows and depth and cols and _beats_library(a.dtype, rows)):
        return False
    if not (a.is_cpu and b.is_cpu) or b.shape[0] != depth or out.shape != (rows, cols):
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)} into {tuple(out.shape)}")
    (a, left), (b, right) = _operand(a), _operand(b)
    bias = None if bias is None else bias.contiguous()
    _C.matmul(torch.get_num_threads(), left, right, output(out), array(bias), accumulate)
    return True
