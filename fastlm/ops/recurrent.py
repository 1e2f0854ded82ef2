"""One recurrent layer over packed tokens, in all its directions. The letters are those of fastlm.spec."""

from typing import Any

import torch
from torch import Tensor

from fastlm.ops.backends import choose, fall_back
from fastlm.ops.bptt import flatten_weights, recurrent_backward, recurrent_forward, unflatten_weights
from fastlm.ops.checks import check_float, check_like
from fastlm.ops.primitive import (
    autocast_dtype,
    cast,
    constant,
    differentiable_gradients,
    distinct,
    needs_grad,
    needs_reference,
)
from fastlm.ops.schedule import Schedule
from fastlm.reference import recurrent as reference
from fastlm.spec import CELL_KINDS, Cell, Weights, wide

State = tuple[Tensor, ...]  # (h,), or for the LSTM (h, c)


def _reference(
    extras: Any,
    settings: Any,
    inputs: Tensor,
    h: Tensor | None,
    c: Tensor | None,
    *flat: Tensor | None,
    normalisers: Any = None,
) -> tuple[Tensor, ...]:
    batch_sizes, reset, state_mask = extras
    steps, batch, reverse, kind, cell_clip, proj_clip = settings
    weights = unflatten_weights(flat)
    gates, width = weights[0].hh.shape
    if h is None:
        h = inputs.new_zeros(len(weights), batch, width)
        c = inputs.new_zeros(len(weights), batch, gates // 4) if kind == "lstm" else None
    # Without any step, one step without any row passes the state through.
    sizes = ([batch] * steps if batch_sizes is None else batch_sizes.tolist()) or [0]
    h, c = cast(h, inputs.dtype), cast(c, inputs.dtype)
    results = reference.recurrent(
        inputs,
        h,
        c,
        weights,
        Cell(kind, cell_clip, proj_clip),
        reverse,
        sizes,
        reset,
        state_mask,
        normalisers,
    )
    return tuple(x for x in results if x is not None)


class _Recurrent(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, extras: Any, settings: Any, *tensors: Any) -> tuple[Tensor, ...]:
        inputs, h, c, *weights = tensors
        results, tape = recurrent_forward(backend, True, inputs, h, c, weights, *extras, *settings)
        ctx.save_for_backward(*extras, *tensors, *tape)
        ctx.backend, ctx.settings, ctx.count = backend, settings, len(tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        extras, tensors, tape = saved[:3], saved[3 : 3 + ctx.count], saved[3 + ctx.count :]
        if needs_reference(*grads):
            found = differentiable_gradients(lambda *x: _reference(extras, ctx.settings, *x), tensors, grads)
            return None, None, None, *found
        wanted, (inputs, _, _, *weights) = list(ctx.needs_input_grad[3:]), tensors
        rest: Any = (inputs, weights, wanted, *extras, *ctx.settings)
        results = iter(recurrent_backward(ctx.backend, list(grads), list(tape), *rest))
        found = [
            cast(next(results), x.dtype) if want else None for x, want in zip(tensors, wanted, strict=True)
        ]
        return None, None, None, *found


def _check(inputs: Tensor, state: State | None, weights: list[Weights], cell: Cell, batch: int) -> None:
    first = weights[0]
    rows, width = first.hh.shape
    units = rows // CELL_KINDS[cell.kind].gates
    features = rows if first.ih is None else first.ih.shape[-1]
    if inputs.shape[1:] != (len(weights), features):
        raise ValueError(
            f"the input must have {features} features for each of {len(weights)} directions, "
            f"not {inputs.shape[2]} for {inputs.shape[1]}"
        )
    rows = units * CELL_KINDS[cell.kind].gates
    shapes = (
        (rows, features),
        (rows, units if first.hr is None else width),
        (rows,),
        (rows,),
        (width, units),
        (rows,),
    )
    for direction in weights:
        for name, x, model, shape in zip(_WEIGHT_NAMES, direction, first, shapes, strict=True):
            if (x is None) != (model is None):
                raise ValueError(f"{name} must be given for every direction or for none")
            check_like(name, x, shape, inputs)
    if state is not None:
        if len(state) != 1 + (cell.kind == "lstm"):
            raise ValueError("the state must be (h, c) for an LSTM, and h alone for other cells")
        for name, x, size in zip("hc", state, (width, units), strict=False):
            check_like(name, x, (len(weights), batch, size), inputs, (inputs.dtype, wide(inputs.dtype)))


_WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", "gain_hh")


def recurrent(
    inputs: Tensor,
    state: State | None,
    weights: list[Weights],
    cell: Cell,
    schedule: Schedule,
    reverse: list[bool],
    reset: Tensor | None = None,
    state_mask: Tensor | None = None,
    normalisers: list[reference.Normalise] | None = None,
) -> tuple[Tensor, State]:
    """inputs (N, D, I) and a state of (D, B, P) and (D, B, H) -> outputs (N, D, P) and the final state.

    Rows of the state are in packed order. `reset` is bool (N,). `state_mask` (D, B, P) multiplies h in the
    recurrent product. `normalisers`, one a direction, replace the layer norm that `Weights.gain` implies.
    """
    check_float("input", inputs, 3)
    if dtype := autocast_dtype(inputs):
        inputs = cast(inputs, dtype)
        weights = [Weights(*[cast(x, dtype) for x in direction]) for direction in weights]
        state = None if state is None else tuple(x if x.dtype == dtype else x.float() for x in state)
    _check(inputs, state, weights, cell, schedule.batch)
    if len(reverse) != len(weights):
        raise ValueError(f"reverse must have {len(weights)} flags, one a direction, not {len(reverse)}")
    check_like("reset", reset, inputs.shape[:1], inputs, (torch.bool,))
    check_like(
        "state_mask",
        state_mask,
        (len(weights), schedule.batch, weights[0].hh.shape[1]),
        inputs,
        (wide(inputs.dtype),),
    )

    h, c = (*(state or ()), None, None)[:2]
    flat = flatten_weights(weights)
    tensors: Any = (inputs, h, c, *flat)
    extras: Any = (schedule.batch_sizes, reset, state_mask)
    settings: Any = (schedule.steps, schedule.batch, reverse, *map(constant, cell))
    backend = choose(*tensors)
    if normalisers is not None and backend != "reference":
        backend = fall_back("there are no fused kernels for batch normalisation through time")
    if backend == "reference":
        results = _reference(extras, settings, *tensors, normalisers=normalisers)
    elif needs_grad(*tensors):
        results = _Recurrent.apply(backend, extras, settings, *distinct(tensors))
    else:
        results = tuple(recurrent_forward(backend, False, inputs, h, c, flat, *extras, *settings)[0])
    return results[0], results[1:]
