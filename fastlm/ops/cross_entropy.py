"""An output projection and its loss, a chunk of labelled rows at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastlm.ops.backends import SHAPES_ONLY, choose, is_little_work, launchers
from fastlm.ops.checks import check_float, check_like
from fastlm.ops.linear import linear_work, matmul
from fastlm.ops.primitive import (
    autocast_dtype,
    cast,
    differentiable_gradients,
    needs_grad,
    needs_reference,
    primitive,
)
from fastlm.reference import cross_entropy as reference
from fastlm.spec import wide

# Logits held at once. Each chunk reads the whole weight three times, so chunks must not be thin.
_CHUNK_LOGITS = {"cpu": 1 << 25, "triton": 1 << 28}
_MIN_CHUNK_ROWS = 256
# Rows of logits start on multiples of this, which vector loads and tensor cores prefer.
_ROW_ALIGNMENT = 64


def _labelled(labels: Tensor, vocabulary: int, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The positions that have a label, and their labels, on the host."""
    values = labels.cpu().numpy()
    (positions,) = (values != ignore_index).nonzero()
    values = values[positions]
    outside = values[(values < 0) | (values >= vocabulary)]
    if len(outside):
        raise ValueError(f"label {outside[0]} is outside the vocabulary of {vocabulary} tokens")
    return torch.from_numpy(positions), torch.from_numpy(values)


@primitive
def _cross_entropy(
    backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    row_factors: Tensor | None,
    ignore_index: int,
    wanted: list[bool],
) -> list[Tensor]:
    """Each row's loss, then the gradients of the losses' sum, weighted by `row_factors`.

    `wanted` is for hidden, weight and bias; a gradient that is not wanted comes back empty.
    """
    vocabulary, width = weight.shape
    dtype = wide(hidden.dtype)
    losses = hidden.new_zeros(hidden.shape[0], dtype=dtype)
    grad_hidden = hidden.new_zeros(hidden.shape if wanted[0] else (0,))
    grad_weight = hidden.new_empty((vocabulary, width) if wanted[1] else (0,), dtype=dtype)
    grad_bias = hidden.new_zeros(vocabulary if wanted[2] else 0, dtype=dtype)
    results = [losses, grad_hidden, grad_weight, grad_bias]
    if backend == SHAPES_ONLY:
        return results
    positions, labels = (
        x.to(hidden.device, non_blocking=hidden.is_cuda) for x in _labelled(labels, vocabulary, ignore_index)
    )
    count = labels.shape[0]
    # The first chunk's product can set the weight's gradient unless that is wider than the operands.
    accumulate = count == 0 or dtype != hidden.dtype
    if accumulate:
        grad_weight.zero_()
    if count == 0:
        return results

    weight, bias = cast(weight, hidden.dtype), cast(bias, hidden.dtype)
    chunks = -(-count // max(_CHUNK_LOGITS[backend] // vocabulary, _MIN_CHUNK_ROWS))
    chunk_rows = -(-count // chunks)
    stride = vocabulary + -vocabulary % (_ROW_ALIGNMENT if vocabulary > 16 else 16)
    buffer = hidden.new_empty(chunk_rows * stride)
    gathers = count < hidden.shape[0]
    for start in range(0, count, chunk_rows):
        chunk = slice(start, start + chunk_rows)
        index = positions[chunk] if gathers else chunk
        x = hidden.index_select(0, positions[chunk]) if gathers else hidden[chunk]
        logits = matmul(
            backend, x, weight.t(), buffer.as_strided((x.shape[0], vocabulary), (stride, 1)), bias
        )
        chunk_losses = losses.new_empty(x.shape[0])
        # With gradients wanted, this replaces the logits by softmax - one_hot.
        launchers(backend, "cross_entropy").rows(logits, labels[chunk], chunk_losses, any(wanted))
        losses[index] = chunk_losses
        if row_factors is not None:
            logits.mul_(row_factors[index, None])
        if wanted[0]:
            grad_hidden[index] = matmul(backend, logits, weight, x.new_empty(x.shape))
        if wanted[1]:
            matmul(backend, logits.t(), x, grad_weight, accumulate=accumulate)
            accumulate = True
        if wanted[2]:
            grad_bias += logits.sum(0, dtype=dtype)
    return results


class _LinearCrossEntropy(torch.autograd.Function):
    """A reduced loss has its gradients computed along with it; per-row losses compute the logits again."""

    @staticmethod
    def forward(
        ctx: Any, settings: Any, labels: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        backend, ignore_index, reduction, wanted = settings
        early = [x and reduction != "none" for x in wanted]
        losses, *grads = _cross_entropy(backend, hidden, weight, bias, labels, None, ignore_index, early)
        ctx.save_for_backward(labels, hidden, weight, bias, *grads)
        ctx.settings = settings
        return losses if reduction == "none" else losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        backend, ignore_index, reduction, wanted = ctx.settings
        labels, hidden, weight, bias, *grads = ctx.saved_tensors
        inputs = (hidden, weight, bias)
        if needs_reference(grad):

            def loss(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
                return reference.linear_cross_entropy(hidden, weight, bias, labels, ignore_index, reduction)

            return None, None, *differentiable_gradients(loss, inputs, (grad,))
        if reduction == "none":
            grads = _cross_entropy(backend, *inputs, labels, grad, ignore_index, list(wanted))[1:]
        else:
            grads = [x * grad if want else x for x, want in zip(grads, wanted, strict=True)]
        return (
            None,
            None,
            *(cast(g, x.dtype) if want else None for g, x, want in zip(grads, inputs, wanted, strict=True)),
        )


def _suits_pytorch(rows: Tensor, weight: Tensor, targets: Tensor, ignore_index: int) -> bool:
    """A small call in 32 bits or more whose labels all count: there PyTorch's loss is ours."""
    little = is_little_work("linear", rows, linear_work(rows, weight))
    if not little or rows.dtype.itemsize < 4 or rows.shape[0] == 0:
        return False
    least, most = map(int, targets.aminmax())
    return least >= 0 and most < weight.shape[0] and not least <= ignore_index <= most


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """cross_entropy(linear(hidden, weight, bias), labels), without ever holding all the logits.

    hidden: (..., width); weight: (vocabulary, width); labels: (...), which may stay on the host to spare a
    GPU its synchronisation. The loss is float32 or wider, and 0 when every label is ignored.
    """
    check_float("hidden", hidden)
    check_float("weight", weight, 2)
    autocast = autocast_dtype(hidden)
    dtypes = (torch.float32, torch.bfloat16, torch.float16) if autocast else ()
    check_like("weight", weight, (weight.shape[0], hidden.shape[-1]), hidden, dtypes)
    check_like("bias", bias, weight.shape[:1], hidden, dtypes)
    on_host = isinstance(labels, Tensor) and labels.is_cpu
    check_like("labels", labels, hidden.shape[:-1], labels if on_host else hidden, (torch.int64, torch.int32))
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")

    rows = cast(hidden.reshape(labels.numel(), hidden.shape[-1]), autocast)
    targets = labels.reshape(-1).long()
    backend = choose(rows, weight, bias)
    summing = "none" if reduction == "none" else "sum"
    if backend == "cpu" and not autocast and _suits_pytorch(rows, weight, targets, ignore_index):
        loss = F.cross_entropy(F.linear(rows, weight, bias), targets, reduction=reduction)
        return loss.view(labels.shape) if reduction == "none" else loss
    if backend == "reference":
        if not (
            torch.compiler.is_compiling() or hidden.is_meta or torch._C._are_functorch_transforms_active()
        ):
            _labelled(targets, weight.shape[0], ignore_index)
        loss = reference.linear_cross_entropy(rows, weight, bias, targets, ignore_index, summing)
    elif not needs_grad(rows, weight, bias):
        loss = _cross_entropy(backend, rows, weight, bias, targets, None, ignore_index, [False] * 3)[0]
        loss = loss if reduction == "none" else loss.sum()
    else:
        wanted = (needs_grad(rows), needs_grad(weight), needs_grad(bias))
        loss = _LinearCrossEntropy.apply(
            (backend, ignore_index, summing, wanted), targets, rows, weight, bias
        )
    if reduction == "mean":
        return loss / (targets != ignore_index).sum().clamp(min=1)
    return loss.view(labels.shape) if reduction == "none" else loss
