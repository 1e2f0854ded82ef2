"""A recurrent layer without options, products included, in one call of the extension.

`tensors` are x, h, c, weight_ih, weight_hh, bias_ih and bias_hh, all contiguous. The extension checks that
they fit together, and raises ValueError if not.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastlm import _C
from fastlm.native.matmul import beats_library
from fastlm.spec import CELL_KINDS, wide

_NO_TAPE = (None, None, None)


def suits(x: Tensor, weight_ih: Tensor) -> bool:
    return beats_library(x.dtype, x.shape[:-1].numel(), weight_ih.numel())


def forward(kind: str, tensors: Sequence[Any], record: bool) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """(outputs, h, c), and with `record` the tape. A single step, (batch, features), has no outputs."""
    x, h, hh = tensors[0], tensors[1], tensors[4]
    *steps, batch, _ = x.shape
    units = hh.shape[-1]
    last_h = x.new_empty(*[1] * len(steps), batch, units) if h is None else torch.empty_like(h)
    last_c = torch.empty_like(last_h) if kind == "lstm" else None
    outputs = x.new_empty(*steps, batch, units) if steps else None
    tape: tuple[Any, ...] = _NO_TAPE
    if record:
        states, (gates, kept, _) = x.shape[:-1].numel() * units, CELL_KINDS[kind]
        broad = x.new_empty(kept * states, dtype=wide(x.dtype)) if kept else None
        tape = x.new_empty(gates * states), x.new_empty(states), broad
    _C.plain_layer_forward(torch.get_num_threads(), (kind, *tensors), outputs, last_h, last_c, tape)
    return (outputs, last_h, last_c), tape


def backward(
    kind: str, tensors: Sequence[Any], tape: tuple[Any, ...], upstream: Sequence[Any], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """The wanted gradients of `tensors`. Any of the three `upstream` gradients may be None for zero."""
    grads = [torch.empty_like(x) if want else None for x, want in zip(tensors, wanted, strict=True)]
    upstream = [None if x is None else x.contiguous() for x in upstream]
    _C.plain_layer_backward(torch.get_num_threads(), (kind, *tensors), tape, *upstream, (kind, *grads))
    return grads
