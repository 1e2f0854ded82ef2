"""What `fastlm gradflow` draws: gradient flow in nine small layers, and the effect of clipping."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastlm.gradflow.measure import GradientFlow, gradient_flow
from fastlm.nn import LSTM, RNN
from fastlm.ops.clip import clip_grad_norm_

WIDTH, BATCH, DISTANCE = 32, 32, 100
STRETCHES = (1.0, 4.5)  # the largest singular value of each gate's recurrent weights
FORGET_BIAS = 4.0
LEARNING_RATE, MAX_NORM, UPDATES, SUM_LENGTH = 0.2, 0.05, 300, 50


class Run(NamedTuple):
    """The loss and the gradient's norm before clipping, for each update until the loss overflows."""

    losses: list[float]
    norms: list[float]

    @property
    def overflowed(self) -> bool:
        return len(self.losses) < UPDATES

    def __str__(self) -> str:
        if self.overflowed:
            return f"the loss overflows at update {len(self.losses)}"
        return f"the loss goes from {self.losses[0]:.2g} to {self.losses[-1]:.2g}"


class Comparison(NamedTuple):
    flows: dict[str, list[GradientFlow]]  # by layer, one for each of STRETCHES
    unclipped: Run
    clipped: Run


class _ResidualThroughTime(nn.Module):
    """One step of h + f(x, h) / 10: the state is corrected, not replaced."""

    def __init__(self) -> None:
        super().__init__()
        self.layer = RNN(WIDTH, WIDTH)

    def forward(self, x: Tensor, h: Tensor | None) -> tuple[Tensor, Tensor]:
        change = self.layer(x, h)[0] / 10
        h = change if h is None else h + change
        return h, h


def _remembering_lstm() -> LSTM:
    layer = LSTM(WIDTH, WIDTH)
    layer.get_parameter("bias_hh_l0").data[WIDTH : 2 * WIDTH] += FORGET_BIAS
    return layer


_rnn = partial(RNN, WIDTH, WIDTH)
_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "sigmoid RNN": partial(_rnn, nonlinearity="sigmoid"),
    "tanh RNN": _rnn,
    "ReLU RNN": partial(_rnn, nonlinearity="relu"),
    "tanh + batch norm": partial(_rnn, norm="batch"),
    "tanh + layer norm": partial(_rnn, norm="layer"),
    "tanh + residual in depth": partial(_rnn, num_layers=3, residual=True),
    "tanh + residual in time": _ResidualThroughTime,
    "LSTM": partial(LSTM, WIDTH, WIDTH),
    f"LSTM, forget-gate bias {FORGET_BIAS:g}": _remembering_lstm,
}


def compare(seed: int = 0) -> Comparison:
    """Runs every experiment, leaving the caller's random numbers as they were."""
    with torch.random.fork_rng(devices=[]):
        flows = {name: [_flow(build, s, seed) for s in STRETCHES] for name, build in _LAYERS.items()}
        return Comparison(flows, _train(math.inf, seed), _train(MAX_NORM, seed))


def _flow(build: Callable[[], nn.Module], stretch: float, seed: int) -> GradientFlow:
    torch.default_generator.manual_seed(seed)
    inputs, layer = torch.randn(DISTANCE + 1, BATCH, WIDTH), build()
    for name, parameter in layer.named_parameters():
        for gate in parameter.data.split(WIDTH) if "weight_hh" in name else ():
            gate *= stretch / torch.linalg.matrix_norm(gate, 2)
    return gradient_flow(layer, inputs)


def _train(max_norm: float, seed: int) -> Run:
    """A ReLU RNN learns a running sum. That needs a gain of 1 a step, and just beyond it lies a cliff."""
    torch.default_generator.manual_seed(seed)
    layer, head = RNN(1, WIDTH, nonlinearity="relu"), nn.Linear(WIDTH, 1)
    parameters, run = [*layer.parameters(), *head.parameters()], Run([], [])
    optimizer = torch.optim.SGD(parameters, lr=LEARNING_RATE, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, UPDATES)
    for _ in range(UPDATES):
        x = torch.randn(SUM_LENGTH, BATCH, 1)
        # Scaled so that answering zero gives a loss near 1.
        loss = nn.functional.mse_loss(head(layer(x)[0]), x.cumsum(0) / math.sqrt(SUM_LENGTH / 2))
        if not loss.isfinite():
            break
        optimizer.zero_grad()
        loss.backward()
        run.losses.append(loss.item())
        run.norms.append(clip_grad_norm_(parameters, max_norm).item())
        optimizer.step()
        schedule.step()
    return run
