"""What the phases of a recurrent step share. The letters are those of fastlm.spec.

A step is one to three phases, each a function (layer, tile, panels, S) that needs all of the phase before it
to have finished. A program runs a phase on one direction's tile of batch rows and columns: hidden units,
with all their gates, or columns of the projection.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

SUM_LANES = tl.constexpr(16)


class Layer(NamedTuple):
    """Contiguous tensors on the host and pointers in a kernel; None where the layer has no use for one."""

    hh: Any  # (D, G * H, P); in backward (D, P, G * H)
    hr: Any  # (D, P, H); in backward (D, H, P)
    bias: Any  # (D, G * H)
    gain: Any
    restart: Any
    state_mask: Any
    gates: Any
    h: Any  # in backward these three are gradients
    c: Any
    outputs: Any
    sums: Any  # (D, B, 2, column tiles): each tile's share of the norm's two sums
    # Tape. Inference keeps two steps of those that pass values between programs: (D, 2 * B, ...).
    previous: Any
    kept: Any
    hidden: Any
    unclipped: Any
    normed: Any
    rstd: Any
    # StepGradients
    grad_gates: Any = None
    grad_recurrent: Any = None
    grad_product: Any = None
    grad_projected: Any = None


class Shape(NamedTuple):
    """All that a kernel is compiled for, besides dtypes and the fields of Layer that are None.

    Triton 3.6 reads these as plain Python values, which static_range takes only inside tl.constexpr().
    """

    kind: str
    cell_clip: float | None
    proj_clip: float | None
    gates: int  # G
    kept: int
    additive: bool
    units: int  # H
    width: int  # P
    directions: int
    reversed: int  # bit d: direction d walks backwards
    backward: bool
    taped: bool
    precision: str
    resident: bool  # the weights stay on chip
    tile_rows: int
    tile_columns: int
    tile_depth: int
    ahead: int = 0  # with resident weights, the slices of the other operand that are on their way at once


class Tile(NamedTuple):
    """Indices are 64-bit columns of shape (rows, 1). "Next" is the step after in the forward pass."""

    direction: Any
    index: Any  # among the column tiles
    columns: Any  # (1, columns)
    busy: Any  # whether any row is active
    next_busy: Any
    active: Any
    next_active: Any
    state: Any  # into (D, B)
    token: Any  # into (D, N)
    next_token: Any
    slot: Any  # into the tape
    next_slot: Any
    output: Any  # into (N, D)


@triton.jit
def locate(
    row_tile: tl.tensor, position: tl.tensor, step: tl.tuple, sizes: tl.tuple, S: tl.constexpr
) -> Tile:
    """`step`: the first token and the rows of this step, then of the next. `sizes`: N and B."""
    index, direction = tl.program_id(1), tl.program_id(2).to(tl.int64)
    first_row = row_tile.to(tl.int64) * S.tile_rows
    rows = first_row + tl.arange(0, S.tile_rows)[:, None]
    token = direction * sizes[0] + step[0] + rows
    next_token = direction * sizes[0] + step[2] + rows
    if S.taped:
        slot, next_slot = token, next_token
    else:
        slot = (2 * direction + (position & 1)) * sizes[1] + rows
        next_slot = (2 * direction + 1 - (position & 1)) * sizes[1] + rows
    return Tile(
        direction,
        index,
        index * S.tile_columns + tl.arange(0, S.tile_columns)[None, :],
        first_row < step[1],
        first_row < step[3],
        rows < step[1],
        rows < step[3],
        direction * sizes[1] + rows,
        token,
        next_token,
        slot,
        next_slot,
        (step[0] + rows) * S.directions + direction,
    )


@triton.jit
def walks_backwards(S: tl.constexpr) -> tl.tensor:
    return (tl.full((), S.reversed, tl.int32) >> tl.program_id(2)) & 1 == 1


@triton.jit
def _load_depth(
    starts: tl.tensor, mask: tl.tensor, lanes: tl.tensor, first: tl.tensor, DEPTH: tl.constexpr
) -> tl.tensor:
    if tl.constexpr(DEPTH) % lanes.numel != 0:
        mask = mask & (lanes < DEPTH - first)
    # Added last, `first` becomes an offset in the instruction; else each slice's addresses take registers.
    return tl.load(starts + lanes + first, mask, other=0.0, cache_modifier=".cg")


@triton.jit
def _panel(
    matrix: tl.tensor, GATES: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, S: tl.constexpr
) -> tl.tuple:
    """This program's share of a (D, GATES * COLUMNS, DEPTH) matrix: its slices, or where to read them."""
    tl.static_assert(GATES <= 4)
    lanes = tl.arange(0, (1 if GATES == 1 else 4) * S.tile_columns)[None, :]
    gate = lanes // S.tile_columns
    column = tl.program_id(1) * S.tile_columns + lanes % S.tile_columns
    starts = matrix + ((tl.program_id(2).to(tl.int64) * GATES + gate) * COLUMNS + column) * DEPTH
    mask = (gate < GATES) & (column < COLUMNS)
    if S.resident:
        panel: tl.tuple = ()
        for first in tl.static_range(0, DEPTH, tl.constexpr(S.tile_depth)):
            panel += (_load_depth(starts, mask, tl.arange(0, S.tile_depth)[:, None], first, DEPTH),)
    else:
        panel = (starts, mask)
    return panel


@triton.jit
def weight_panels(layer: Layer, S: tl.constexpr) -> tl.tuple:
    """The panel of hh, then that of hr if there is one."""
    if S.backward:
        panels: tl.tuple = (_panel(layer.hh, 1, S.width, S.gates * S.units, S),)
        if layer.hr is not None:
            panels += (_panel(layer.hr, 1, S.units, S.width, S),)
    else:
        panels = (_panel(layer.hh, S.gates, S.units, S.width, S),)
        if layer.hr is not None:
            panels += (_panel(layer.hr, 1, S.width, S.units, S),)
    return panels


@triton.jit
def multiply(
    matrix: tl.tensor, rows: tl.tensor, mask: tl.tensor, panel: tl.tuple, DEPTH: tl.constexpr, S: tl.constexpr
) -> tl.tensor:
    """`rows` of a (..., DEPTH) matrix times a panel, in float32."""
    starts, lanes = matrix + rows * DEPTH, tl.arange(0, S.tile_depth)
    total = tl.full((S.tile_rows, panel[0].shape[1]), 0, tl.float32)
    if S.resident:
        # Triton does not pipeline an unrolled loop, so slices are asked for early, and wait in registers.
        slices: tl.tuple = ()
        for i in tl.static_range(len(panel)):
            for j in tl.static_range(len(slices), min(i + S.ahead, len(panel))):
                slices += (_load_depth(starts, mask, lanes[None, :], j * S.tile_depth, DEPTH),)
            # An operand goes to shared memory where it is defined; at its load, that would wait for it.
            left = tl.where(mask, slices[i], tl.zeros_like(slices[i]))
            total = tl.dot(left, panel[i], total, input_precision=S.precision)
    else:
        for first in range(0, DEPTH, S.tile_depth):
            left = _load_depth(starts, mask, lanes[None, :], first, DEPTH)
            right = _load_depth(panel[0], panel[1], lanes[:, None], first, DEPTH)
            total = tl.dot(left, right, total, input_precision=S.precision)
    return total


@triton.jit
def load_blocks(base: tl.tensor, row: tl.tensor, t: Tile, COUNT: tl.constexpr, S: tl.constexpr) -> tl.tuple:
    """The tile's units in each block of a (..., COUNT * H) tensor, in float32; zeros in inactive rows."""
    blocks: tl.tuple = ()
    for i in tl.static_range(COUNT):
        at = base + (row * COUNT + i) * S.units + t.columns
        blocks += (tl.load(at, t.active & (t.columns < S.units), other=0.0).to(tl.float32),)
    return blocks


@triton.jit
def store_blocks(base: tl.tensor, row: tl.tensor, t: Tile, blocks: tl.tuple, S: tl.constexpr) -> None:
    for i in tl.static_range(len(blocks)):
        at = base + (row * len(blocks) + i) * S.units + t.columns
        tl.store(at, blocks[i], t.active & (t.columns < S.units))


@triton.jit
def load_vector(base: tl.tensor, t: Tile, gate: tl.constexpr, S: tl.constexpr) -> tl.tensor:
    """The tile's units of one gate in a (D, G * H) tensor."""
    at = base + (t.direction * S.gates + gate) * S.units + t.columns
    return tl.load(at, t.columns < S.units, other=0.0).to(tl.float32)


@triton.jit
def unless_restarted(x: tl.tensor, layer: Layer, token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if layer.restart is not None:
        x = tl.where(tl.load(layer.restart + token, mask, other=0), 0.0, x)
    return x


@triton.jit
def across_steps(x: tl.tensor, layer: Layer, t: Tile, S: tl.constexpr) -> tl.tensor:
    """What reaches the next step's product from h, or h from that product."""
    if layer.state_mask is not None:
        at = layer.state_mask + t.state * S.width + t.columns
        x *= tl.load(at, t.next_active & (t.columns < S.width), other=0.0)
    return unless_restarted(x, layer, t.next_token, t.next_active)


@triton.jit
def store_shares(layer: Layer, t: Tile, first: tl.tensor, second: tl.tensor, S: tl.constexpr) -> None:
    TILES: tl.constexpr = (S.units + S.tile_columns - 1) // S.tile_columns
    at, mask = layer.sums + t.state * 2 * TILES + t.index, t.active & (t.index < TILES)
    tl.store(at, first, mask)
    tl.store(at + TILES, second, mask)


@triton.jit
def load_shares(layer: Layer, t: Tile, tiles: tl.tensor, S: tl.constexpr) -> tl.tuple:
    TILES: tl.constexpr = (S.units + S.tile_columns - 1) // S.tile_columns
    at, mask = layer.sums + t.state * 2 * TILES + tiles, t.active & (tiles < TILES)
    first = tl.load(at, mask, other=0.0, cache_modifier=".cg")
    return first, tl.load(at + TILES, mask, other=0.0, cache_modifier=".cg")


@triton.jit
def row_means(layer: Layer, t: Tile, S: tl.constexpr) -> tl.tuple:
    """Both sums, over all column tiles, divided by G * H."""
    firsts = tl.full((S.tile_rows, SUM_LANES), 0, tl.float32)
    seconds = firsts
    for start in range(0, (S.units + S.tile_columns - 1) // S.tile_columns, SUM_LANES):
        first, second = load_shares(layer, t, start + tl.arange(0, SUM_LANES)[None, :], S)
        firsts += first
        seconds += second
    count = S.gates * S.units
    return tl.sum(firsts, 1, keep_dims=True) / count, tl.sum(seconds, 1, keep_dims=True) / count
