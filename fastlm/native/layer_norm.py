"""Residual, dropout and layer normalisation on contiguous matrices."""

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.arguments import dropout


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    normed: Tensor,
    summed: Tensor | None,
    eps: float,
    p: float,
    seed: Tensor | None,
) -> None:
    _C.layer_norm_forward(
        torch.get_num_threads(), x, residual, weight, bias, normed, summed, eps, dropout(p, seed)
    )


def backward(
    grad_normed: Tensor,
    grad_summed: Tensor | None,
    summed: Tensor,
    weight: Tensor | None,
    grad_sum: Tensor,
    grad_x: Tensor | None,
    grad_affine: Tensor,
    eps: float,
    p: float,
    seed: Tensor | None,
) -> None:
    tensors = (grad_normed, grad_summed, summed, weight, grad_sum, grad_x, grad_affine)
    _C.layer_norm_backward(torch.get_num_threads(), *tensors, eps, dropout(p, seed))
