"""What the attention kernels share: finding a program's work, and reading and masking its tiles.

A "view" is a (batch, heads, length, dim) tensor as (pointer, three strides, dim); a "matrix" is one head of
one sequence as (pointer, stride, dim). A tile has QUERIES queries and KEYS keys, and heads are padded with
zeros to WIDTH. Scores and log sums are in base 2.
"""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
_MASK_BLOCK = tl.constexpr(1024)
# A change in any of these must not compile a kernel.
SIZES = ["heads", "queries", "keys", "tiles"]


@triton.jit
def locate(
    offsets: tl.tensor, heads: tl.tensor, queries: tl.tensor, keys: tl.tensor, tiles: tl.tensor
) -> tl.tuple:
    """This program's tile, (batch, head, first token) and first row of log sums, and its sequence's sizes.

    One grid axis counts them all, because the others end at 65,535.
    """
    pair = tl.program_id(0) // tiles
    batch = (pair // heads).to(tl.int64)
    head = (pair % heads).to(tl.int64)
    if offsets is None:
        token = tl.zeros_like(batch)
        first_row = pair.to(tl.int64) * queries
    else:
        token = tl.load(offsets + batch)
        first_row = head * queries + token
        queries = (tl.load(offsets + batch + 1) - token).to(tl.int32)
        keys = queries
        batch = tl.zeros_like(batch)
    return tl.program_id(0) % tiles, (batch, head, token), first_row, queries, keys


@triton.jit
def matrix_of(view: tl.tuple, place: tl.tuple) -> tl.tuple:
    pointer, batch_stride, head_stride, stride, dim = view
    return pointer + place[0] * batch_stride + place[1] * head_stride + place[2] * stride, stride, dim


@triton.jit
def _pointers(matrix: tl.tuple, first: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    pointer, stride, dim = matrix
    columns = tl.arange(0, WIDTH)[None, :]
    within = tl.arange(0, wanted.shape[0]).to(tl.int64)[:, None] * stride + columns
    return pointer + tl.cast(first, tl.int64) * stride + within, wanted[:, None] & (columns < dim)


@triton.jit
def load_rows(matrix: tl.tuple, first: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The rows from `first` on. Those not `wanted` are never read, so a NaN in them does no harm."""
    pointers, inside = _pointers(matrix, first, wanted, WIDTH)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_rows(matrix: tl.tuple, first: tl.tensor, wanted: tl.tensor, values: tl.tensor) -> None:
    pointers, inside = _pointers(matrix, first, wanted, values.shape[1])
    tl.store(pointers, values, inside)


@triton.jit
def real_keys(key_mask: tl.tensor, batch: tl.tensor, columns: tl.tensor, keys: tl.tensor) -> tl.tensor:
    real = columns < keys
    if key_mask is not None:
        real = tl.load(key_mask + batch * keys + columns, real, 0) != 0
    return real


@triton.jit
def _real_span(
    key_mask: tl.tensor, batch: tl.tensor, keys: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> tl.tuple:
    """[begin, end) less the hidden keys at its edges, and whether all that is left is real."""
    low = end
    high = begin
    count = tl.zeros_like(begin)
    for first in range(begin, end, _MASK_BLOCK):
        columns = first + tl.arange(0, _MASK_BLOCK)
        real = real_keys(key_mask, batch, columns, keys) & (columns < end)
        low = tl.minimum(low, tl.min(tl.where(real, columns, end), 0))
        high = tl.maximum(high, tl.max(tl.where(real, columns + 1, begin), 0))
        count += tl.sum(real.to(tl.int32), 0)
    return low, high, count == high - low


@triton.jit
def plan_keys(
    key_mask: tl.tensor,
    batch: tl.tensor,
    keys: tl.tensor,
    span: tl.tuple,
    diagonal: tl.tensor,
    may_skip_masks: tl.tensor,
    CAUSAL: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The key tiles within `span` that a tile of queries sees, whose first query lines up with `diagonal`.

    Returns the first tile, the first inner tile, and the numbers of inner tiles and of boundary tiles.
    Inner tiles are a run that needs no mask.
    """
    begin, end = span
    if CAUSAL:
        end = tl.maximum(tl.minimum(end, diagonal + QUERIES), begin)
    if key_mask is not None:
        begin, end, solid = _real_span(key_mask, batch, keys, begin, end)
        may_skip_masks &= solid
    clear = tl.minimum(end, diagonal + 1) if CAUSAL else end
    first_inner = tl.cdiv(begin, KEYS)
    inner = tl.where(may_skip_masks, tl.maximum(clear // KEYS - first_inner, 0), 0)
    seen = tl.where(begin < end, tl.cdiv(end, KEYS) - begin // KEYS, 0)
    return begin // KEYS, first_inner, inner, seen - inner


@triton.jit
def key_tile(
    plan: tl.tuple,
    turn: tl.tensor,
    key_mask: tl.tensor,
    batch: tl.tensor,
    keys: tl.tensor,
    BOUNDARY: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tuple:
    """The first key of a plan's inner or boundary tile number `turn`, and which of its keys are real."""
    first_tile, first_inner, inner, _ = plan
    if BOUNDARY:
        tile = first_tile + turn
        first = tl.where(tile < first_inner, tile, tile + inner) * KEYS
        real = real_keys(key_mask, batch, first + tl.arange(0, KEYS), keys)
    else:
        first = (first_inner + turn) * KEYS
        real = tl.full((KEYS,), 1, tl.int1)
    return first, real


@triton.jit
def hide(
    scores: tl.tensor, real: tl.tensor, columns: tl.tensor, diagonals: tl.tensor, CAUSAL: tl.constexpr
) -> tl.tensor:
    """-inf for keys that are not real, or come after the key that a query lines up with."""
    return tl.where(real & (columns <= diagonals) if CAUSAL else real, scores, -float("inf"))
