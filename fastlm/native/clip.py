"""The norm and rescaling of contiguous CPU tensors of one dtype."""

import torch
from torch import Tensor

from fastlm import _C


def norm(tensors: list[Tensor], norm_type: float, out: Tensor) -> None:
    out.fill_(_C.gradient_norm(torch.get_num_threads(), tensors, norm_type))


def scale_(tensors: list[Tensor], factor: Tensor) -> None:
    if (value := factor.item()) < 1:
        _C.scale_gradients(torch.get_num_threads(), tensors, value)
