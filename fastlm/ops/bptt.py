"""The buffers and whole-sequence products around a backend's walk through time.

The letters are those of fastlm.spec. Rows of the input beyond the schedule's tokens give zeros.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastlm.ops.backends import SHAPES_ONLY, launchers
from fastlm.ops.linear import matmul
from fastlm.ops.primitive import cast, primitive, unit_stride
from fastlm.spec import CELL_KINDS, Cell, StepGradients, Tape, Walk, Weights, wide

_FIELDS = len(Weights._fields)


def flatten_weights(weights: list[Weights]) -> list[Tensor | None]:
    return [x for direction in weights for x in direction]


def unflatten_weights(flat: Sequence[Any]) -> list[Weights]:
    return [Weights(*flat[start : start + _FIELDS]) for start in range(0, len(flat), _FIELDS)]


def _count_tokens(backend: str, rows: int, batch_sizes: Tensor | None, steps: int, batch: int) -> int:
    if backend == SHAPES_ONLY:
        return rows
    tokens = steps * batch
    if batch_sizes is not None:
        sizes = batch_sizes.numpy()
        if (
            sizes.shape != (steps,)
            or (sizes[1:] > sizes[:-1]).any()
            or (steps and not batch >= sizes[0] >= sizes[-1] >= 0)
        ):
            raise ValueError(f"batch_sizes must be {steps} counts that never rise, from at most {batch}")
        tokens = int(sizes.sum())
    if tokens > rows:
        raise ValueError(f"the schedule has {tokens} tokens, but the input has only {rows}")
    return tokens


def _restarts(
    reset: Tensor, reverse: list[bool], batch_sizes: Tensor | None, batch: int, tokens: int
) -> Tensor:
    """A reset is a boundary before its token, so a reverse direction restarts on the row's token before."""
    before = torch.zeros_like(reset)
    if any(reverse) and batch_sizes is None:
        before[: max(tokens - batch, 0)] = reset[batch:tokens]
    elif any(reverse) and batch_sizes is not None and tokens:
        first = int(batch_sizes[0])
        earlier = torch.arange(first, tokens, device="cpu") - batch_sizes[:-1].repeat_interleave(
            batch_sizes[1:]
        )
        before[earlier.to(reset.device, non_blocking=reset.is_cuda)] = reset[first:tokens]
    return torch.stack([before if backwards else reset for backwards in reverse])


def _plan(
    backend: str,
    rows: int,
    flat: list[Tensor | None],
    batch_sizes: Tensor | None,
    reset: Tensor | None,
    state_mask: Tensor | None,
    steps: int,
    batch: int,
    reverse: list[bool],
    cell: Cell,
) -> tuple[Walk, int]:
    weights = unflatten_weights([x if x is None else x.contiguous() for x in flat])
    batch_sizes = None if batch_sizes is None else batch_sizes.long().contiguous()
    tokens = _count_tokens(backend, rows, batch_sizes, steps, batch)
    restart = None
    if reset is not None and backend != SHAPES_ONLY:
        restart = _restarts(reset, reverse, batch_sizes, batch, tokens)
    state_mask = None if state_mask is None else state_mask.contiguous()
    return Walk(cell, weights, reverse, steps, batch_sizes, restart, state_mask), tokens


def _tape_layout(walk: Walk) -> list[tuple[tuple[int, ...], torch.dtype] | None]:
    """The trailing shape and dtype of each of Tape's fields that this layer uses."""
    w, kind = walk.weights[0], CELL_KINDS[walk.cell.kind]
    gates, width = w.hh.shape
    units, narrow, broad = gates // kind.gates, w.hh.dtype, wide(w.hh.dtype)
    return [
        ((width,), narrow),
        ((kind.kept * units,), broad) if kind.kept else None,
        None if w.hr is None else ((units,), narrow),
        None if w.hr is None or walk.cell.proj_clip is None else ((width,), broad),
        None if w.gain is None else ((gates,), broad),
        None if w.gain is None else ((), broad),
    ]


def _working_copy(x: Tensor) -> Tensor:
    return x.to(wide(x.dtype), memory_format=torch.contiguous_format, copy=True)


@primitive
def recurrent_forward(
    backend: str,
    record: bool,
    inputs: Tensor,
    h: Tensor | None,
    c: Tensor | None,
    weights: list[Tensor | None],
    batch_sizes: Tensor | None,
    reset: Tensor | None,
    state_mask: Tensor | None,
    steps: int,
    batch: int,
    reverse: list[bool],
    kind: str,
    cell_clip: float | None,
    proj_clip: float | None,
) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and final state; then, with `record`, the activated gates and the tape."""
    rows, directions, _ = inputs.shape
    walk, tokens = _plan(
        backend,
        rows,
        weights,
        batch_sizes,
        reset,
        state_mask,
        steps,
        batch,
        reverse,
        Cell(kind, cell_clip, proj_clip),
    )
    gate_width, width = walk.weights[0].hh.shape
    gates = inputs.new_empty(directions, rows, gate_width)
    for d, w in enumerate(walk.weights):
        if w.ih is None:
            gates[d] = inputs[:, d]
        else:
            matmul(backend, inputs[:tokens, d], w.ih.t(), gates[d, :tokens], w.bias_ih)
    if h is None:
        h = inputs.new_zeros(directions, batch, width, dtype=wide(inputs.dtype))
        c = h.new_zeros(directions, batch, gate_width // 4) if kind == "lstm" else None
    else:
        h, c = _working_copy(h), None if c is None else _working_copy(c)
    outputs = inputs.new_empty(rows, directions, width)
    if tokens != rows:
        outputs[tokens:] = 0
    tape = Tape()
    if record:
        tape = Tape(
            *[x and inputs.new_empty(directions, rows, *x[0], dtype=x[1]) for x in _tape_layout(walk)]
        )
    if tokens:
        launchers(backend, "recurrent").forward(walk, gates, h, c, outputs, tape)
    results = [outputs, *[cast(x, inputs.dtype) for x in (h, c) if x is not None]]
    return results, [gates, *[x for x in tape if x is not None]] if record else []


def _weight_gradients(
    backend: str, x: Tensor, tape: Tape, steps: StepGradients, wanted: Sequence[bool]
) -> list[Tensor]:
    """One direction's wanted gradients, in the order of Weights' fields."""

    def product(grad: Any, operand: Any) -> Tensor:
        return matmul(backend, grad.t(), operand, grad.new_empty(grad.shape[1], operand.shape[1]))

    def bias_hh() -> Tensor:
        return (
            bias_ih.clone()
            if bias_ih is not None and steps.recurrent is steps.gates
            else steps.recurrent.sum(0)
        )

    bias_ih = steps.gates.sum(0) if wanted[2] else None
    rules: Any = (
        lambda: product(steps.gates, x),
        lambda: product(steps.product, tape.previous),
        lambda: bias_ih,
        bias_hh,
        lambda: product(steps.projected, tape.hidden),
        lambda: (steps.recurrent * tape.normed).sum(0),  # type: ignore[operator]
    )
    return [rule() for rule, want in zip(rules, wanted, strict=True) if want]


@primitive
def recurrent_backward(
    backend: str,
    grads: list[Tensor],
    recorded: list[Tensor],
    inputs: Tensor,
    weights: list[Tensor | None],
    wanted: list[bool],
    batch_sizes: Tensor | None,
    reset: Tensor | None,
    state_mask: Tensor | None,
    steps: int,
    batch: int,
    reverse: list[bool],
    kind: str,
    cell_clip: float | None,
    proj_clip: float | None,
) -> list[Tensor]:
    """Of the gradients of the inputs, h, c and each weight, those that `wanted` marks."""
    rows, directions, _ = inputs.shape
    walk, tokens = _plan(
        backend,
        rows,
        weights,
        batch_sizes,
        reset,
        state_mask,
        steps,
        batch,
        reverse,
        Cell(kind, cell_clip, proj_clip),
    )
    stored = iter(recorded)
    gates = next(stored)
    tape = Tape(*[x and next(stored) for x in _tape_layout(walk)])
    first = walk.weights[0]
    grad_gates = torch.empty_like(gates)
    grad_recurrent = grad_gates if CELL_KINDS[kind].additive else torch.empty_like(gates)
    grad_product = grad_recurrent if first.gain is None else torch.empty_like(gates)
    grad_projected = None if first.hr is None else gates.new_empty(directions, rows, first.hr.shape[0])
    step_gradients = StepGradients(grad_gates, grad_recurrent, grad_product, grad_projected)
    grad_h, grad_c = _working_copy(grads[1]), _working_copy(grads[2]) if kind == "lstm" else None
    if tokens:
        launchers(backend, "recurrent").backward(
            walk, gates, grad_h, grad_c, unit_stride(grads[0]), tape, step_gradients
        )

    grad_inputs = inputs.new_empty(inputs.shape) if wanted[0] else None
    grad_weights = []
    for d, w in enumerate(walk.weights):
        views = {id(x): x[d, :tokens] for x in (*tape, *step_gradients) if x is not None}
        tape_d, gradients_d = ([views.get(id(x)) for x in group] for group in (tape, step_gradients))
        if grad_inputs is not None and w.ih is None:
            grad_inputs[:, d] = grad_gates[d]
        elif grad_inputs is not None and w.ih is not None:
            matmul(backend, views[id(grad_gates)], w.ih, grad_inputs[:tokens, d])
        wanted_d = wanted[3 + d * _FIELDS :][:_FIELDS]
        grad_weights += _weight_gradients(
            backend, inputs[:tokens, d], Tape(*tape_d), StepGradients._make(gradients_d), wanted_d
        )
    if grad_inputs is not None and tokens != rows:
        grad_inputs[tokens:] = 0
    leading: Any = (grad_inputs, grad_h, grad_c)
    return [x for x, want in zip(leading, wanted, strict=False) if want] + grad_weights
