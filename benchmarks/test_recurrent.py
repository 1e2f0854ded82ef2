"""Recurrent layers against torch.nn's, and against eager loops where torch.nn has no such layer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastlm
from benchmarks import eager, machine
from benchmarks.harness import OURS, Bench, forward_and_backward, shapes
from benchmarks.machine import DEVICE, Run

TORCH, LOOP = "torch.nn", "eager loop"
_LARGE = 512  # hidden units from which PyTorch is near the machine's ceiling


class Shape(NamedTuple):
    hidden: int
    batch: int
    steps: int


class Projected(NamedTuple):
    hidden: int
    width: int
    batch: int
    steps: int


sequences = shapes(
    tiny=[Shape(9, 3, 5)],
    quick=[Shape(128, 16, 50), Shape(650, 20, 35)],
    full=[
        Shape(64, 8, 20),
        Shape(64, 32, 500),
        Shape(100, 128, 50),
        Shape(200, 50, 77),
        Shape(256, 8, 300),
        Shape(512, 128, 20),
        Shape(1024, 32, 30),
    ],
)
single_steps = shapes(
    tiny=[Shape(9, 3, 5)],
    quick=[Shape(256, 1, 20)],
    full=[
        Shape(64, 1, 20),
        Shape(64, 128, 20),
        Shape(256, 16, 20),
        Shape(650, 8, 20),
        Shape(1024, 1, 20),
        Shape(1024, 64, 20),
    ],
)


class Case:
    """One kind of layer from both libraries, with the same weights, and a time-major input for it."""

    def __init__(self, kind: str, shape: Shape | Projected, dtype: torch.dtype = torch.float32) -> None:
        width = getattr(shape, "width", shape.hidden)
        options = {"device": DEVICE, "dtype": dtype} | ({"proj_size": width} if width != shape.hidden else {})
        self.ours, self.theirs = (getattr(x, kind)(width, shape.hidden, **options) for x in (fastlm.nn, nn))
        self.theirs.load_state_dict(self.ours.state_dict())
        self.x = torch.randn(shape.steps, shape.batch, width, dtype=dtype, device=DEVICE, requires_grad=True)
        self.grad = torch.randn_like(self.x)
        matrices = sum(x.numel() for x in self.ours.parameters() if x.dim() == 2)
        self.forward_flops = 2 * matrices * shape.steps * shape.batch
        self.flops = 3 * self.forward_flops

    def training(self, layer: nn.Module, forward: Callable[[Any, Tensor], Tensor]) -> Run:
        return forward_and_backward(lambda: forward(layer, self.x), [self.x, *layer.parameters()], self.grad)

    def both_training(self, forward: Callable[[Any, Tensor], Tensor]) -> dict[str, Run]:
        return {OURS: self.training(self.ours, forward), TORCH: self.training(self.theirs, forward)}

    def both_inferring(self, forward: Callable[[Any, Tensor], Any]) -> dict[str, Run]:
        layers = {OURS: self.ours, TORCH: self.theirs}
        infer = torch.inference_mode()(forward)
        return {
            name: functools.partial(infer, layer.eval(), self.x.detach()) for name, layer in layers.items()
        }


def _whole(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x)[0]


def _step_by_step(layer: nn.Module, x: Tensor) -> Any:
    state = None
    for step in x.split(1):
        _, state = layer(step, state)
    return state


def _cell_by_cell(cell: nn.Module, x: Tensor) -> Tensor:
    state = None
    return torch.stack([(state := cell(step, state))[0] for step in x.unbind()])


@sequences
def test_lstm_float32(bench: Bench, shape: Shape) -> None:
    case = Case("LSTM", shape)
    ours = bench.time("LSTM, dense, float32", case.both_training(_whole), {TORCH: 1.3}, flops=case.flops)
    if shape.hidden >= _LARGE:
        bound = [case.flops / machine.matrix_rate(torch.float32, bench.effort.largest_product)] * len(ours)
        peer = "the matrix rate"
        bench.report(f"LSTM, dense, float32, {_LARGE} units or more", {OURS: ours, peer: bound}, {peer: 0.8})


@sequences
def test_lstm_bf16(bench: Bench, shape: Shape) -> None:
    case = Case("LSTM", shape, torch.bfloat16)
    bench.skip_if_slower_than(2 * bench.effort.seconds, case.flops, torch.bfloat16)
    contenders = case.both_training(_whole)
    bench.time("LSTM, dense, bf16", contenders, {TORCH: 1.6}, flops=case.flops, dtype=torch.bfloat16)


@shapes(
    tiny=[Shape(9, 1, 5)],
    quick=[Shape(128, 1, 200), Shape(650, 1, 35)],
    full=[
        Shape(64, 1, 20),
        Shape(64, 1, 500),
        Shape(200, 1, 77),
        Shape(256, 1, 300),
        Shape(512, 1, 100),
        Shape(1024, 1, 50),
    ],
)
def test_lstm_batch_1(bench: Bench, shape: Shape) -> None:
    bench.time("LSTM, batch 1", Case("LSTM", shape).both_training(_whole), {TORCH: 2})


@sequences
def test_lstm_lengths(bench: Bench, shape: Shape) -> None:
    case = Case("LSTM", shape)
    lengths = torch.linspace(1, shape.steps, shape.batch).round().long()[torch.randperm(shape.batch)]

    def packed(layer: nn.Module, x: Tensor) -> Tensor:
        return pad_packed_sequence(layer(pack_padded_sequence(x, lengths, enforce_sorted=False))[0])[0]

    peer = "torch.nn, PackedSequence"
    contenders = {
        OURS: case.training(case.ours, lambda layer, x: layer(x, lengths=lengths)[0]),
        peer: case.training(case.theirs, packed),
    }
    flops = case.flops * float(lengths.sum()) / (shape.batch * shape.steps)
    bench.time("LSTM, variable lengths", contenders, {peer: 4}, flops=flops)


@shapes(
    tiny=[Projected(12, 5, 3, 5)],
    quick=[Projected(1024, 128, 32, 20), Projected(4096, 512, 8, 20)],
    full=[
        Projected(1024, 128, 8, 200),
        Projected(1024, 128, 20, 77),
        Projected(1024, 128, 128, 20),
        Projected(4096, 512, 13, 35),
        Projected(4096, 512, 32, 20),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
def test_lstm_projected(bench: Bench, shape: Projected) -> None:
    case = Case("LSTM", shape)
    bench.time("LSTM, projected", case.both_training(_whole), {TORCH: 2.5}, flops=case.flops)


@sequences
@pytest.mark.parametrize("kind", ["GRU", "RNN"])
def test_other_cells(bench: Bench, shape: Shape, kind: str) -> None:
    case = Case(kind, shape)
    bench.time(kind, case.both_training(_whole), {TORCH: 2.5}, flops=case.flops)


@sequences
def test_lstm_layer_norm(bench: Bench, shape: Shape) -> None:
    case = Case("LSTM", shape)
    layer = fastlm.nn.LSTM(shape.hidden, shape.hidden, norm="layer", device=DEVICE)
    # At a gain of 1 the layer is chaotic: over hundreds of steps, rounding alone would part the contenders.
    nn.init.constant_(layer.gain_hh_l0, 0.1)
    contenders = {OURS: case.training(layer, _whole), LOOP: case.training(layer, eager.layer_norm_lstm)}
    bench.time("LSTM, layer norm", contenders, {LOOP: 4}, flops=case.flops)


@sequences
def test_lstm_resets(bench: Bench, shape: Shape) -> None:
    case = Case("LSTM", shape)
    reset = torch.rand(shape.steps, shape.batch, device=DEVICE) < 0.1
    contenders = {
        OURS: case.training(case.ours, lambda layer, x: layer(x, reset=reset)[0]),
        LOOP: case.training(case.theirs, lambda layer, x: eager.resetting_lstm(layer, x, reset)),
    }
    bench.time("LSTM, resets", contenders, {LOOP: 4}, flops=case.flops)


@sequences
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_inference(bench: Bench, shape: Shape, kind: str) -> None:
    case = Case(kind, shape)
    bench.time(f"{kind}, inference", case.both_inferring(_whole), {TORCH: 1}, flops=case.forward_flops)


@single_steps
@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_one_step_a_call(bench: Bench, shape: Shape, kind: str) -> None:
    bench.time(f"{kind}, one step a call", Case(kind, shape).both_inferring(_step_by_step), {TORCH: 1})


@single_steps
def test_lstm_cell_inference(bench: Bench, shape: Shape) -> None:
    bench.time("LSTMCell, inference", Case("LSTMCell", shape).both_inferring(_cell_by_cell), {TORCH: 1})


@single_steps
def test_lstm_cell_training(bench: Bench, shape: Shape) -> None:
    bench.time("LSTMCell, training", Case("LSTMCell", shape).both_training(_cell_by_cell), {TORCH: 1})
