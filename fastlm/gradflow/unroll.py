"""Runs a layer one step a call, so that the state between steps is a tensor that autograd can be asked about.

Both functions return the outputs, a step each, and for each step the tensors of the state that it hands on.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fastlm.nn import GRU, LSTM, RNN
from fastlm.ops.backends import backend
from fastlm.ops.checks import check_like

Unrolled = tuple[list[Tensor], list[list[Tensor]]]
_STANDARD_FORWARDS = {kind.forward for kind in (nn.LSTM, nn.GRU, nn.RNN, LSTM, GRU, RNN)}


def is_standard(layer: object) -> bool:
    """Whether this is fastlm's or torch.nn's LSTM, GRU or RNN, and not a subclass that computes otherwise."""
    return getattr(type(layer), "forward", None) in _STANDARD_FORWARDS


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _watched(x: Any) -> Any:
    """A copy, whose gradient therefore counts only what later steps do with it."""
    return x.clone().requires_grad_() if _is_float(x) else x


def _walk(step: Callable[[Any, Any], Any], inputs: Sequence[Any], state: Any) -> Unrolled:
    outputs, states = [], []
    for x in inputs:
        result = step(x, state)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
            raise TypeError("the layer must return (output, state), with a tensor as its output")
        state = tree_map(_watched, result[1])
        outputs.append(result[0])
        states.append([x for x in tree_leaves(state) if _is_float(x)])
    return outputs, states


def unroll_module(layer: Any, inputs: Tensor, state: Any, time_axis: int) -> Unrolled:
    """Any (input, state) -> (output, state), as it is. It gets sequences of one step."""
    modules = list(layer.modules()) if isinstance(layer, nn.Module) else []
    if isinstance(layer, nn.RNNCellBase):
        raise TypeError("a cell returns only its state; wrap it in a function that returns (output, state)")
    if any(isinstance(x, nn.RNNBase) and x.bidirectional for x in modules):
        raise ValueError("a module with a bidirectional layer cannot be stepped; pass that layer itself")
    outputs, states = _walk(layer, inputs.split(1, time_axis), state)
    return [x.squeeze(time_axis) for x in outputs], states


def _piece(layer: Any, suffix: str) -> nn.Module:
    """One direction of one layer, as a float64 copy without dropout."""
    weight = getattr(layer, "weight_ih" + suffix)
    kind, own = {"LSTM": (LSTM, ("proj_size", "cell_clip", "proj_clip")), "GRU": (GRU, ())}.get(
        layer.mode, (RNN, ("nonlinearity",))
    )
    options = {name: getattr(layer, name) for name in ("bias", "norm", *own) if hasattr(layer, name)}
    with torch.random.fork_rng(devices=[]):
        piece = kind(weight.shape[1], layer.hidden_size, device="cpu", dtype=torch.float64, **options)
    values = {}
    for name in piece.state_dict():
        owner, _, field = name.replace("_l0", suffix).rpartition(".")
        values[name] = getattr(layer.get_submodule(owner), field)
    piece.load_state_dict(values)
    return piece.to(weight.device).train(any(x.training for x in layer.children())).requires_grad_(False)


def _direction(
    piece: nn.Module, x: Tensor, state: Any, real: Tensor, reset: Tensor, reverse: bool
) -> Unrolled:
    def step(inputs: tuple[Tensor, Tensor, Tensor], state: Any) -> Any:
        # A whole sequence moves batch norm's running statistics only once it has ended.
        statistics = {name: buffer.clone() for name, buffer in piece.named_buffers()}
        return functional_call(piece, statistics, (inputs[0], state, *inputs[1:]))

    order = slice(None, None, -1 if reverse else 1)
    if reverse:  # a reset is a boundary before its step, which the reverse pass crosses after that step
        reset = torch.cat([(reset & real.to(reset.device))[1:], torch.zeros_like(reset[:1])])
    outputs, states = _walk(
        step, list(zip(x.split(1), real.long(), reset.split(1), strict=True))[order], state
    )
    return outputs[order], states[order]


def _real_steps(lengths: Any, steps: int, batch: int) -> Tensor:
    lengths = torch.full((batch,), steps) if lengths is None else torch.as_tensor(lengths).cpu()
    if lengths.shape != (batch,) or lengths.is_floating_point() or lengths.min() < 0 or lengths.max() > steps:
        raise ValueError(f"lengths must be {batch} whole numbers from 0 to {steps}")
    return torch.arange(steps)[:, None] < lengths


def _rows(state: Any, count: int) -> list[Any]:
    """The initial state of each direction of each layer."""
    if any(len(part) != count for part in tree_leaves(state) if _is_float(part)):
        raise ValueError(f"the state must have {count} entries on its first axis")
    return [tree_map_only(Tensor, itemgetter(slice(row, row + 1)), state) for row in range(count)]


def unroll_standard(
    layer: Any, inputs: Tensor, state: Any, lengths: Any, reset: Tensor | None, time_axis: int
) -> Unrolled:
    """An LSTM, GRU or RNN, taken apart so that each direction of each layer can be stepped by itself."""
    check_like("reset", reset, inputs.shape[:-1], inputs, (torch.bool,))
    if inputs.dim() == 2:
        state, reset = tree_map_only(Tensor, lambda x: x.unsqueeze(1), (state, reset))
        outputs, states = unroll_standard(layer, inputs[:, None], state, lengths, reset, 0)
        return [x[0] for x in outputs], states
    x, state = tree_map_only(Tensor, lambda x: x.detach().double(), (inputs.movedim(time_axis, 0), state))
    real = _real_steps(lengths, *x.shape[:2])
    reset = x.new_zeros(real.shape, dtype=torch.bool) if reset is None else reset.movedim(time_axis, 0)
    directions = ["", "_reverse"][: 1 + layer.bidirectional]
    initial = iter(_rows(state, layer.num_layers * len(directions)))
    states = [[] for _ in x]
    for depth in range(layer.num_layers):
        halves = []
        for direction in directions:
            piece = _piece(layer, f"_l{depth}{direction}")
            with backend("reference"):  # the one that takes float64 and batch norm on every device
                outputs, handed_on = _direction(piece, x, next(initial), real, reset, bool(direction))
            halves.append(torch.cat(outputs))
            states = [earlier + new for earlier, new in zip(states, handed_on, strict=True)]
        y = torch.cat(halves, -1)
        residual = getattr(layer, "residual", False) and y.shape == x.shape
        x = y + x.where(real.to(x.device)[..., None], 0) if residual else y
    return list(x), states
