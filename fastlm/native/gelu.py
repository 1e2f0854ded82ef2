"""Bias and GELU on contiguous matrices."""

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.arrays import array, output


def forward(x: Tensor, bias: Tensor | None, out: Tensor, tanh: bool) -> None:
    _C.gelu_forward(torch.get_num_threads(), array(x), array(bias), output(out), tanh)


def backward(grad: Tensor, x: Tensor, bias: Tensor | None, grad_x: Tensor, grad_bias: Tensor, tanh: bool) -> None:
    _C.gelu_backward(torch.get_num_threads(), array(grad), array(x), array(bias), output(grad_x), output(grad_bias), tanh)
