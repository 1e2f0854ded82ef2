"""LSTM, GRU and RNN. torch.nn's base class supplies parameters, initialisation and pickling.

They do not subclass torch.nn.LSTM, GRU and RNN themselves, because torch.compile refuses those.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from fastlm.nn.step_norm import StepBatchNorm
from fastlm.nn.windows import run_recomputed
from fastlm.ops.checks import check_float, check_like, check_probability
from fastlm.ops.dropout import dropout
from fastlm.ops.layer_norm import layer_norm
from fastlm.ops.linear import linear
from fastlm.ops.plain_layer import plain_state, try_plain_layer
from fastlm.ops.recurrent import State, recurrent
from fastlm.ops.schedule import Schedule
from fastlm.spec import NORM_EPS, Cell, Weights, wide

Lengths = Tensor | Sequence[int]
_OPTIONS = ("cell_clip", "proj_clip", "norm", "recurrent_dropout", "residual", "recompute")


def _joined(states: list[State]) -> State:
    return states[0] if len(states) == 1 else tuple(torch.cat(parts) for parts in zip(*states, strict=True))


class _Recurrent(nn.RNNBase):
    # The defaults live on the class, so that `fastlm.fuse` can turn a torch.nn layer into one of these.
    cell_clip: float | None = None
    proj_clip: float | None = None
    norm: str | None = None
    recurrent_dropout: float = 0.0
    residual: bool = False
    recompute: bool = False

    def __init__(
        self,
        *args: Any,
        norm: str | None = None,
        recurrent_dropout: float = 0.0,
        residual: bool = False,
        recompute: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.proj_size and self.mode != "LSTM":
            raise ValueError("only an LSTM takes a proj_size")
        check_probability("recurrent_dropout", recurrent_dropout)
        if norm not in (None, "layer", "batch"):
            raise ValueError(f"norm must be None, 'layer' or 'batch', not {norm!r}")
        if recompute and norm == "batch":
            raise ValueError("recompute would count each batch twice in the statistics of norm='batch'")
        width = (self.proj_size or self.hidden_size) * self._directions
        if residual and self.num_layers == 1 and self.input_size != width:
            raise ValueError(f"a single residual layer needs an input as wide as its output, {width}")
        self.norm, self.recurrent_dropout = norm, recurrent_dropout
        self.residual, self.recompute = residual, recompute
        for layer in range(self.num_layers if norm else 0):
            for suffix in self._suffixes(layer):
                ones = torch.ones_like(getattr(self, f"weight_hh{suffix}")[:, 0]).contiguous()
                self.register_parameter(f"gain_hh{suffix}", nn.Parameter(ones))
                if norm == "layer":
                    self.register_parameter(f"gain_ih{suffix}", nn.Parameter(ones.clone()))
                else:
                    self.add_module(f"statistics{suffix}", StepBatchNorm(ones))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for name, parameter in self.named_parameters():
            if name.startswith("gain_"):
                nn.init.ones_(parameter)
        for child in self.children():
            if isinstance(child, StepBatchNorm):
                child.reset_parameters()

    def flatten_parameters(self) -> None:
        """Does nothing: only cuDNN needs the weights in one buffer."""

    def extra_repr(self) -> str:
        chosen = [f"{name}={getattr(self, name)!r}" for name in _OPTIONS if getattr(self, name)]
        return ", ".join([super().extra_repr(), *chosen])

    @property
    def _kind(self) -> str:
        return self.mode.lower()

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: self._directions]

    def _weights(self, suffix: str) -> Weights:
        # Looked up on every call, so that weight_norm and other parametrisations are seen.
        return Weights(
            getattr(self, "weight_ih" + suffix),
            getattr(self, "weight_hh" + suffix),
            getattr(self, "bias_ih" + suffix) if self.bias else None,
            getattr(self, "bias_hh" + suffix) if self.bias else None,
            getattr(self, "weight_hr" + suffix) if self.proj_size else None,
            getattr(self, "gain_hh" + suffix) if self.norm else None,
        )

    def run_layer(
        self,
        layer: int,
        inputs: Tensor,
        state: State | None,
        schedule: Schedule,
        reverse: Sequence[bool] = (False, True),
        reset: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """One layer on packed tokens, with its own input for each direction, as in ELMo.

        inputs (tokens, directions, features) -> outputs (tokens, directions, width). The state is (h,) or
        (h, c), each (directions, batch, size) with rows in the schedule's order.
        """
        suffixes = self._suffixes(layer)
        weights = [self._weights(suffix) for suffix in suffixes]
        state_mask = None
        if self.training and self.recurrent_dropout:
            shape = (len(weights), schedule.batch, self.proj_size or self.hidden_size)
            state_mask = dropout(inputs.new_ones(shape, dtype=wide(inputs.dtype)), self.recurrent_dropout)
        gains = [getattr(self, "gain_ih" + suffix) for suffix in suffixes if self.norm == "layer"]
        run = functools.partial(self._run, suffixes, weights, gains, state_mask)
        if self.recompute and torch.is_grad_enabled():
            return run_recomputed(run, inputs, state, schedule, list(reverse[: len(weights)]), reset)
        return run(slice(None), inputs, state, schedule, list(reverse[: len(weights)]), reset)

    def _run(
        self,
        suffixes: list[str],
        weights: list[Weights],
        gains: list[Tensor],
        state_mask: Tensor | None,
        directions: slice,
        inputs: Tensor,
        state: State | None,
        schedule: Schedule,
        reverse: list[bool],
        reset: Tensor | None,
    ) -> tuple[Tensor, State]:
        suffixes, weights = suffixes[directions], weights[directions]
        state_mask = None if state_mask is None else state_mask[directions]
        if self.norm == "layer":
            sources = inputs.unbind(1) if len(weights) > 1 else [inputs.squeeze(1)]
            parts = [
                layer_norm(linear(x, w.ih), gain, w.bias_ih, NORM_EPS)  # type: ignore[arg-type]
                for x, w, gain in zip(sources, weights, gains[directions], strict=True)
            ]
            inputs = torch.stack(parts, dim=1) if len(parts) > 1 else parts[0].unsqueeze(1)
            weights = [Weights(None, w.hh, None, w.bias_hh, w.hr, w.gain) for w in weights]
        cell = Cell(self._kind, self.cell_clip, self.proj_clip)
        if self.norm != "batch":
            return recurrent(inputs, state, weights, cell, schedule, reverse, reset, state_mask)
        passes = [getattr(self, "statistics" + suffix).start() for suffix in suffixes]
        results = recurrent(inputs, state, weights, cell, schedule, reverse, reset, state_mask, passes)
        for normaliser in passes:
            normaliser.finish()
        return results

    def _run_stack(
        self, x: Tensor, state: State | None, schedule: Schedule, reset: Tensor | None
    ) -> tuple[Tensor, State]:
        directions, layers = self._directions, self.num_layers
        finals = []
        for layer in range(layers):
            inputs = (dropout(x, self.dropout) if layer and self.training else x).unsqueeze(1)
            inputs = inputs.expand(-1, 2, -1) if self.bidirectional else inputs
            initial = state
            if state is not None and layers > 1:
                initial = tuple(part[layer * directions : (layer + 1) * directions] for part in state)
            outputs, final = self.run_layer(layer, inputs, initial, schedule, reset=reset)
            outputs = outputs.flatten(1)
            x = outputs + x if self.residual and outputs.shape == x.shape else outputs
            finals.append(final)
        return x, _joined(finals)

    def _checked_state(self, hx: Any, batch: tuple[int, ...]) -> State:
        lstm = self.mode == "LSTM"
        state = tuple(hx) if lstm and isinstance(hx, (tuple, list)) else (hx,)
        if len(state) != 1 + lstm or not all(isinstance(x, Tensor) for x in state):
            raise TypeError("hx must be a pair of tensors, (h, c)" if lstm else "hx must be a tensor")
        for name, x, size in zip(
            "hc", state, (self.proj_size or self.hidden_size, self.hidden_size), strict=False
        ):
            shape = (self.num_layers * self._directions, *batch, size)
            if x.shape != shape:
                raise ValueError(f"the state's {name} must have shape {shape}, not {tuple(x.shape)}")
        return state

    def _try_plain(self, x: Tensor, hx: Any) -> tuple[Any, Any] | None:
        """`forward` by the shortcut for layers without options, or None where that does not apply."""
        if (
            self.bidirectional
            or self.proj_size
            or self.norm
            or self.cell_clip
            or self.residual
            or self.recompute
        ):
            return None
        if self.training and (self.dropout or self.recurrent_dropout):
            return None
        kind, layers, batch_first = self._kind, self.num_layers, self.batch_first
        x = x.transpose(0, 1) if batch_first else x
        if not (state := plain_state(hx, kind == "lstm", (layers, x.shape[1], self.hidden_size))):
            return None
        x, finals = x.contiguous(), []
        for layer, names in enumerate(self._all_weights):
            h, c = state if layers == 1 else [None if part is None else part[layer, None] for part in state]
            weights = [getattr(self, name) for name in names]
            results = try_plain_layer(kind, x, h, c, weights if self.bias else [*weights, None, None])
            if results is None:
                return None
            x = results[0]
            finals.append(results[1:] if kind == "lstm" else results[1:2])
        final = _joined(finals)
        return x.transpose(0, 1) if batch_first else x, final if kind == "lstm" else final[0]

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        lengths: Lengths | None = None,
        reset: Tensor | None = None,
    ) -> tuple[Any, Any]:
        """Returns (output, state) as torch.nn does.

        `lengths` gives each row's real steps; the rest of its output is zero. `reset` is bool, laid out like
        the input less its last axis, and marks steps before which the state is cut.
        """
        dense = lengths is None and reset is None and isinstance(input, Tensor) and input.dim() == 3
        if dense and not torch.compiler.is_compiling() and (results := self._try_plain(input, hx)):  # type: ignore[arg-type]
            return results
        packed = input if isinstance(input, PackedSequence) else None
        x = input.data if isinstance(input, PackedSequence) else input
        check_float("input", x, None if packed is None else 2)
        if x.dim() not in (2, 3) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"the input must have 2 or 3 axes, the last of size {self.input_size}, "
                f"not shape {tuple(x.shape)}"
            )
        reset = reset.data if isinstance(reset, PackedSequence) else reset
        check_like("reset", reset, x.shape[:-1], x, (torch.bool,))
        unbatched = packed is None and x.dim() == 2
        if packed is not None:
            if lengths is not None:
                raise ValueError("a PackedSequence carries its own lengths")
            schedule = Schedule.of_packed(packed)
        else:
            if unbatched:
                x, reset = x.unsqueeze(1), None if reset is None else reset.unsqueeze(1)
            schedule = Schedule.of(x, lengths, self.batch_first and not unbatched)
            x, reset = schedule.pack(x), None if reset is None else schedule.pack(reset)
        state = None
        if hx is not None:
            state = self._checked_state(hx, () if unbatched else (schedule.batch,))
            state = tuple(part.unsqueeze(1) if unbatched else schedule.sort_state(part) for part in state)

        x, state = self._run_stack(x, state, schedule, reset)

        state = tuple(part.squeeze(1) if unbatched else schedule.unsort_state(part) for part in state)
        output: Any
        if packed is not None:
            output = PackedSequence(x, packed.batch_sizes, packed.sorted_indices, packed.unsorted_indices)
        else:
            output = schedule.unpack(x).squeeze(1) if unbatched else schedule.unpack(x)
        return output, state if self.mode == "LSTM" else state[0]


class LSTM(_Recurrent):
    """torch.nn.LSTM, plus the keywords cell_clip, proj_clip, norm, recurrent_dropout, residual, recompute."""

    def __init__(
        self, *args: Any, cell_clip: float | None = None, proj_clip: float | None = None, **kwargs: Any
    ) -> None:
        super().__init__("LSTM", *args, **kwargs)
        for name, limit in (("cell_clip", cell_clip), ("proj_clip", proj_clip)):
            if limit is not None and not limit > 0:
                raise ValueError(f"{name} must be positive or None, not {limit}")
            setattr(self, name, None if limit is None else float(limit))
        if proj_clip is not None and not self.proj_size:
            raise ValueError("proj_clip needs a proj_size")


class GRU(_Recurrent):
    """torch.nn.GRU, plus the keywords norm, recurrent_dropout, residual and recompute."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("GRU", *args, **kwargs)


class RNN(_Recurrent):
    """torch.nn.RNN, plus nonlinearity="sigmoid" and the keywords that GRU adds."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if nonlinearity not in ("tanh", "relu", "sigmoid"):
            raise ValueError(f"nonlinearity must be 'tanh', 'relu' or 'sigmoid', not {nonlinearity!r}")
        mode = "RNN_RELU" if nonlinearity == "relu" else "RNN_TANH"
        super().__init__(mode, input_size, hidden_size, num_layers, *args, **kwargs)
        self.nonlinearity = nonlinearity

    @property
    def _kind(self) -> str:
        return self.nonlinearity
