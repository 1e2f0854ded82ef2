"""Attention's backward kernels. See attention_tiles.py for the terms.

Each gradient is summed inside one program, so there are no atomics. `query_gradients` runs first, and
leaves each query's delta (out . grad) and dropout salt for `key_gradients`. Where one tile holds all of a
sequence's keys, `key_gradients` does the whole job alone.
"""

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
    real_keys,
    store_rows,
)
from fastlm.kernels.dropout import kept, kept_transposed, row_salts


@triton.jit
def _delta(grad_rows: tl.tensor, out: tl.tuple, first: tl.tensor, inside: tl.tensor) -> tl.tensor:
    out_rows = load_rows(out, first, inside, grad_rows.shape[1])
    return tl.sum(out_rows.to(tl.float32) * grad_rows.to(tl.float32), 1)


@triton.jit(do_not_specialize=SIZES)
def query_gradients(
    log_sums: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    grad: tl.tuple,
    deltas: tl.tensor,
    salts: tl.tensor,
    grad_q: tl.tuple,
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
    tile, place, first_row, queries, keys = locate(offsets, heads, queries, keys, tiles)
    first = (tiles - 1 - tile) * QUERIES
    if first >= queries:
        return
    index = first + tl.arange(0, QUERIES)
    inside = index < queries
    grad_rows = load_rows(matrix_of(grad, place), first, inside, WIDTH)
    delta = _delta(grad_rows, matrix_of(out, place), first, inside)
    tl.store(deltas + first_row + index, delta, inside)
    if dropout is not None:
        salt = row_salts(dropout[0], first_row + index)
        tl.store(salts + first_row + index, salt.to(tl.int32), inside)
    log_sum = tl.load(log_sums + first_row + index, inside, float("inf"))
    query_rows = load_rows(matrix_of(q, place), first, inside, WIDTH)
    key_matrix, value_matrix = matrix_of(k, place), matrix_of(v, place)

    span = (tl.zeros_like(keys), keys)
    plan = plan_keys(key_mask, place[0], keys, span, first + keys - queries, True, CAUSAL, QUERIES, KEYS)
    within = tl.arange(0, KEYS)[None, :]
    result = tl.zeros((QUERIES, WIDTH), tl.float32)
    for BOUNDARY in tl.static_range(2):
        for turn in range(plan[2 + BOUNDARY]):
            first_key, real = key_tile(plan, turn, key_mask, place[0], keys, BOUNDARY, KEYS)
            key_rows = load_rows(key_matrix, first_key, real, WIDTH)
            value_rows = load_rows(value_matrix, first_key, real, WIDTH)
            scores = tl.dot(query_rows, tl.trans(key_rows), input_precision=PRECISION)
            scores = scores * (scale * LOG2_E) - log_sum[:, None]
            if BOUNDARY:
                diagonals = (index + keys - queries)[:, None]
                scores = hide(scores, real[None, :], first_key + within, diagonals, CAUSAL)
            grad_weights = tl.dot(grad_rows, tl.trans(value_rows), input_precision=PRECISION)
            if dropout is not None:
                mask = kept(salt, first_key, dropout[1], KEYS)
                grad_weights = tl.where(mask, grad_weights * dropout[2], 0.0)
            grad_scores = tl.exp2(scores) * (grad_weights - delta[:, None])
            result = tl.dot(grad_scores.to(key_rows.dtype), key_rows, result, input_precision=PRECISION)
    store_rows(matrix_of(grad_q, place), first, inside, result * scale)


@triton.jit
def _plan_queries(
    real: tl.tensor, diagonal: tl.tensor, queries: tl.tensor, CAUSAL: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tuple:
    """Where the queries that see a tile of keys begin, stop needing a mask, and end.

    The tile's first key lines up with query `diagonal`.
    """
    count = tl.sum(real.to(tl.int32), 0)
    end = tl.where(count > 0, queries, 0)
    begin = tl.zeros_like(end)
    clear = begin
    if CAUSAL:
        begin = tl.maximum(diagonal, 0) // QUERIES * QUERIES
        clear = tl.cdiv(tl.maximum(diagonal + real.shape[0] - 1, 0), QUERIES) * QUERIES
    return begin, tl.where(count == real.shape[0], tl.minimum(clear, end), end), end


@triton.jit(do_not_specialize=SIZES)
def key_gradients(
    log_sums: tl.tensor,
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    grad: tl.tuple,
    deltas: tl.tensor,
    salts: tl.tensor,
    grad_q: tl.tuple,
    grad_k: tl.tuple,
    grad_v: tl.tuple,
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
    """Writes those gradients that are given. Scores are (keys, queries), so that they stay in registers."""
    tile, place, first_row, queries, keys = locate(offsets, heads, queries, keys, tiles)
    first_key = tile * KEYS
    within = tl.arange(0, KEYS)
    real = real_keys(key_mask, place[0], first_key + within, keys)
    key_rows = load_rows(matrix_of(k, place), first_key, real, WIDTH)
    value_rows = load_rows(matrix_of(v, place), first_key, real, WIDTH)
    query_matrix, grad_matrix = matrix_of(q, place), matrix_of(grad, place)
    if grad_q is None:
        bounds = _plan_queries(real, first_key + queries - keys, queries, CAUSAL, QUERIES)
    else:
        bounds = (tl.zeros_like(queries), queries)  # one masked stage, which writes every query's gradient

    key_result = tl.zeros((KEYS, WIDTH), tl.float32)
    value_result = tl.zeros((KEYS, WIDTH), tl.float32)
    for INNER in tl.static_range(2 if grad_q is None else 1):
        for first in range(bounds[INNER], bounds[INNER + 1], QUERIES):
            index = first + tl.arange(0, QUERIES)
            inside = index < queries
            query_rows = load_rows(query_matrix, first, inside, WIDTH)
            grad_rows = load_rows(grad_matrix, first, inside, WIDTH)
            log_sum = tl.load(log_sums + first_row + index, inside, 0.0)
            if grad_q is None:
                delta = tl.load(deltas + first_row + index, inside, 0.0)
            else:
                delta = _delta(grad_rows, matrix_of(out, place), first, inside)
            # Queries past the end are zeros, as are their gradients, so they add nothing.
            scores = tl.dot(key_rows, tl.trans(query_rows), input_precision=PRECISION)
            scores = scores * (scale * LOG2_E) - log_sum[None, :]
            if not INNER:
                diagonals = (index + keys - queries)[None, :]
                scores = hide(scores, real[:, None], first_key + within[:, None], diagonals, CAUSAL)
            weights = tl.exp2(scores)
            grad_weights = tl.dot(value_rows, tl.trans(grad_rows), input_precision=PRECISION)
            surviving = weights
            if dropout is not None:
                if grad_q is None:
                    salt = tl.load(salts + first_row + index, inside, 0).to(tl.uint32)
                else:
                    salt = row_salts(dropout[0], first_row + index)
                mask = kept_transposed(salt, first_key + within, dropout[1])
                surviving = tl.where(mask, weights, 0.0)
                grad_weights = tl.where(mask, grad_weights * dropout[2], 0.0)
            grad_scores = (weights * (grad_weights - delta[None, :])).to(key_rows.dtype)
            if grad_v is not None:
                surviving = surviving.to(grad_rows.dtype)
                value_result = tl.dot(surviving, grad_rows, value_result, input_precision=PRECISION)
            if grad_k is not None:
                key_result = tl.dot(grad_scores, query_rows, key_result, input_precision=PRECISION)
            if grad_q is not None:
                query_result = tl.dot(tl.trans(grad_scores), key_rows, input_precision=PRECISION)
                store_rows(matrix_of(grad_q, place), first, inside, query_result * scale)

    present = first_key + within < keys
    if grad_k is not None:
        store_rows(matrix_of(grad_k, place), first_key, present, key_result * scale)
    if grad_v is not None:
        factor = 1.0 if dropout is None else dropout[2]
        store_rows(matrix_of(grad_v, place), first_key, present, value_result * factor)
