"""The transformer block that GPT and BERT share."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fastlm.nn.block_shortcut import try_block
from fastlm.nn.cache import KVCache
from fastlm.nn.layer_norm import LayerNorm
from fastlm.nn.linear import Linear
from fastlm.nn.packing import Packing
from fastlm.ops.attention import attention, packed_self_attention
from fastlm.ops.dropout import dropout
from fastlm.ops.gelu import bias_gelu

ACTIVATIONS = ("gelu", "gelu_tanh", "relu", "silu")


def activate(layer: Linear, x: Tensor, activation: str) -> Tensor:
    """`activation(layer(x))`, with the bias added inside the GELU."""
    if activation in ("relu", "silu"):
        return F.relu(layer(x)) if activation == "relu" else F.silu(layer(x))
    return bias_gelu(layer(x, add_bias=False), layer.bias, "none" if activation == "gelu" else "tanh")


class Stream(NamedTuple):
    """Packed hidden states, `residual + dropout(x)`, left unsummed so that the next norm can fuse the sum."""

    x: Tensor
    residual: Tensor | None = None
    dropout: float = 0.0

    def sum(self) -> Tensor:
        if self.residual is None:
            return self.x
        return self.residual + (dropout(self.x, self.dropout) if self.dropout else self.x)


class TransformerBlock(nn.Module):
    """Self-attention and a feed-forward network, each with a residual connection and a layer norm.

    The leading arguments are named as in `torch.nn.TransformerEncoderLayer`. `dropout` acts on each
    branch's output, `attention_dropout` (by default the same) on the attention weights.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int | None = None,
        dropout: float = 0.0,
        activation: str = "gelu",
        layer_norm_eps: float = 1e-5,
        *,
        norm_first: bool = False,
        causal: bool = False,
        bias: bool = True,
        attention_dropout: float | None = None,
        scale: float | None = None,
        checkpointing: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if nhead < 1 or d_model % nhead:
            raise ValueError(f"a width of {d_model} cannot be split into {nhead} heads")
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {activation!r}")
        self.attention_dropout = dropout if attention_dropout is None else attention_dropout
        if not (0 <= dropout <= 1 and 0 <= self.attention_dropout <= 1):
            raise ValueError(f"dropout must lie between 0 and 1, not {dropout} and {self.attention_dropout}")
        self.attention_out_dropout = self.feed_forward_dropout = dropout
        self.d_model, self.nhead, self.activation, self.scale = d_model, nhead, activation, scale
        self.norm_first, self.causal, self.checkpointing = norm_first, causal, checkpointing
        inner = 4 * d_model if dim_feedforward is None else dim_feedforward
        options: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.qkv = Linear(d_model, 3 * d_model, **options)
        self.attention_out = Linear(d_model, d_model, **options)
        self.attention_norm = LayerNorm(d_model, layer_norm_eps, **options)
        self.up = Linear(d_model, inner, **options)
        self.down = Linear(inner, d_model, **options)
        self.feed_forward_norm = LayerNorm(d_model, layer_norm_eps, **options)

    def forward(
        self,
        x: Tensor | Stream,
        mask: Tensor | Packing | None = None,
        cache: KVCache | None = None,
        rows: Tensor | None = None,
    ) -> Any:
        """Map (batch, length, width) to the same. `mask` is true on real tokens; padding comes out as zero.

        A stack packs once and passes a `Stream` and its `Packing` from block to block instead. Its last
        block may be asked for only some `rows` of the packed result.
        """
        if isinstance(x, Tensor):
            if x.dim() != 3 or x.shape[2] != self.d_model:
                raise ValueError(f"expected (batch, length, {self.d_model}), got {tuple(x.shape)}")
            packing = mask if isinstance(mask, Packing) else Packing(x.shape[0], x.shape[1], mask, x.device)
            return packing.unpack(self.forward(Stream(packing.pack(x)), packing, cache).sum())
        if not isinstance(mask, Packing):
            raise TypeError("a Stream needs the Packing of its tokens")
        if cache is not None and not self.causal:
            raise ValueError("only a causal block can use a key-value cache")
        inferring = not (
            torch.compiler.is_compiling() or torch.is_grad_enabled() or self.training or x.dropout
        )
        if inferring and rows is None and (out := try_block(self, x.x, x.residual, mask, cache)):
            return Stream(*out)
        if self.checkpointing and cache is None and torch.is_grad_enabled():
            out = checkpoint(self._step, *x, mask, None, rows, use_reentrant=False)
        else:
            out = self._step(*x, mask, cache, rows)
        return Stream(out[0], out[1], self.feed_forward_dropout * self.training)

    def _step(
        self,
        x: Tensor,
        residual: Tensor | None,
        pending_dropout: float,
        packing: Packing,
        cache: KVCache | None,
        rows: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        if self.norm_first:
            x, residual = self.attention_norm.add(x, residual, pending_dropout)
        else:
            x = residual = Stream(x, residual, pending_dropout).sum()
        x = self._attend(x, packing, cache)
        if rows is not None:
            x, residual = x.index_select(0, rows), residual.index_select(0, rows)
        norm = self.feed_forward_norm if self.norm_first else self.attention_norm
        x, residual = norm.add(self.attention_out(x), residual, self.attention_out_dropout * self.training)
        branch = self.down(activate(self.up, x, self.activation))
        if self.norm_first:
            return branch, residual
        return self.feed_forward_norm.add(branch, x, self.feed_forward_dropout * self.training)[0], None

    def _attend(self, x: Tensor, packing: Packing, cache: KVCache | None) -> Tensor:
        qkv = self.qkv(x).unflatten(1, (3, self.nhead, -1))
        p = self.attention_dropout if self.training else 0.0
        if cache is not None:
            keys, values, mask = cache.append(qkv[:, 1:], packing)
            if cache.length > packing.length:
                queries = packing.unpack(qkv[:, 0]).transpose(1, 2)
                out = attention(
                    queries, keys, values, causal=True, key_mask=mask, dropout=p, scale=self.scale
                )
                return packing.pack(out.transpose(1, 2)).flatten(1)
        return packed_self_attention(
            qkv, packing.offsets, max_length=packing.length, causal=self.causal, dropout=p, scale=self.scale
        ).flatten(1)
