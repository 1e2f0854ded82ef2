"""One launch over many flat tensors, through a table of their addresses.

The table is int64, with a column for each slot of equally long tensors. Its rows are the slot's first
program, its length, and then each tensor's address. A program takes one chunk of one slot: first the
whole blocks, with 16-byte accesses if the slot is aligned for them, and then the rest.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastlm.kernels.launch import ceil_div

CHUNK = tl.constexpr(16384)
BLOCK = tl.constexpr(1024)
ELEMENT_TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

# A CUDA graph reads the host's copy again at each replay, and nothing tells us when the graph is gone.
_captured_tables: list[Tensor] = []


def upload(rows: Sequence[Sequence[Tensor]]) -> tuple[Tensor, tuple[int]]:
    """The table whose slots are the columns of `rows`, and the grid that covers them."""
    chunk, device = CHUNK.value, rows[0][0].device
    lengths = [x.numel() for x in rows[0]]
    *firsts, programs = accumulate((ceil_div(length, chunk) for length in lengths), initial=0)
    addresses = [[x.data_ptr() for x in row] for row in rows]
    table = torch.tensor([firsts, lengths, *addresses], dtype=torch.int64, device="cpu")
    if device.type != "cuda":
        return table.to(device), (programs,)
    with torch.cuda.device(device):
        table = table.pin_memory()
        if torch.cuda.is_current_stream_capturing():
            _captured_tables.append(table)
        return table.to(device, non_blocking=True), (programs,)


@triton.jit
def find_chunk(table: tl.tensor, slots: tl.tensor) -> tl.tuple:
    """This program's slot, and the start and length of its chunk."""
    program = tl.program_id(0)
    # The last slot that starts at or before this program: empty ones before it share its start.
    slot = tl.zeros_like(slots)
    beyond = slots
    while beyond - slot > 1:
        middle = (slot + beyond) // 2
        reached = tl.load(table + middle) <= program
        slot = tl.where(reached, middle, slot)
        beyond = tl.where(reached, beyond, middle)
    start = (program - tl.load(table + slot)) * CHUNK
    return slot, start, tl.minimum(tl.load(table + slots + slot) - start, CHUNK).to(tl.int32)


@triton.jit
def address_of(table: tl.tensor, slots: tl.tensor, slot: tl.tensor, row: tl.constexpr) -> tl.tensor:
    return tl.load(table + (2 + row) * slots + slot)


@triton.jit
def part_bounds(address_bits: tl.tensor, length: tl.tensor, REST: tl.constexpr) -> tl.tuple:
    """Where a part of the chunk begins and ends. `address_bits` is the OR of the slot's addresses."""
    whole = tl.where((address_bits & 15) == 0, length // BLOCK * BLOCK, 0)
    return (whole if REST else tl.zeros_like(whole)), (length if REST else whole)


@triton.jit
def block_mask(first: tl.tensor, length: tl.tensor, REST: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, BLOCK) < length if REST else tl.full((BLOCK,), 1, tl.int1)


@triton.jit
def block_at(address: tl.tensor, first: tl.tensor, ELEMENT: tl.constexpr, REST: tl.constexpr) -> tl.tensor:
    """Pointers to the block that starts at element `first`."""
    if REST:
        base = address.to(tl.pointer_type(ELEMENT))
    else:
        # The hint stays with the value it is given, so that must be one that the rest does not share.
        base = tl.multiple_of((address >> 4 << 4).to(tl.pointer_type(ELEMENT)), 16)
    return base + first + tl.arange(0, BLOCK)
