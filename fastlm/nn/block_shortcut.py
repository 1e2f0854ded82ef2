"""Runs an unmodified transformer block on the CPU, at inference, without Python between its kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from fastlm.nn.cache import KVCache
from fastlm.nn.int8 import Int8Linear
from fastlm.nn.layer_norm import LayerNorm
from fastlm.nn.linear import Linear
from fastlm.nn.packing import Packing
from fastlm.ops.backends import choose, launchers

_LAYERS = ("attention_norm", "feed_forward_norm", "qkv", "attention_out", "up", "down")


def _described(layer: Any) -> tuple[Any, ...] | None:
    """None for a layer that someone has replaced, wrapped or hooked, and that must therefore be called."""
    if layer._forward_hooks or layer._forward_pre_hooks or "forward" in layer.__dict__:
        return None
    kind, own = type(layer), layer._parameters
    if kind is Int8Linear:
        own = layer._buffers
        return own["levels"], own["biased_offset"], own["row_scales"], own["column_scales"]
    if kind not in (Linear, LayerNorm) or len(own) != 2:
        return None
    return (
        (own["weight"], own["bias"], None, None)
        if kind is Linear
        else (own["weight"], own["bias"], layer.eps)
    )


def try_block(
    block: Any, x: Tensor, residual: Tensor | None, packing: Packing, cache: KVCache | None
) -> tuple[Tensor, Tensor | None] | None:
    """The block's result as (x, residual), or None where the shortcut does not apply."""
    if not x.is_cpu or torch.is_autocast_enabled("cpu") or _global_forward_hooks or _global_forward_pre_hooks:
        return None
    if block.activation not in ("gelu", "gelu_tanh") or (residual is not None and not block.norm_first):
        return None
    layers: list[Any] = [_described(block._modules[name]) for name in _LAYERS]
    if None in layers or choose(x, residual, *[layer[0] for layer in layers]) != "cpu":
        return None
    if residual is not None and (residual.shape, residual.dtype) != (x.shape, x.dtype):
        return None
    if cache is None:
        context: tuple[Any, ...] = packing.offsets, None, None, None
    elif type(cache) is KVCache and cache.length and packing.length == 1 and packing.mask is None:
        cache.check_room(packing)
        context = None, *cache.first(cache.length + 1)
    else:
        return None
    scale = (x.shape[1] // block.nhead) ** -0.5 if block.scale is None else block.scale
    settings = (block.norm_first, block.causal, block.activation == "gelu_tanh", block.nhead, scale)
    results = launchers("cpu", "block").try_forward((*settings, *layers), context, x, residual)
    if results is not None and cache is not None:
        cache.length += 1
    return results
