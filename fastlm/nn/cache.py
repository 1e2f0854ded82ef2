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
        return self.first(end)

    def first(self, columns: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Views of the keys, the values and their mask."""
        keys, values = self.buffer.narrow(3, 0, columns).unbind()
        return keys, values, None if self.mask is None else self.mask.narrow(1, 0, columns)

    def keep(self, rows: Tensor) -> None:
        """Keep only these rows of the batch, in this order."""
        filled = self.buffer[:, rows, :, : self.length]
        self.buffer = filled.new_empty(*filled.shape[:3], self.capacity, filled.shape[4])
        self.buffer[:, :, :, : self.length] = filled
        self.mask = None if self.mask is None else self.mask[rows]


class StaticCache(KVCache):
    """Continues a cache, a column a call, with shapes and addresses that never change, as a CUDA graph needs.

    The next column's number lives on the device, so nothing checks that it is within the capacity.
    """

    mask: Tensor

    def __init__(self, cache: KVCache) -> None:
        super().__init__(cache.capacity)
        self.buffer, self.length = cache.buffer, cache.length + 1  # as after one step, and then never moved
        self.column = self.buffer.new_full((1,), cache.length, dtype=torch.int64)
        self.mask = self.buffer.new_zeros(self.buffer.shape[1], self.capacity, dtype=torch.bool)
        self.mask[:, : cache.length] = True if cache.mask is None else cache.mask[:, : cache.length]

    def seen(self) -> Tensor:
        return self.mask.sum(1, keepdim=True)

    def check_room(self, packing: Packing) -> None:
        if (packing.batch, packing.length) != (len(self.mask), 1) or packing.mask is not None:
            raise ValueError(f"a static cache takes one new token for each of its {len(self.mask)} rows")

    def append(self, kv: Tensor, packing: Packing) -> tuple[Tensor, Tensor, Tensor]:
        self.buffer.index_copy_(3, self.column, kv.transpose(0, 1)[:, :, :, None])
        self.mask.index_fill_(1, self.column, True)
        self.column += 1
        return self.buffer[0], self.buffer[1], self.mask
