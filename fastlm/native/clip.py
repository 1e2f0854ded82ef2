"""The norm and rescaling of contiguous CPU tensors of one dtype."""

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.arrays import DTYPE_CODES


def _table(tensors: list[Tensor]) -> tuple[int, int, list[int], list[int]]:
    sizes, addresses = list(map(Tensor.numel, tensors)), list(map(Tensor.data_ptr, tensors))
    return torch.get_num_threads(), DTYPE_CODES[tensors[0].dtype], sizes, addresses


def norm(tensors: list[Tensor], norm_type: float, out: Tensor) -> None:
    out.fill_(_C.gradient_norm(*_table(tensors), norm_type))


def scale_(tensors: list[Tensor], factor: Tensor) -> None:
    if (value := factor.item()) < 1:
        _C.scale_gradients(*_table(tensors), value)
