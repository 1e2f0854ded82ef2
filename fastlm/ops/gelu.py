"""Bias and GELU in one pass."""

from typing import Any

import torch
from torch import Tensor

from fastlm.ops.backends import choose, launchers
from fastlm.ops.checks import FLOATS, check_float, check_like
from fastlm.ops.primitive import (
    as_rows,
    differentiable_gradients,
    needs_grad,
    needs_reference,
    primitive,
    unit_stride,
)
from fastlm.reference import gelu as reference
from fastlm.spec import wide


@primitive
def _gelu_forward(backend: str, x: Tensor, bias: Tensor | None, tanh: bool) -> Tensor:
    out = x.new_empty(x.shape)
    launchers(backend, "gelu").forward(as_rows(x), bias, as_rows(out), tanh)
    return out


@primitive
def _gelu_backward(
    backend: str, grad: Tensor, x: Tensor, bias: Tensor | None, tanh: bool
) -> tuple[Tensor, Tensor]:
    grad_x, grad_bias = x.new_empty(x.shape), x.new_empty(x.shape[-1], dtype=wide(x.dtype))
    launchers(backend, "gelu").backward(as_rows(grad), as_rows(x), bias, as_rows(grad_x), grad_bias, tanh)
    return grad_x, grad_bias


class _BiasGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, approximate: str, x: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, bias)
        ctx.settings = backend, approximate
        return _gelu_forward(backend, x, bias, approximate == "tanh")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, approximate = ctx.settings
        x, bias = ctx.saved_tensors
        if needs_reference(grad):
            return (
                None,
                None,
                *differentiable_gradients(
                    lambda x, bias: reference.bias_gelu(x, bias, approximate), (x, bias), (grad,)
                ),
            )
        grad_x, grad_bias = _gelu_backward(backend, grad, x, bias, approximate == "tanh")
        return None, None, grad_x, None if bias is None else grad_bias.to(bias.dtype)


def bias_gelu(x: Tensor, bias: Tensor | None = None, approximate: str = "none") -> Tensor:
    """gelu(x + bias) in `x`'s dtype: exact, or with approximate="tanh" as GPT computes it."""
    check_float("input", x)
    check_like("bias", bias, x.shape[-1:], x, FLOATS)
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    backend = choose(x, bias)
    if backend == "reference":
        return reference.bias_gelu(x, bias, approximate)
    bias = None if bias is None else unit_stride(bias)
    if needs_grad(x, bias):
        return _BiasGelu.apply(backend, approximate, x, bias)
    return _gelu_forward(backend, x, bias, approximate == "tanh")
