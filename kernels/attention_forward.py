"""Attention's forward kernels. See attention_tiles.py for the terms."""

import triton
import triton.language as tl

from fastlm.kernels.attention_tiles import (
    LOG2_E,
    SIZES,
    hide,
    key_tile,
    load_rows,
    locate,
    matrix_of,
    plan_keys,
    store_rows,
)
from fastlm.kernels.dropout import kept, row_salts
from fastlm.kernels.tiles import LOWEST


@triton.jit(do_not_specialize=[*SIZES, "split_tiles"])
def attend(
    log_sums: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    split_tiles: tl.tensor,
    key_mask: tl.tensor,
    offsets: tl.tensor,
    dropout: tl.tuple,
    scale: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    tiles: tl.tensor,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    WIDTH: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One tile of queries against one split of the keys. Each split fills a batch of results of its own."""
    tile, place, first_row, queries, keys = locate(offsets, heads, queries, keys, tiles)
    first = (tiles - 1 - tile) * QUERIES  # late queries see the most keys, so they start first
    if first >= queries:
        return
    index = first + tl.arange(0, QUERIES)
    inside = index < queries
    query_rows = load_rows(matrix_of(q, place), first, inside, WIDTH)
    key_matrix, value_matrix = matrix_of(k, place), matrix_of(v, place)
    if dropout is not None:
        salts = row_salts(dropout[0], first_row + index)

    split = tl.program_id(1)
    span = (split * split_tiles * KEYS, tl.minimum((split + 1) * split_tiles * KEYS, keys))
    # Inner tiles scale their largest score instead of every score, which takes a positive scale.
    plan = plan_keys(key_mask, place[0], keys, span, first + keys - queries, scale > 0, CAUSAL, QUERIES, KEYS)
    scale *= LOG2_E
    within = tl.arange(0, KEYS)[None, :]
    top = tl.full((QUERIES,), LOWEST, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    result = tl.zeros((QUERIES, WIDTH), tl.float32)
    for BOUNDARY in tl.static_range(2):
        for turn in range(plan[2 + BOUNDARY]):
            first_key, real = key_tile(plan, turn, key_mask, place[0], keys, BOUNDARY, KEYS)
            key_rows = load_rows(key_matrix, first_key, real, WIDTH)
            scores = tl.dot(query_rows, tl.trans(key_rows), input_precision=PRECISION)
            if BOUNDARY:
                diagonals = (index + keys - queries)[:, None]
                scores = hide(scores * scale, real[None, :], first_key + within, diagonals, CAUSAL)
                new_top = tl.maximum(top, tl.max(scores, 1))
                weights = tl.exp2(scores - new_top[:, None])
            else:
                new_top = tl.maximum(top, tl.max(scores, 1) * scale)
                weights = tl.exp2(scores * scale - new_top[:, None])
            shrink = tl.exp2(top - new_top)
            top = new_top
            total = total * shrink + tl.sum(weights, 1)
            if dropout is not None:
                weights = tl.where(kept(salts, first_key, dropout[1], KEYS), weights, 0.0)
            value_rows = load_rows(value_matrix, first_key, real, WIDTH)
            result *= shrink[:, None]
            result = tl.dot(weights.to(value_rows.dtype), value_rows, result, input_precision=PRECISION)

    total = tl.where(total == 0, 1.0, total)  # a query that sees no key
    result *= ((1.0 if dropout is None else dropout[2]) / total)[:, None]
    earlier_batches = split.to(tl.int64) * (tl.num_programs(0) // tiles // heads)
    store_rows(matrix_of(out, (place[0] + earlier_batches, place[1], place[2])), first, inside, result)
    tl.store(log_sums + earlier_batches * heads * queries + first_row + index, top + tl.log2(total), inside)


@triton.jit(do_not_specialize=["heads", "queries", "splits"])
def merge_splits(
    log_sums: tl.tensor,
    out: tl.tuple,
    split_log_sums: tl.tensor,
    split_outs: tl.tensor,
    splits: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """One query's result: those of the splits, weighted by their shares of the softmax."""
    query, place, first_row, _, _ = locate(None, heads, queries, queries, queries)
    pointer, stride, dim = matrix_of(out, place)
    rows = tl.num_programs(0).to(tl.int64)
    split = tl.arange(0, SPLITS)
    logs = tl.load(split_log_sums + split * rows + first_row + query, split < splits, -float("inf"))
    top = tl.max(logs, 0)
    shares = tl.exp2(logs - top)
    total = tl.sum(shares, 0)
    parts = load_rows((split_outs + (first_row + query) * dim, rows * dim, dim), 0, split < splits, WIDTH)
    columns = tl.arange(0, WIDTH)
    merged = tl.sum(parts * shares[:, None], 0) / total
    tl.store(pointer + query.to(tl.int64) * stride + columns, merged, columns < dim)
    tl.store(log_sums + first_row + query, top + tl.log2(total))
