"""The norm of many tensors, and their rescaling.

Arithmetic is float64, in which no square of a float32 overflows or vanishes.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastlm.kernels.launch import launch
from fastlm.kernels.tensor_table import (
    BLOCK,
    ELEMENT_TYPES,
    address_of,
    block_at,
    block_mask,
    find_chunk,
    part_bounds,
    upload,
)


@triton.jit
def _bits(magnitudes: tl.tensor) -> tl.tensor:
    """Integers in the order of the magnitudes, with NaN on top, where a floating maximum would drop it."""
    return magnitudes.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF


@triton.jit
def _merge(totals: tl.tensor, terms: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.maximum(_bits(totals), _bits(terms)).to(tl.float64, bitcast=True) if LARGEST else totals + terms


@triton.jit
def _reduce(totals: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.max(_bits(totals), 0).to(tl.float64, bitcast=True) if LARGEST else tl.sum(totals, 0)


@triton.jit(do_not_specialize=["slots"])
def _chunk_norms(
    table: tl.tensor,
    parts: tl.tensor,
    slots: tl.tensor,
    ELEMENT: tl.constexpr,
    SQUARE: tl.constexpr,
    LARGEST: tl.constexpr,
) -> None:
    slot, start, length = find_chunk(table, slots)
    address = address_of(table, slots, slot, 0)
    totals = tl.zeros((BLOCK,), tl.float64)
    for REST in tl.static_range(2):
        begin, end = part_bounds(address, length, REST)
        for first in range(begin, end, BLOCK):
            x = tl.load(block_at(address, start + first, ELEMENT, REST), block_mask(first, length, REST), 0.0)
            magnitudes = tl.abs(x.to(tl.float32)).to(tl.float64)
            totals = _merge(totals, magnitudes * magnitudes if SQUARE else magnitudes, LARGEST)
    tl.store(parts + tl.program_id(0), _reduce(totals, LARGEST))


@triton.jit(do_not_specialize=["count"])
def _total_norm(
    parts: tl.tensor, out: tl.tensor, count: tl.tensor, SQUARE: tl.constexpr, LARGEST: tl.constexpr
) -> None:
    totals = tl.zeros((BLOCK,), tl.float64)
    for first in range(0, count, BLOCK):
        index = first + tl.arange(0, BLOCK)
        totals = _merge(totals, tl.load(parts + index, index < count, 0.0), LARGEST)
    total = _reduce(totals, LARGEST)
    tl.store(out, tl.sqrt(total) if SQUARE else total)


@triton.jit(do_not_specialize=["slots"])
def _scale(table: tl.tensor, factor: tl.tensor, slots: tl.tensor, ELEMENT: tl.constexpr) -> None:
    multiplier = tl.load(factor)
    if multiplier < 1:
        slot, start, length = find_chunk(table, slots)
        address = address_of(table, slots, slot, 0)
        for REST in tl.static_range(2):
            begin, end = part_bounds(address, length, REST)
            for first in range(begin, end, BLOCK):
                block = block_at(address, start + first, ELEMENT, REST)
                inside = block_mask(first, length, REST)
                scaled = tl.load(block, inside, 0.0).to(tl.float32).to(tl.float64) * multiplier
                tl.store(block, scaled.to(tl.float32), inside)


def norm(tensors: list[Tensor], norm_type: float, out: Tensor) -> None:
    table, grid = upload([tensors])
    parts = table.new_empty(grid, dtype=torch.float64)
    kind = {"SQUARE": norm_type == 2, "LARGEST": norm_type == math.inf}
    launch(_chunk_norms, grid, table, parts, len(tensors), ELEMENT=ELEMENT_TYPES[tensors[0].dtype], **kind)
    launch(_total_norm, (1,), parts, out, len(parts), **kind)


def scale_(tensors: list[Tensor], factor: Tensor) -> None:
    table, grid = upload([tensors])
    launch(_scale, grid, table, factor, len(tensors), ELEMENT=ELEMENT_TYPES[tensors[0].dtype])
