"""Tiled attention over padded batches and over packed sequences.

Backends see one form: (batch, heads, length, dim), where packed input is a batch of one with offsets.
"""

from typing import Any

import torch
from torch import Tensor

from fastlm.ops.backends import SHAPES_ONLY, choose, fall_back, launchers
from fastlm.ops.checks import check_float, check_like
from fastlm.ops.dropout import draw_seed
from fastlm.ops.primitive import (
    autocast_dtype,
    cast,
    constant,
    differentiable_gradients,
    distinct,
    needs_grad,
    needs_reference,
    primitive,
    unit_stride,
)
from fastlm.reference import attention as reference
from fastlm.spec import wide

# A Triton program keeps whole heads on chip.
_TRITON_MAX_HEAD = 256


def _heads_first(x: Tensor, packed: bool) -> Tensor:
    return x.transpose(0, 1)[None] if packed else x


def _split(inputs: list[Tensor] | tuple[Tensor, ...], packed: bool) -> list[Tensor]:
    """q, k and v in the backends' form, from three tensors or from one fused (tokens, 3, heads, dim)."""
    if len(inputs) == 1:
        return list(inputs[0].permute(1, 2, 0, 3)[:, None].unbind())
    return [_heads_first(x, packed) for x in inputs]


def _longest(offsets: Tensor, tokens: int, max_length: int | None) -> int:
    """Checks offsets and returns the longest length. Offsets on a GPU are trusted if that is given."""
    if max_length is not None and not offsets.is_cpu:
        return max_length
    bounds = offsets.cpu().numpy()
    lengths = bounds[1:] - bounds[:-1]
    if bounds[0] != 0 or bounds[-1] != tokens or lengths.min(initial=0) < 0:
        raise ValueError(f"offsets must rise from 0 to the number of tokens, {tokens}")
    longest = int(lengths.max(initial=0))
    if max_length is not None and max_length < longest:
        raise ValueError(f"max_length is {max_length}, but a sequence has {longest} tokens")
    return longest


def _layout(
    backend: str, q: Tensor, offsets: Tensor | None, max_length: int | None
) -> tuple[Tensor | None, int]:
    if offsets is None or backend == SHAPES_ONLY:
        return None, q.shape[2]
    longest = _longest(offsets, q.shape[2], max_length)
    return offsets.to(q.device, torch.int64, non_blocking=q.is_cuda).contiguous(), longest


@primitive
def _attention_forward(
    backend: str,
    inputs: list[Tensor],
    key_mask: Tensor | None,
    offsets: Tensor | None,
    seed: Tensor | None,
    max_length: int | None,
    causal: bool,
    scale: float,
    p: float,
) -> tuple[Tensor, Tensor]:
    packed = offsets is not None
    q, k, v = _split([unit_stride(x) for x in inputs], packed)
    batch, heads, length, _ = q.shape
    if packed:
        out = q.new_empty(length, heads, v.shape[3])
    else:  # token-major if the queries are, so that merging the heads afterwards is free
        out = torch.empty_like(q) if v.shape[3] == q.shape[3] > 1 else q.new_empty(*q.shape[:3], v.shape[3])
        out = unit_stride(out)
    log_sums = q.new_empty(batch, heads, length, dtype=wide(q.dtype))
    offsets, longest = _layout(backend, q, offsets, max_length)
    launchers(backend, "attention").forward(
        q, k, v, _heads_first(out, packed), log_sums, key_mask, offsets, longest, causal, scale, p, seed
    )
    return out, log_sums


@primitive
def _attention_backward(
    backend: str,
    grad: Tensor,
    out: Tensor,
    log_sums: Tensor,
    inputs: list[Tensor],
    key_mask: Tensor | None,
    offsets: Tensor | None,
    seed: Tensor | None,
    max_length: int | None,
    causal: bool,
    scale: float,
    p: float,
) -> list[Tensor]:
    packed = offsets is not None
    inputs = [unit_stride(x) for x in inputs]
    grads = [unit_stride(torch.empty_like(x)) for x in inputs]
    q, k, v = _split(inputs, packed)
    offsets, longest = _layout(backend, q, offsets, max_length)
    launchers(backend, "attention").backward(
        _heads_first(unit_stride(grad), packed),
        *_split(grads, packed),
        q,
        k,
        v,
        _heads_first(out, packed),
        log_sums,
        key_mask,
        offsets,
        longest,
        causal,
        scale,
        p,
        seed,
    )
    return grads


def _reference(
    inputs: Any,
    key_mask: Tensor | None,
    offsets: Tensor | None,
    seed: Tensor | None,
    max_length: int | None,
    causal: bool,
    scale: float,
    p: float,
) -> Tensor:
    q, k, v = _split(inputs, offsets is not None)
    if offsets is not None:
        _longest(offsets, q.shape[2], max_length)
    out = reference.attention(q, k, v, key_mask, offsets, causal, scale, p, seed)
    return out if offsets is None else out[0].transpose(0, 1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, extras: Any, settings: Any, *inputs: Tensor) -> Tensor:
        out, log_sums = _attention_forward(backend, list(inputs), *extras, *settings)
        ctx.save_for_backward(out, log_sums, *extras, *inputs)
        ctx.backend, ctx.settings = backend, settings
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, log_sums, key_mask, offsets, seed, *inputs = ctx.saved_tensors
        rest = (key_mask, offsets, seed, *ctx.settings)
        if needs_reference(grad):
            return (
                None,
                None,
                None,
                *differentiable_gradients(lambda *x: _reference(x, *rest), inputs, (grad,)),
            )
        return None, None, None, *_attention_backward(ctx.backend, grad, out, log_sums, inputs, *rest)


def _attend(
    inputs: list[Tensor],
    key_mask: Tensor | None,
    offsets: Tensor | None,
    max_length: int | None,
    causal: bool,
    dropout: float,
    scale: float | None,
) -> Tensor:
    first = inputs[0]
    if first.shape[-1] == 0:
        raise ValueError("the head size must be at least 1")
    backend = choose(*inputs)
    if backend == "triton" and max(first.shape[-1], inputs[-1].shape[-1]) > _TRITON_MAX_HEAD:
        backend = fall_back(f"the Triton attention kernels take head sizes up to {_TRITON_MAX_HEAD}")
    seed = draw_seed(dropout, first.device) if dropout else None
    extras: Any = (None if key_mask is None else key_mask.contiguous(), offsets, seed)
    scale = first.shape[-1] ** -0.5 if scale is None else scale
    settings: Any = (max_length, bool(causal), constant(scale), constant(dropout))
    if backend == "reference":
        return _reference(inputs, *extras, *settings)
    if needs_grad(*inputs):
        return _Attention.apply(backend, extras, settings, *distinct(inputs))
    return _attention_forward(backend, inputs, *extras, *settings)[0]


def _checked_floats(axes: int, **tensors: Tensor) -> list[Tensor]:
    for name, x in tensors.items():
        check_float(name, x, axes)
    return [cast(x, autocast_dtype(x)) for x in tensors.values()]


def _check_offsets(offsets: Tensor, q: Tensor) -> None:
    if not isinstance(offsets, Tensor) or offsets.dtype not in (torch.int64, torch.int32):
        raise TypeError("offsets must be an int64 or int32 tensor")
    if offsets.dim() != 1 or len(offsets) == 0:
        raise ValueError(f"offsets must have shape (sequences + 1,), not {tuple(offsets.shape)}")
    if not offsets.is_cpu and offsets.device != q.device:
        raise ValueError(f"offsets must be on the CPU or on {q.device}, not on {offsets.device}")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    key_mask: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """softmax(q @ k.T * scale) @ v for tensors of shape (batch, heads, length, dim).

    `key_mask` is bool (batch, keys), True on real tokens. With `causal`, the last query lines up with the
    last key. A query that sees no key gives zeros.
    """
    q, k, v = _checked_floats(4, q=q, k=k, v=v)
    batch, heads, _, dim = q.shape
    keys = k.shape[2]
    check_like("k", k, (batch, heads, keys, dim), q)
    check_like("v", v, (batch, heads, keys, v.shape[3]), q)
    check_like("key_mask", key_mask, (batch, keys), q, (torch.bool,))
    return _attend([q, k, v], key_mask, None, None, causal, dropout, scale)


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    *,
    max_length: int | None = None,
    causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """Attention within each of many sequences, for tensors of shape (tokens, heads, dim).

    Sequence i is tokens offsets[i] to offsets[i + 1]. Offsets on a GPU cost a synchronisation unless
    `max_length` is given.
    """
    q, k, v = _checked_floats(3, q=q, k=k, v=v)
    check_like("k", k, q.shape, q)
    check_like("v", v, (*q.shape[:2], v.shape[2]), q)
    _check_offsets(offsets, q)
    return _attend([q, k, v], None, offsets, max_length, causal, dropout, scale)


def packed_self_attention(
    qkv: Tensor,
    offsets: Tensor,
    *,
    max_length: int | None = None,
    causal: bool = False,
    dropout: float = 0.0,
    scale: float | None = None,
) -> Tensor:
    """`packed_attention` on one (tokens, 3, heads, dim) tensor, whose gradient is written in one piece."""
    (qkv,) = _checked_floats(4, qkv=qkv)
    if qkv.shape[1] != 3:
        raise ValueError(f"qkv must have shape (tokens, 3, heads, dim), not {tuple(qkv.shape)}")
    _check_offsets(offsets, qkv)
    return _attend([qkv], None, offsets, max_length, causal, dropout, scale)
