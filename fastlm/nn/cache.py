"""The key-value cache that lets a causal block continue a sequence."""

import torch
from torch import Tensor

from fastlm.nn.packing import Packing, move


class KVCache:
    """One block's keys and values, in a buffer that is allocated once, by the first call.

    Every call appends all its columns, so `capacity` counts padding too. Padding may lie anywhere.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0
        self.buffer = torch.empty(0)  # (2, batch, heads, capacity, dim)
        self.mask: Tensor | None = None  # (batch, capacity); None until there is padding

    def seen(self) -> Tensor | int:
        """How many real tokens each row holds: (batch, 1), or one number for all."""
        return self.length if self.mask is None else self.mask[:, : self.length].sum(1, keepdim=True)

    def check_room(self, packing: Packing) -> None:
        if self.length + packing.length > self.capacity:
            raise ValueError(f"the cache holds {self.capacity} tokens, not {self.length + packing.length}")
        if self.length and packing.batch != self.buffer.shape[1]:
            raise ValueError(f"the cache holds {self.buffer.shape[1]} rows; the input has {packing.batch}")

    def append(self, kv: Tensor, packing: Packing) -> tuple[Tensor, Tensor, Tensor | None]:
        """Store `kv`, (tokens, 2, heads, dim). Returns all keys and values so far, and their mask."""
        self.check_room(packing)
        start, end = self.length, self.length + packing.length
        if start == 0:
            self.buffer = kv.new_empty(2, packing.batch, kv.shape[2], self.capacity, kv.shape[3])
        self.buffer[:, :, :, start:end] = packing.unpack(kv).permute(2, 0, 3, 1, 4)
        if packing.mask is not None:
            if self.mask is None:
                self.mask = kv.new_ones(packing.batch, self.capacity, dtype=torch.bool)
            self.mask[:, start:end] = move(packing.mask, kv.device)
        self.length = end
        filled = self.buffer[:, :, :, :end]
        return filled[0], filled[1], None if self.mask is None else self.mask[:, :end]

    def keep(self, rows: Tensor) -> None:
        """Keep only these rows of the batch, in this order."""
        self.buffer = self.buffer[:, rows]
        self.mask = None if self.mask is None else self.mask[rows]
