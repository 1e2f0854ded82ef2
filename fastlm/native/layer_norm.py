"""Residual, dropout and layer normalisation on contiguous matrices."""

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.arrays import array, dropout, output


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
    inputs = map(array, (x, residual, weight, bias))
    _C.layer_norm_forward(torch.get_num_threads(), *inputs, output(normed), output(summed), eps, dropout(p, seed))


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
    inputs, outputs = map(array, (grad_normed, grad_summed, summed, weight)), map(output, (grad_sum, grad_x, grad_affine))
    _C.layer_norm_backward(torch.get_num_threads(), *inputs, *outputs, eps, dropout(p, seed))
