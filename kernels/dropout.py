"""Dropout with fastlm.reference.dropout's mask, for this kernel and for those that fuse it."""

import triton
import triton.language as tl
from torch import Tensor

from fastlm.kernels.launch import launch
from fastlm.kernels.tiles import load_tile, store_tile, tile_of_program, tiling
from fastlm.spec import dropout_terms


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x7FEB352D
    x = (x ^ (x >> 15)) * 0x846CA68B
    return x ^ (x >> 16)


@triton.jit
def row_salts(seed: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The part of the hash that a row's columns share. `seed` is a pointer, and `rows` are int64."""
    seeded = tl.load(seed) ^ rows
    return _mix(_mix(seeded.to(tl.uint32)) ^ (seeded >> 32).to(tl.uint32))


@triton.jit
def _draws(salts: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    """16 bits for the even column of each pair, below 16 for the odd one."""
    return _mix(salts ^ (pairs.to(tl.uint32) * 0x9E3779B9))


@triton.jit
def kept(salts: tl.tensor, first: tl.tensor, threshold: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """The (rows, COLUMNS) mask of a tile that starts at an even column."""
    bits = _draws(salts[:, None], ((first >> 1) + tl.arange(0, COLUMNS // 2))[None, :])
    return tl.interleave(bits & 0xFFFF, bits >> 16).to(tl.int32) >= threshold


@triton.jit
def kept_transposed(salts: tl.tensor, columns: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """The (columns, rows) mask. A pair's columns fall to different threads, so each computes the hash."""
    bits = _draws(salts[None, :], (columns >> 1)[:, None])
    return ((bits >> (16 * (columns & 1)).to(tl.uint32)[:, None]) & 0xFFFF).to(tl.int32) >= threshold


@triton.jit
def drop(values: tl.tensor, rows: tl.tensor, first: tl.tensor, dropout: tl.tuple) -> tl.tensor:
    """Dropout on a tile whose columns start at `first`."""
    seed, threshold, factor = dropout
    return tl.where(kept(row_salts(seed, rows), first, threshold, values.shape[1]), values * factor, 0.0)


@triton.jit(do_not_specialize=["height"])
def _dropout(
    x: tl.tensor,
    out: tl.tensor,
    dropout: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, first = tile_of_program(width, ROWS, COLUMNS)
    columns = first + tl.arange(0, COLUMNS)
    values = load_tile(x, rows, columns, height, width)
    store_tile(out, rows, columns, height, width, drop(values, rows, first, dropout))


def dropout_argument(p: float, seed: Tensor | None) -> tuple[Tensor, int, float] | None:
    """Dropout as kernels take it: (seed, threshold, factor), or None for none."""
    return None if seed is None else (seed, *dropout_terms(p))


def forward(x: Tensor, out: Tensor, p: float, seed: Tensor) -> None:
    grid, tile = tiling(x)
    launch(_dropout, grid, x, out, dropout_argument(p, seed), *x.shape, **tile)
