"""The phases of a step of BPTT: `recur`, then `unproject` with a projection, then `denormalise` with a norm.

A step begins by sending the next step's gradient back through hh. A step without active rows comes last,
and leaves the initial state's gradient.
"""

import triton
import triton.language as tl

from fastlm.kernels.cells import cell_backward
from fastlm.kernels.recurrent_tiles import (
    Layer,
    Tile,
    across_steps,
    load_blocks,
    load_vector,
    multiply,
    row_means,
    store_blocks,
    store_shares,
    unless_restarted,
)


@triton.jit
def _read_cell(layer: Layer, t: Tile, S: tl.constexpr) -> tl.tuple:
    return (
        load_blocks(layer.gates, t.token, t, S.gates, S),
        load_blocks(layer.kept, t.token, t, S.kept, S),
        load_blocks(layer.h if layer.c is None else layer.c, t.state, t, 1, S)[0],
    )


@triton.jit
def _store_moments(layer: Layer, t: Tile, grads: tl.tuple, S: tl.constexpr) -> None:
    normed = load_blocks(layer.normed, t.token, t, S.gates, S)
    sums = tl.full(grads[0].shape, 0, tl.float32)
    weighted = sums
    for gate in tl.static_range(tl.constexpr(S.gates)):
        grad = tl.where(t.columns < S.units, grads[gate] * load_vector(layer.gain, t, gate, S), 0.0)
        sums += grad
        weighted += grad * normed[gate]
    store_shares(layer, t, tl.sum(sums, 1, keep_dims=True), tl.sum(weighted, 1, keep_dims=True), S)


@triton.jit
def _run_cell(layer: Layer, t: Tile, saved: tl.tuple, grad_h: tl.tensor, S: tl.constexpr) -> None:
    grad_input, grad_state, grad_carry = cell_backward(saved[0], saved[1], grad_h, saved[2], S)
    store_blocks(layer.grad_gates, t.token, t, grad_input, S)
    if not S.additive:
        store_blocks(layer.grad_recurrent, t.token, t, grad_state, S)
    if layer.gain is not None:
        _store_moments(layer, t, grad_state, S)
    grad_carry = unless_restarted(grad_carry, layer, t.token, t.active)
    tl.debug_barrier()  # what follows overwrites values that other threads may have been reading
    store_blocks(layer.h if layer.c is None else layer.c, t.state, t, (grad_carry,), S)


@triton.jit
def _output_gradient(layer: Layer, t: Tile, panel: tl.tuple, S: tl.constexpr) -> tl.tensor:
    """The gradient of this step's h. Rows that start at the next step get their initial state's instead."""
    inside = t.columns < S.width
    at = layer.h + t.state * S.width + t.columns
    # Before a row's last step layer.h holds the gradient of the carry, if h is the carry.
    waiting = (t.active | t.next_active) if layer.c is None else (t.active & ~t.next_active)
    direct = tl.load(at, waiting & inside, other=0.0)
    outer = tl.load(layer.outputs + t.output * S.width + t.columns, t.active & inside, other=0.0)
    product = multiply(layer.grad_product, t.next_token, t.next_active, panel, S.gates * S.units, S)
    grad = direct + tl.where(t.next_active, across_steps(product, layer, t, S), 0.0)
    tl.debug_barrier()
    tl.store(at, grad, t.next_active & ~t.active & inside)
    return grad + outer


@triton.jit
def recur(layer: Layer, t: Tile, panels: tl.tuple, S: tl.constexpr) -> None:
    if (t.busy | t.next_busy) & (t.index * S.tile_columns < S.width):
        if layer.hr is None:
            saved = _read_cell(layer, t, S)  # these arrive while the product runs
            _run_cell(layer, t, saved, _output_gradient(layer, t, panels[0], S), S)
        else:
            at, mask = t.token * S.width + t.columns, t.active & (t.columns < S.width)
            grad = _output_gradient(layer, t, panels[0], S)
            if S.proj_clip is not None:
                unclipped = tl.load(layer.unclipped + at, mask, other=0.0)
                grad = tl.where(tl.abs(unclipped) <= S.proj_clip, grad, 0.0)
            tl.store(layer.grad_projected + at, grad, mask)


@triton.jit
def unproject(layer: Layer, t: Tile, panels: tl.tuple, S: tl.constexpr) -> None:
    if t.busy:
        saved = _read_cell(layer, t, S)
        _run_cell(
            layer, t, saved, multiply(layer.grad_projected, t.token, t.active, panels[1], S.width, S), S
        )


@triton.jit
def denormalise(layer: Layer, t: Tile, panels: tl.tuple, S: tl.constexpr) -> None:
    if t.busy:
        grads = load_blocks(layer.grad_recurrent, t.token, t, S.gates, S)
        normed = load_blocks(layer.normed, t.token, t, S.gates, S)
        rstd = tl.load(layer.rstd + t.token, t.active, other=0.0)
        mean, weighted_mean = row_means(layer, t, S)
        blocks: tl.tuple = ()
        for gate in tl.static_range(tl.constexpr(S.gates)):
            grad = grads[gate] * load_vector(layer.gain, t, gate, S)
            blocks += (rstd * (grad - mean - normed[gate] * weighted_mean),)
        store_blocks(layer.grad_product, t.token, t, blocks, S)
