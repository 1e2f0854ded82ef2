"""Checks of ids and labels, made on the host where they can be."""

from typing import Any

import torch
from torch import Tensor

from fastlm.nn.packing import Packing, move, values_are_hidden

IGNORED = -100


def packing_for(input_ids: Tensor, mask: Tensor | None, device: torch.device) -> Packing:
    if not isinstance(input_ids, Tensor):
        raise TypeError(f"input_ids must be a tensor, not {type(input_ids).__name__}")
    if input_ids.dim() != 2:
        raise ValueError(f"input_ids must have shape (batch, length), not {tuple(input_ids.shape)}")
    return Packing(input_ids.shape[0], input_ids.shape[1], mask, device)


def fetch(packing: Packing, *tensors: Tensor | None) -> list[Any]:
    """Bring targets to where they are checked. Call it first: later it would wait for the blocks."""
    return [None if x is None else move(x, packing.home) for x in tensors]


def integers(name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    if x.is_floating_point() or x.is_complex():
        raise TypeError(f"{name} must hold integers, not {x.dtype}")
    if x.shape != shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; the input needs {shape}")
    return x.long()


def pack_integers(name: str, x: Tensor, packing: Packing, fill: int = 0) -> Tensor:
    """One integer a real token, where the packing does its index arithmetic."""
    return packing.pack(move(integers(name, x, (packing.batch, packing.length)), packing.home), fill)


def within(x: Tensor, limit: int, message: str) -> Tensor:
    """`x`, having checked that it indexes a table of `limit` rows."""
    if values_are_hidden(x):
        torch._assert_async(((x >= 0) & (x < limit)).all(), message)
        return x.clamp(0, limit - 1)
    if x.numel():
        low, high = map(int, x.aminmax())
        if low < 0 or high >= limit:
            raise ValueError(f"{message} (found {low if low < 0 else high})")
    return x
