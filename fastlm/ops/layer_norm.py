"""Layer normalisation over the last axis, alone or fused with the dropout and residual sum before it."""

from typing import Any

import torch
from torch import Tensor

from fastlm.ops.backends import choose, launchers
from fastlm.ops.checks import FLOATS, check_float, check_like
from fastlm.ops.dropout import draw_seed
from fastlm.ops.primitive import (
    as_rows,
    autocast_dtype,
    constant,
    differentiable_gradients,
    needs_grad,
    needs_reference,
    primitive,
    unit_stride,
)
from fastlm.reference import layer_norm as reference
from fastlm.reference.dropout import dropout as reference_dropout
from fastlm.spec import wide


def _rows(x: Tensor | None) -> Tensor | None:
    return None if x is None else as_rows(x)


@primitive
def _layer_norm_forward(
    backend: str,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    p: float,
    seed: Tensor | None,
) -> list[Tensor]:
    """The normalised rows, then with a residual the sum that was normalised."""
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    normed = x.new_empty(x.shape, dtype=dtype)
    summed = None if residual is None else torch.empty_like(normed)
    launchers(backend, "layer_norm").forward(
        as_rows(x), _rows(residual), weight, bias, as_rows(normed), _rows(summed), eps, p, seed
    )
    return [normed] if summed is None else [normed, summed]


@primitive
def _layer_norm_backward(
    backend: str,
    grad_normed: Tensor,
    grad_summed: Tensor | None,
    summed: Tensor,
    weight: Tensor | None,
    eps: float,
    p: float,
    seed: Tensor | None,
    x_dtype: torch.dtype,
) -> list[Tensor]:
    """The gradients of weight and bias stacked, of the sum, and of x where that differs from the sum's."""
    grad_affine = summed.new_empty(2, summed.shape[-1], dtype=wide(summed.dtype))
    grad_sum = summed.new_empty(summed.shape)
    grad_x = None if seed is None and x_dtype == summed.dtype else torch.empty_like(grad_sum, dtype=x_dtype)
    launchers(backend, "layer_norm").backward(
        as_rows(grad_normed),
        _rows(grad_summed),
        as_rows(summed),
        weight,
        as_rows(grad_sum),
        _rows(grad_x),
        grad_affine,
        eps,
        p,
        seed,
    )
    return [grad_affine, grad_sum] if grad_x is None else [grad_affine, grad_sum, grad_x]


class _LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        p: float,
        seed: Tensor | None,
    ) -> tuple[Tensor, ...]:
        results = _layer_norm_forward(backend, x, residual, weight, bias, eps, p, seed)
        ctx.save_for_backward(x if residual is None else results[1], weight, bias, seed)
        ctx.settings = backend, eps, p, x.dtype
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_normed: Tensor, grad_summed: Tensor | None = None) -> tuple[Any, ...]:
        backend, eps, p, x_dtype = ctx.settings
        summed, weight, bias, seed = ctx.saved_tensors
        grad_sum: Any
        if needs_reference(grad_normed, grad_summed):
            grad_sum, grad_weight, grad_bias = differentiable_gradients(
                lambda *inputs: reference.layer_norm(inputs[0], inputs[1], inputs[2], eps),
                (summed, weight, bias),
                (grad_normed,),
            )
            grad_sum = grad_sum if grad_summed is None else grad_sum + grad_summed
            grad_x = reference_dropout(grad_sum, p, seed)
        else:
            grads = _layer_norm_backward(
                backend, grad_normed, grad_summed, summed, weight, eps, p, seed, x_dtype
            )
            grad_sum, grad_x = grads[1], grads[-1]
            grad_weight = None if weight is None else grads[0][0].to(weight.dtype)
            grad_bias = None if bias is None else grads[0][1].to(bias.dtype)
        return (
            None,
            grad_x,
            None if grad_summed is None else grad_sum,
            grad_weight,
            grad_bias,
            None,
            None,
            None,
        )


def _normalise(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, p: float
) -> Any:
    check_float("input", x)
    check_like("residual", residual, x.shape, x, FLOATS)
    check_like("weight", weight, x.shape[-1:], x, FLOATS)
    check_like("bias", bias, x.shape[-1:], x, FLOATS)
    if residual is not None and (x.dtype == torch.float64) != (residual.dtype == torch.float64):
        x, residual = x.double(), residual.double()
    seed = draw_seed(p, x.device) if p else None
    backend = choose(x, residual, weight, bias)
    if backend == "reference":
        if residual is None:
            return (reference.layer_norm(x, weight, bias, eps),)
        return reference.add_layer_norm(x, residual, weight, bias, eps, p, seed)
    weight = None if weight is None else unit_stride(weight)
    bias = None if bias is None else unit_stride(bias)
    run = _LayerNorm.apply if needs_grad(x, residual, weight, bias) else _layer_norm_forward
    return run(backend, x, residual, weight, bias, constant(eps), constant(p), seed)


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """torch.nn.functional.layer_norm over the last axis."""
    if x.is_cuda and autocast_dtype(x):
        x = x.float()  # as CUDA's autocast does for PyTorch's own
    return _normalise(x, None, weight, bias, eps, 0.0)[0]


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dropout: float = 0.0
) -> tuple[Tensor, Tensor]:
    """(layer_norm(summed), summed), where summed = residual + dropout(x), in the wider of their dtypes."""
    normed, summed = _normalise(x, residual, weight, bias, eps, dropout)
    return normed, summed
