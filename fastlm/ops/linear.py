"""Matrix products. `matmul` is the one place that chooses between PyTorch's libraries and our microkernel."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlm.ops.backends import SHAPES_ONLY, choose, is_little_work, launchers
from fastlm.ops.checks import check_float, check_like
from fastlm.ops.primitive import as_rows, autocast_dtype, cast, needs_grad, needs_reference, primitive

_FEW_OUTPUTS = 4


def matmul(
    backend: str, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, accumulate: bool = False
) -> Tensor:
    """Sets `out` to a @ b + bias, or adds a @ b to it. `out` may be wider than the operands when adding."""
    if backend == SHAPES_ONLY:
        return out
    if backend == "cpu" and launchers("cpu", "matmul").try_matmul(a, b, out, bias, accumulate):
        return out
    if accumulate:
        return out.addmm_(a, b) if out.dtype == a.dtype else out.add_(a @ b)
    return torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)


def matmul_like(backend: str, a: Tensor, b: Tensor, like: Tensor) -> Tensor:
    """a @ b, laid out like the matrix `like`, so that autograd adopts it as a gradient without a copy."""
    if like.stride(0) == 1 and like.stride(1) != 1:
        return matmul(backend, b.t(), a.t(), a.new_empty(b.shape[1], a.shape[0])).t()
    return matmul(backend, a, b, a.new_empty(a.shape[0], b.shape[1]))


@primitive
def _linear_forward(backend: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.dim() != 2:
        out = x.new_empty(*x.shape[:-1], weight.shape[0])
        matmul(backend, _matrix(x), weight.t(), _matrix(out), bias)
        return out
    ours = launchers(backend, "matmul").try_linear(x, weight, bias)
    return F.linear(x, weight, bias) if ours is None else ours


@primitive
def _product(backend: str, a: Tensor, b: Tensor, like: Tensor) -> Tensor:
    return matmul_like(backend, a, b, like)


def _matrix(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(x.shape[:-1].numel(), x.shape[-1])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _linear_forward("cpu", x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        rows = _matrix(grad)
        run = F.linear if needs_reference(grad) else functools.partial(_linear_forward, "cpu")
        grad_x = run(grad, weight.t(), None) if needs_x else None
        grad_weight = None
        if needs_weight and needs_reference(grad):
            grad_weight = rows.t() @ _matrix(x)
        elif needs_weight:
            grad_weight = _product("cpu", rows.t(), _matrix(x), weight)
        return grad_x, grad_weight, rows.sum(0) if needs_bias else None


def linear_work(x: Tensor, weight: Tensor) -> int:
    """In multiplications. Reading a weight costs about as much as four."""
    return x.numel() * weight.shape[0] + 4 * weight.numel()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch.nn.functional.linear, on our microkernel where that is the faster."""
    dense = x.layout == weight.layout == torch.strided and not (x.is_nested or x.is_complex())
    if not (dense and x.is_cpu):
        return F.linear(x, weight, bias)
    if dtype := autocast_dtype(x):
        x, weight, bias = cast(x, dtype), cast(weight, dtype), cast(bias, dtype)
    # Few outputs would leave most of the microkernel's tile empty, however many rows there are.
    work = 0 if weight.shape[0] <= _FEW_OUTPUTS and x.dtype.itemsize > 2 else linear_work(x, weight)
    if is_little_work("linear", x, work) or choose(x, weight, bias) != "cpu":
        return F.linear(x, weight, bias)
    check_float("input", x)
    check_like("weight", weight, (weight.shape[0], x.shape[-1]), x)
    check_like("bias", bias, weight.shape[:1], x)
    if needs_grad(x, weight, bias):
        return _Linear.apply(x, weight, bias)
    return _linear_forward("cpu", x, weight, bias)


def int8_linear(x: Tensor, levels: Tensor, row_scales: Tensor, column_scales: Tensor, bias: Tensor) -> Tensor:
    """`linear` for inference, with the weight levels * row_scales[:, None] * column_scales."""
    check_float("input", x)
    outputs, features = levels.shape[0], x.shape[-1]
    check_like("levels", levels, (outputs, features), x, (torch.int8,))
    check_like("row_scales", row_scales, (outputs,), x)
    check_like("column_scales", column_scales, (features,), x)
    check_like("bias", bias, (outputs,), x)
    if x.dtype != torch.float32 or needs_grad(x) or torch.compiler.is_compiling() or choose(x) != "cpu":
        return torch.addcmul(bias, F.linear(x * column_scales, levels.to(x.dtype)), row_scales)
    rows = as_rows(x)
    out = x.new_empty(rows.shape[0], outputs)
    launchers("cpu", "matmul").int8_linear(rows, levels, row_scales, column_scales, bias, out)
    return out if x.dim() == 2 else out.view(*x.shape[:-1], outputs)
