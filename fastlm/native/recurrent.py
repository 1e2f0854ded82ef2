"""The C++ walk through time on the CPU. fastlm.spec describes the buffers."""

import math
from typing import Any

import torch
from torch import Tensor

from fastlm import _C
from fastlm.spec import StepGradients, Tape, Walk


def _walk(walk: Walk) -> tuple[Any, ...]:
    (kind, cell_clip, proj_clip), weights, reverse, steps, batch_sizes, restart, state_mask = walk
    directions = [
        (w.hh, w.bias_hh, w.hr, w.gain, backwards) for w, backwards in zip(weights, reverse, strict=True)
    ]
    return (
        kind,
        cell_clip or math.inf,
        proj_clip or math.inf,
        directions,
        steps,
        batch_sizes,
        restart,
        state_mask,
    )


def forward(walk: Walk, gates: Tensor, h: Tensor, c: Tensor | None, outputs: Tensor, tape: Tape) -> None:
    """`gates` goes from the input part to the activations, and h and c from the first state to the last."""
    _C.recurrent_forward(torch.get_num_threads(), _walk(walk), gates, h, c, outputs, tape)


def backward(
    walk: Walk,
    gates: Tensor,
    grad_h: Tensor,
    grad_c: Tensor | None,
    grad_outputs: Tensor,
    tape: Tape,
    grads: StepGradients,
) -> None:
    """grad_h and grad_c go from the last state's gradient to the first's."""
    _C.recurrent_backward(
        torch.get_num_threads(), _walk(walk), gates, grad_h, grad_c, grad_outputs, tape, grads
    )
