"""A transformer block at inference, in one call. csrc/kernels.h describes the tuples."""

from typing import Any

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.matmul import beats_library


def try_forward(
    block: tuple[Any, ...], context: tuple[Any, ...], x: Tensor, residual: Tensor | None
) -> tuple[Tensor, Tensor | None] | None:
    """None where a library's products are faster, or where the tensors do not fit together."""
    norm_first, weight = block[0], block[-1][0]
    if weight.dtype != torch.int8 and not beats_library(x.dtype, x.shape[0], weight.numel()):
        return None
    x = x.contiguous()
    results = torch.empty_like(x), torch.empty_like(x) if norm_first else None
    try:
        _C.block_forward(torch.get_num_threads(), block, context, x, residual, *results)
    except ValueError:
        return None
    return results
