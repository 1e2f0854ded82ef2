"""Tiles of contiguous matrices, for the kernels that stream through them."""

import triton
import triton.language as tl
from torch import Tensor

from fastlm.kernels.launch import ceil_div, chip_of, launch, power_of_two

# Four warps each make two 16-byte loads of half-precision values a thread.
_TILE = 2048
_WIDEST_TILE = 256
# What a processor holds at 64 registers a thread.
_RESIDENT_WARPS = 32
# The lowest float32. As the start of a running maximum it spares -inf - -inf.
LOWEST = tl.constexpr(-3.4028234663852886e38)


def tiling(x: Tensor) -> tuple[tuple[int], dict[str, int]]:
    """A grid with one program for each tile of `x`, and the tile's shape."""
    columns = min(max(power_of_two(x.shape[1]), 16), _WIDEST_TILE)
    rows = _TILE // columns
    return (ceil_div(x.shape[0], rows) * ceil_div(x.shape[1], columns),), {"ROWS": rows, "COLUMNS": columns}


def summing_grid(x: Tensor, tile: dict[str, int]) -> tuple[tuple[int], int]:
    """A grid that sums columns, and its number of groups. A group takes every groups-th tile of rows."""
    across = ceil_div(x.shape[1], tile["COLUMNS"])
    resident = chip_of(x).processors * _RESIDENT_WARPS // tile.get("num_warps", 4)
    groups = min(ceil_div(x.shape[0], tile["ROWS"]), ceil_div(resident, max(across, 1)))
    return (groups * across,), groups


@triton.jit
def group_of_program(width: tl.tensor, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's place down the matrix, as int64, and its first column."""
    across = tl.cdiv(width, COLUMNS)
    return (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * COLUMNS


@triton.jit
def tile_of_program(width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """This program's rows and its first column."""
    group, first = group_of_program(width, COLUMNS)
    return group * ROWS + tl.arange(0, ROWS), first


@triton.jit
def load_tile(
    matrix: tl.tensor, rows: tl.tensor, columns: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Values in float32, with zeros outside the matrix."""
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None] * width + columns[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def store_tile(
    matrix: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    values: tl.tensor,
) -> None:
    inside = (rows < height)[:, None] & (columns < width)[None, :]
    tl.store(matrix + rows[:, None] * width + columns[None, :], values, inside)


@triton.jit
def load_vector(vector: tl.tensor, columns: tl.tensor, width: tl.tensor) -> tl.tensor:
    """A (1, columns) tile in float32."""
    return tl.load(vector + columns[None, :], (columns < width)[None, :], 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["height"])
def _sum_rows(
    parts: tl.tensor,
    out: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, height, ROWS):
        total += load_tile(parts, first + tl.arange(0, ROWS).to(tl.int64), columns, height, width)
    tl.store(out + columns, tl.sum(total, 0), columns < width)


def sum_rows(parts: Tensor, out: Tensor) -> None:
    """Adds up the partial sums that programs left, one a row, in a fixed order."""
    launch(_sum_rows, (ceil_div(out.numel(), 32),), parts, out, len(parts), out.numel(), ROWS=64, COLUMNS=32)
