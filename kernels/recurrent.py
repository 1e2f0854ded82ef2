"""Launchers for one recurrent layer's walk through time. The letters are those of fastlm.spec."""

from typing import Any

import torch
from torch import Tensor

from fastlm.kernels import recurrent_backward, recurrent_forward, recurrent_persistent, recurrent_stepped
from fastlm.kernels.launch import ceil_div, chip_of, dot_precision
from fastlm.kernels.recurrent_settings import TILE_COLUMNS, TILE_ROWS, Phase
from fastlm.kernels.recurrent_tiles import Layer, Shape
from fastlm.spec import CELL_KINDS, StepGradients, Tape, Walk


def _precision(x: Tensor) -> str:
    return dot_precision(x.dtype) if chip_of(x).capability >= 80 and not torch.version.hip else "ieee"


def _shape(walk: Walk, backward: bool, taped: bool) -> Shape:
    kind, hh = CELL_KINDS[walk.cell.kind], walk.weights[0].hh
    limits = [x if x is None else float(x) for x in (walk.cell.cell_clip, walk.cell.proj_clip)]
    return Shape(
        kind=walk.cell.kind,
        cell_clip=limits[0],
        proj_clip=limits[1],
        **kind._asdict(),
        units=hh.shape[0] // kind.gates,
        width=hh.shape[1],
        directions=len(walk.reverse),
        reversed=sum(backwards << d for d, backwards in enumerate(walk.reverse)),
        backward=backward,
        taped=taped,
        precision=_precision(hh),
        resident=False,
        tile_rows=TILE_ROWS,
        tile_columns=TILE_COLUMNS,
        tile_depth=0,
    )


def _stack(walk: Walk, name: str, transpose: bool = False) -> Tensor | None:
    """One weight of all directions. A single direction's is read in place."""
    weights = [getattr(direction, name) for direction in walk.weights]
    if weights[0] is None:
        return None
    if transpose:
        weights = [x.t() for x in weights]
    return (weights[0] if len(weights) == 1 else torch.stack(weights)).contiguous()


def _layer(walk: Walk, shape: Shape, h: Tensor, tape: Tape, **buffers: Any) -> Layer:
    gain = _stack(walk, "gain")
    tiles = ceil_div(shape.units, shape.tile_columns)
    return Layer(
        hh=_stack(walk, "hh", shape.backward),
        hr=_stack(walk, "hr", shape.backward),
        bias=None if shape.backward else _stack(walk, "bias_hh"),
        gain=gain,
        restart=walk.restart,
        state_mask=walk.state_mask,
        h=h,
        sums=None if gain is None else h.new_empty(*h.shape[:2], 2, tiles),
        **tape._asdict(),
        **buffers,
    )


def _two_steps(walk: Walk, shape: Shape, gates: Tensor, h: Tensor) -> Tape:
    """The part of the tape that passes values between programs."""
    w, slots = walk.weights[0], (shape.directions, 2 * h.shape[1])
    return Tape(
        previous=gates.new_empty(*slots, shape.width),
        hidden=None if w.hr is None else gates.new_empty(*slots, shape.units),
        normed=None if w.gain is None else h.new_empty(*slots, gates.shape[2]),
    )


def _run(walk: Walk, layer: Layer, shape: Shape, phases: list[Phase]) -> None:
    with torch.cuda.device_of(layer.h):
        if not recurrent_persistent.try_run(walk, layer, shape, phases):
            recurrent_stepped.run(walk, layer, shape, phases)


def forward(walk: Walk, gates: Tensor, h: Tensor, c: Tensor | None, outputs: Tensor, tape: Tape) -> None:
    """Takes h and c to the final state and fills `outputs`; with a tape, fills it and overwrites `gates`."""
    shape = _shape(walk, backward=False, taped=tape.previous is not None)
    tape = tape if shape.taped else _two_steps(walk, shape, gates, h)
    layer = _layer(walk, shape, h, tape, gates=gates, c=c, outputs=outputs)
    phases = [Phase(recurrent_forward.recur, shape.units, shape.width, shape.gates)]
    if layer.gain is not None:
        phases.append(Phase(recurrent_forward.normalise, shape.units, 0))
    if layer.hr is not None:
        phases.append(Phase(recurrent_forward.project, shape.width, shape.units))
    _run(walk, layer, shape, phases)


def backward(
    walk: Walk,
    gates: Tensor,
    grad_h: Tensor,
    grad_c: Tensor | None,
    grad_outputs: Tensor,
    tape: Tape,
    step_gradients: StepGradients,
) -> None:
    """Takes grad_h and grad_c to the initial state's gradients, and fills `step_gradients`."""
    shape = _shape(walk, backward=True, taped=True)
    grads = {f"grad_{name}": x for name, x in step_gradients._asdict().items()}
    layer = _layer(
        walk, shape, grad_h, tape, gates=gates, c=grad_c, outputs=grad_outputs.contiguous(), **grads
    )
    phases = [Phase(recurrent_backward.recur, shape.width, shape.gates * shape.units)]
    if layer.hr is not None:
        phases.append(Phase(recurrent_backward.unproject, shape.units, shape.width))
    if layer.gain is not None:
        phases.append(Phase(recurrent_backward.denormalise, shape.units, 0))
    _run(walk, layer, shape, phases)
