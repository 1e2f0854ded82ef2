"""Tensors in the form that the extension reads. The ops have checked how their shapes relate."""

from typing import Any

import torch
from torch import Tensor

from fastlm.spec import dropout_terms

# In the order of csrc/array.h.
_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int64, torch.bool)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}


def array(x: Tensor | None, fresh: bool = False) -> tuple[Any, ...] | None:
    """A CPU tensor whose last axis is contiguous. `fresh` marks a new buffer that the kernel will fill."""
    if x is None:
        return None
    shape, strides = x.shape, x.stride()
    if not x.is_cpu or (strides[-1] != 1 and shape[-1] > 1 and x.numel()):
        raise ValueError(f"the C++ kernels cannot read a tensor on {x.device} with strides {strides}")
    return x.data_ptr(), DTYPE_CODES[x.dtype], shape, (*strides[:-1], 1) if strides[-1] != 1 else strides, fresh


def output(x: Tensor | None) -> tuple[Any, ...] | None:
    return array(x, True)


def dropout(p: float, seed: Tensor | None) -> tuple[int, int, float] | None:
    return None if seed is None else (int(seed), *dropout_terms(p))
