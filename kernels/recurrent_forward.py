"""The phases of a forward step: `recur`, then `normalise` with a norm, then `project` with a projection.

A step leaves the next one's operand in `previous`, so no program reads what another is writing. A step
without active rows comes first, and hands over the initial state.
"""

import triton
import triton.language as tl

from fastlm import spec
from fastlm.kernels.cells import cell_forward, clip
from fastlm.kernels.recurrent_tiles import (
    SUM_LANES,
    Layer,
    Tile,
    across_steps,
    load_blocks,
    load_shares,
    load_vector,
    multiply,
    row_means,
    store_blocks,
    store_shares,
    unless_restarted,
)

NORM_EPS = tl.constexpr(spec.NORM_EPS)


@triton.jit
def _hand_over(layer: Layer, t: Tile, h: tl.tensor, mask: tl.tensor, S: tl.constexpr) -> None:
    at = layer.previous + t.next_slot * S.width + t.columns
    tl.store(at, across_steps(h, layer, t, S), mask & t.next_active)


@triton.jit
def _admit(layer: Layer, t: Tile, S: tl.constexpr) -> None:
    """Hands over the initial state of the rows that start at the next step."""
    joining = t.next_active & ~t.active & (t.columns < S.width)
    _hand_over(layer, t, tl.load(layer.h + t.state * S.width + t.columns, joining, other=0.0), joining, S)


@triton.jit
def _emit(layer: Layer, t: Tile, h: tl.tensor, S: tl.constexpr) -> None:
    mask = t.active & (t.columns < S.width)
    _hand_over(layer, t, h, mask, S)
    tl.store(layer.h + t.state * S.width + t.columns, h, mask)
    tl.store(layer.outputs + t.output * S.width + t.columns, h, mask)


@triton.jit
def _split_gates(product: tl.tensor, S: tl.constexpr) -> tl.tuple:
    if S.gates == 1:
        gates: tl.tuple = (product,)
    else:
        even, odd = tl.split(tl.permute(tl.reshape(product, S.tile_rows, 2, 2, S.tile_columns), 0, 3, 1, 2))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        gates = (first, second, third, fourth)
    return gates


@triton.jit
def _read_cell(layer: Layer, t: Tile, S: tl.constexpr) -> tl.tuple:
    carry = load_blocks(layer.h if layer.c is None else layer.c, t.state, t, 1, S)[0]
    return load_blocks(layer.gates, t.token, t, S.gates, S), unless_restarted(carry, layer, t.token, t.active)


@triton.jit
def _run_cell(
    layer: Layer, t: Tile, from_input: tl.tuple, carry: tl.tensor, products: tl.tuple, S: tl.constexpr
) -> None:
    from_state: tl.tuple = ()
    for gate in tl.static_range(tl.constexpr(S.gates)):
        part = products[gate]
        if layer.gain is not None:
            part *= load_vector(layer.gain, t, gate, S)
        if layer.bias is not None:
            part += load_vector(layer.bias, t, gate, S)
        from_state += (part,)
    h, carry, gates, kept = cell_forward(from_input, from_state, carry, S)
    tl.debug_barrier()  # what follows overwrites values that other threads may have been reading
    if layer.hr is None:
        _emit(layer, t, h, S)
    else:
        store_blocks(layer.hidden, t.slot, t, (h,), S)
    if layer.c is not None:
        store_blocks(layer.c, t.state, t, (carry,), S)
    if S.taped:
        store_blocks(layer.gates, t.token, t, gates, S)
        store_blocks(layer.kept, t.token, t, kept, S)
        if layer.gain is not None:
            store_blocks(layer.normed, t.token, t, products, S)


@triton.jit
def _counts(tiles: tl.tensor, S: tl.constexpr) -> tl.tensor:
    """How many of a row's G * H values lie in each column tile."""
    return S.gates * tl.minimum(tl.maximum(S.units - tiles * S.tile_columns, 0), S.tile_columns)


@triton.jit
def _store_moments(layer: Layer, t: Tile, products: tl.tuple, S: tl.constexpr) -> None:
    """Stores the products, their sum, and their squared distance from the tile's own mean."""
    blocks: tl.tuple = (products[0],)
    sums = products[0]
    for gate in tl.static_range(1, tl.constexpr(S.gates)):
        blocks += (products[gate],)
        sums += products[gate]
    store_blocks(layer.normed, t.slot, t, blocks, S)
    total = tl.sum(tl.where(t.columns < S.units, sums, 0.0), 1, keep_dims=True)
    mean = total / tl.maximum(_counts(t.index, S), 1)
    squares = tl.full(sums.shape, 0, tl.float32)
    for gate in tl.static_range(tl.constexpr(S.gates)):
        distance = tl.where(t.columns < S.units, products[gate] - mean, 0.0)
        squares += distance * distance
    store_shares(layer, t, total, tl.sum(squares, 1, keep_dims=True), S)


@triton.jit
def _variance_between_tiles(layer: Layer, t: Tile, mean: tl.tensor, S: tl.constexpr) -> tl.tensor:
    squares = tl.full((S.tile_rows, SUM_LANES), 0, tl.float32)
    for start in range(0, (S.units + S.tile_columns - 1) // S.tile_columns, SUM_LANES):
        tiles = start + tl.arange(0, SUM_LANES)[None, :]
        counts = _counts(tiles, S)
        distance = load_shares(layer, t, tiles, S)[0] / tl.maximum(counts, 1) - mean
        squares += counts * distance * distance
    return tl.sum(squares, 1, keep_dims=True) / (S.gates * S.units)


@triton.jit
def recur(layer: Layer, t: Tile, panels: tl.tuple, S: tl.constexpr) -> None:
    if t.busy:
        if layer.gain is None:
            from_input, carry = _read_cell(layer, t, S)  # these arrive while the product runs
        products = _split_gates(multiply(layer.previous, t.slot, t.active, panels[0], S.width, S), S)
        if layer.gain is None:
            _run_cell(layer, t, from_input, carry, products, S)
        else:
            _store_moments(layer, t, products, S)
    if layer.hr is None:
        _admit(layer, t, S)


@triton.jit
def normalise(layer: Layer, t: Tile, panels: tl.tuple, S: tl.constexpr) -> None:
    if t.busy:
        from_input, carry = _read_cell(layer, t, S)
        products = load_blocks(layer.normed, t.slot, t, S.gates, S)
        mean, within_tiles = row_means(layer, t, S)
        rstd = 1 / tl.sqrt_rn(within_tiles + _variance_between_tiles(layer, t, mean, S) + NORM_EPS)
        normed: tl.tuple = ()
        for gate in tl.static_range(tl.constexpr(S.gates)):
            normed += ((products[gate] - mean) * rstd,)
        _run_cell(layer, t, from_input, carry, normed, S)
        if S.taped:
            tl.store(layer.rstd + t.token, rstd, t.active & (t.index == 0))


@triton.jit
def project(layer: Layer, t: Tile, panels: tl.tuple, S: tl.constexpr) -> None:
    if t.busy & (t.index * S.tile_columns < S.width):
        h = multiply(layer.hidden, t.slot, t.active, panels[1], S.units, S)
        _emit(layer, t, clip(h, S.proj_clip), S)
        if layer.unclipped is not None:
            tl.store(layer.unclipped + t.token * S.width + t.columns, h, t.active & (t.columns < S.width))
    _admit(layer, t, S)
