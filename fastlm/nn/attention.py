"""`torch.nn.MultiheadAttention` on the fused attention kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastlm.nn.packing import values_are_hidden
from fastlm.ops.attention import attention
from fastlm.ops.linear import linear


class MultiheadAttention(nn.MultiheadAttention):
    """Fused with `need_weights=False` and no mask but padding and causality; otherwise PyTorch's own code."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if need_weights or not self._covers(query, key, value, key_padding_mask, attn_mask, is_causal):
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal
            )
        q, k, v = (
            self._batch_first(x).unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)
            for x in self._project(query, key, value)
        )
        real = None if key_padding_mask is None else torch.atleast_2d(key_padding_mask == 0)
        out = attention(q, k, v, causal=is_causal, key_mask=real, dropout=self.dropout * self.training)
        out = out.transpose(1, 2).flatten(2)
        out = out[0] if query.dim() == 2 else self._batch_first(out)
        return linear(out, self.out_proj.weight, self.out_proj.bias), None

    def _covers(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        padding: Tensor | None,
        mask: Tensor | None,
        causal: bool,
    ) -> bool:
        """Whether the kernels serve this call. A malformed one is left to PyTorch to refuse."""
        if (
            self.bias_k is not None
            or self.add_zero_attn
            or query.is_nested
            or key.is_nested
            or value.is_nested
        ):
            return False
        if not (query.dim() == key.dim() == value.dim() in (2, 3)):
            return False
        if (query.shape[-1], key.shape[-1], value.shape[-1]) != (self.embed_dim, self.kdim, self.vdim):
            return False
        # PyTorch lines the first query up with the first key; the kernels, the last with the last.
        square = self._batch_first(query).shape[1] == self._batch_first(key).shape[1]
        if causal != (mask is not None) or (causal and not square):
            return False
        return padding is None or _only_hides(padding)

    def _batch_first(self, x: Tensor) -> Tensor:
        return x[None] if x.dim() == 2 else x if self.batch_first else x.transpose(0, 1)

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        if self.in_proj_weight is None:
            weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        elif query is key and key is value:
            return linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return [linear(*parts) for parts in zip((query, key, value), weights, biases, strict=True)]


def _only_hides(padding: Tensor) -> bool:
    """PyTorch's encoders turn a boolean mask into 0 and -inf, but a float mask may also be any bias."""
    if not padding.is_floating_point():
        return padding.dtype == torch.bool
    if padding.requires_grad or values_are_hidden(padding):
        return False
    return bool(((padding == 0) | padding.isneginf()).all())
