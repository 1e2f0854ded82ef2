"""The C++ walk through time on the CPU. fastlm.spec describes the buffers."""

import math
from typing import Any

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.arrays import array, output
from fastlm.spec import StepGradients, Tape, Walk


def _walk(walk: Walk) -> tuple[Any, ...]:
    (kind, cell_clip, proj_clip), weights, reverse, steps, batch_sizes, restart, state_mask = walk
    directions = [
        (array(w.hh), array(w.bias_hh), array(w.hr), array(w.gain), backwards)
        for w, backwards in zip(weights, reverse, strict=True)
    ]
    return kind, cell_clip or math.inf, proj_clip or math.inf, directions, steps, array(batch_sizes), array(restart), array(state_mask)


def forward(walk: Walk, gates: Tensor, h: Tensor, c: Tensor | None, outputs: Tensor, tape: Tape) -> None:
    """`gates` goes from the input part to the activations, and h and c from the first state to the last."""
    recorded = tape if tape.previous is None else tuple(map(output, tape))
    _C.recurrent_forward(torch.get_num_threads(), _walk(walk), array(gates), array(h), array(c), output(outputs), recorded)


def backward(
    walk: Walk, gates: Tensor, grad_h: Tensor, grad_c: Tensor | None, grad_outputs: Tensor, tape: Tape, grads: StepGradients
) -> None:
    """grad_h and grad_c go from the last state's gradient to the first's."""
    tensors = map(array, (gates, grad_h, grad_c, grad_outputs))
    _C.recurrent_backward(torch.get_num_threads(), _walk(walk), *tensors, tuple(map(array, tape)), tuple(map(output, grads)))
