"""Attention with the whole matrix of scores in memory."""

from itertools import pairwise

import torch
from torch import Tensor

from fastlm.reference.dropout import dropout
from fastlm.spec import wide


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    offsets: Tensor | None,
    causal: bool,
    scale: float,
    p: float,
    seed: Tensor | None,
) -> Tensor:
    """q, k, v: (batch, heads, length, dim). With offsets, the length axis holds many sequences."""
    rows = torch.arange(q.shape[:-1].numel(), device=q.device).view(q.shape[:-1])
    if key_mask is not None:
        k, v = (torch.where(key_mask[:, None, :, None], x, 0) for x in (k, v))

    def attend(span: slice) -> Tensor:
        queries, keys, values = (x[:, :, span].to(wide(q.dtype)) for x in (q, k, v))
        scores = queries @ keys.mT * scale
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
        if causal:
            visible = visible.tril(keys.shape[2] - queries.shape[2])
        if key_mask is not None:
            visible = visible & key_mask[:, None, None, :]
        sees_any = visible.any(-1, keepdim=True)
        weights = scores.masked_fill(~visible & sees_any, -torch.inf).softmax(-1).masked_fill(~sees_any, 0)
        return (dropout(weights, p, seed, rows[:, :, span]) @ values).to(q.dtype)

    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        if offsets is None or len(offsets) == 1:
            return attend(slice(None))
        return torch.cat([attend(slice(*bounds)) for bounds in pairwise(offsets.tolist())], dim=2)
