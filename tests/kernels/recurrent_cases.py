"""Random recurrent layers, run through the op."""

from typing import NamedTuple

import torch

import fastlm
from fastlm.ops.recurrent import recurrent
from fastlm.ops.schedule import Schedule
from fastlm.spec import CELL_KINDS, Cell, Weights, wide

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Case(NamedTuple):
    kind: str = "lstm"
    units: int = 20
    projection: int = 0
    lengths: tuple = (3, 2, 2, 0)
    reverse: tuple = (False, True)
    norm: bool = False
    extras: bool = False  # resets, a state mask and, for the LSTM, both clips
    padding: int = 0  # steps after the longest row's last


def run(case, backend="triton", dtype=torch.float32, device=DEVICE, train=True):
    """The outputs and final state, then with `train` every gradient. Values depend only on the case."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape, scale=1.0):
        x = (scale * torch.randn(shape, generator=generator)).half()
        return x.to(device, dtype).requires_grad_(train)

    directions, batch, tokens = len(case.reverse), len(case.lengths), sum(case.lengths)
    gates, width = CELL_KINDS[case.kind].gates * case.units, case.projection or case.units
    weights = [
        Weights(
            ih=None,
            hh=draw(gates, width, scale=width**-0.5),
            bias_hh=draw(gates),
            hr=draw(width, case.units, scale=case.units**-0.5) if case.projection else None,
            gain=draw(gates) if case.norm else None,
        )
        for _ in case.reverse
    ]
    inputs = draw(tokens, directions, gates)
    state = tuple(draw(directions, batch, x) for x in (width, case.units)[: 1 + (case.kind == "lstm")])
    cell, reset, state_mask = Cell(case.kind), None, None
    if case.extras:
        reset = draw(tokens) > 0.5
        state_mask = 2 * (draw(directions, batch, width) > 0).to(wide(dtype))
        if case.kind == "lstm":
            cell = Cell("lstm", 1.0, 0.25 if case.projection else None)
    schedule = Schedule(case.lengths[0], batch)
    if case.lengths[-1] != case.lengths[0]:
        schedule = Schedule.of(torch.empty(case.lengths[0] + case.padding, batch), case.lengths)
    with fastlm.backend(backend):
        outputs, final = recurrent(inputs, state, weights, cell, schedule, [*case.reverse], reset, state_mask)
    results = [outputs, *final]
    if train:
        leaves = [inputs, *state, *[x for w in weights for x in w if x is not None]]
        results += torch.autograd.grad(results, leaves, [draw(*x.shape) for x in results])
    return results
