"""Bias and GELU on contiguous matrices."""

import torch
from torch import Tensor

from fastlm import _C


def forward(x: Tensor, bias: Tensor | None, out: Tensor, tanh: bool) -> None:
    _C.gelu_forward(torch.get_num_threads(), x, bias, out, tanh)


def backward(
    grad: Tensor, x: Tensor, bias: Tensor | None, grad_x: Tensor, grad_bias: Tensor, tanh: bool
) -> None:
    _C.gelu_backward(torch.get_num_threads(), grad, x, bias, grad_x, grad_bias, tanh)
