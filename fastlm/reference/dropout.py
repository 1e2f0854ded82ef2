"""The dropout mask that every backend computes: a hash of the seed, the row and the column."""

import torch
from torch import Tensor

from fastlm.spec import dropout_terms

_LOW_32 = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """A bijection on 32-bit words, with the constants of Chris Wellons' lowbias32."""
    x = (x ^ (x >> 16)) * 0x7FEB352D & _LOW_32
    x = (x ^ (x >> 15)) * 0x846CA68B & _LOW_32
    return x ^ (x >> 16)


def draws(seed: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """16 random bits for each row and column. Neighbouring columns share one hash."""
    row_keys = _mix(_mix((seed ^ rows) & _LOW_32) ^ (seed >> 32) ^ (rows >> 32))
    bits = _mix(row_keys ^ ((columns >> 1) * 0x9E3779B9 & _LOW_32))
    return (bits >> (16 * (columns & 1))) & 0xFFFF


def dropout(x: Tensor, p: float, seed: Tensor | None, rows: Tensor | None = None) -> Tensor:
    """Columns run along the last axis; rows count the other axes in order, unless given."""
    if seed is None:
        return x
    threshold, factor = dropout_terms(p)
    if rows is None:
        rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(x.shape[:-1])
    keep = draws(seed, rows[..., None], torch.arange(x.shape[-1], device=x.device)) >= threshold
    return torch.where(keep, x * factor, 0)
