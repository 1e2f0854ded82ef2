"""Checks that contenders agree, then measures them in turn.

A benchmark is a test that takes `bench`, and a `shape` from `@shapes(tiny=[...], quick=[...], full=[...])`;
`--full` runs the quick shapes and the full ones. A shape is a NamedTuple or anything with a readable `str`.
A contender is a function without arguments, which returns what is to be compared: tensors, arrays, numbers
and strings, nested in any way.
"""

import gc
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, NamedTuple

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch.utils._pytree import tree_leaves

from benchmarks import machine
from benchmarks.machine import DEVICE, Run, clock, synchronised
from benchmarks.results import Result

shapes = pytest.mark.shapes
OURS = "fastlm"
Targets = Mapping[str, float]  # the least ratio against each peer
# For work that is meant for a GPU. Triton's interpreter, which rehearses it, has no bfloat16.
HALF = torch.bfloat16 if DEVICE.type == "cuda" else torch.float16

_SHORTEST_TURN = 0.005  # seconds; a quicker call is repeated within its turn


class Effort(NamedTuple):
    name: str
    seconds: float  # a case is timed for about this long,
    patience: float  # or for up to this long to reach three rounds
    largest_product: int


TINY, QUICK, FULL = Effort("tiny", 0, 0, 32), Effort("quick", 0.6, 12, 8192), Effort("full", 1.5, 65, 8192)


def label(shape: Any) -> str:
    if hasattr(shape, "_asdict"):
        return ",".join(f"{name}={value}" for name, value in shape._asdict().items())
    return str(shape)


def check_agreement(outputs: Mapping[str, Any], tolerance: float) -> None:
    """Each peer's numbers must be within `tolerance` of fastlm's, relative to each array's norm."""
    ours = tree_leaves(outputs[OURS])
    assert any(leaf is not None for leaf in ours), "fastlm returned nothing to compare"
    for peer in outputs.keys() - {OURS}:
        for index, (a, b) in enumerate(zip(ours, tree_leaves(outputs[peer]), strict=True)):
            where = f"{peer} disagrees with fastlm on result {index}"
            if a is None or isinstance(a, str):
                assert a == b, f"{where}: {b!r} against {a!r}"
                continue
            a, b = (torch.as_tensor(x).detach().to("cpu", torch.float64) for x in (a, b))
            assert a.shape == b.shape, f"{where}: shape {b.shape} against {a.shape}"
            error, norm = (a - b).norm(), b.norm()
            assert error <= tolerance * norm, f"{where}: relative error {error / norm:.1e}"


def _tolerance(dtype: torch.dtype) -> float:
    return 1e-3 if dtype == torch.float32 else 5e-2


def _check_and_clock(runs: Mapping[str, Run], tolerance: float) -> dict[str, float]:
    outputs, seconds = {}, {}
    for name, run in runs.items():
        start = time.perf_counter()
        outputs[name] = synchronised(run)()
        seconds[name] = time.perf_counter() - start
    check_agreement(outputs, tolerance)
    return seconds


@dataclass
class Bench:
    benchmark: BenchmarkFixture
    effort: Effort
    compiles: bool  # whether peers under torch.compile take part
    shape: str
    publish: Callable[[Result], None]
    targets_for: str = "cpu"  # on any other kind of device, results have no target

    def time(
        self,
        work: str,
        contenders: Mapping[str, Run],
        targets: Targets,
        *,
        flops: float | None = None,
        dtype: torch.dtype = torch.float32,
        tolerance: float | None = None,
        checked: Mapping[str, Run] | None = None,
    ) -> list[float]:
        """Times `contenders`, of which one is named OURS, once a test. Returns fastlm's seconds by round.

        `checked` is compared in their place where they are random: the same work, with dropout off.
        """
        runs = {name: synchronised(run) for name, run in contenders.items()}
        first_calls = _check_and_clock(
            {name: (checked or runs)[name] for name in runs}, tolerance or _tolerance(dtype)
        )
        if self.benchmark.disabled:
            self.benchmark(runs[OURS])
            return []
        times = self._alternate(runs, first_calls)
        rate = flops and machine.matrix_rate(dtype, self.effort.largest_product)
        self.report(work, times, targets, share=flops and flops / median(times[OURS]) / rate)
        return times[OURS]

    def _alternate(self, runs: Mapping[str, Run], first_calls: Mapping[str, float]) -> dict[str, list[float]]:
        # The check was the warm-up. What it cost to start matters only to the estimate of a short call.
        estimates = {name: first if first > 0.5 else clock(runs[name]) for name, first in first_calls.items()}
        calls = {name: max(1, int(_SHORTEST_TURN / seconds)) for name, seconds in estimates.items()}
        a_round = sum(estimates[name] * calls[name] for name in runs)
        rounds = int(max(1, self.effort.seconds / a_round, min(3, self.effort.patience / a_round)))
        times: dict[str, list[float]] = {name: [] for name in runs if name != OURS}

        def peers_take_their_turns() -> None:
            for name, seconds in times.items():
                seconds.append(clock(runs[name], calls[name]))

        gc.collect()
        self.benchmark.pedantic(
            runs[OURS], teardown=peers_take_their_turns, rounds=rounds, iterations=calls[OURS]
        )
        # pytest-benchmark may end with an untimed call, which gives the peers a turn too many.
        return {OURS: self.benchmark.stats.stats.data} | {name: x[:rounds] for name, x in times.items()}

    def memory(
        self,
        work: str,
        contenders: Mapping[str, Run],
        targets: Targets,
        checked: Mapping[str, Run] | None = None,
    ) -> None:
        """Compares the contenders' peak memory. `checked` is as in `time`."""
        peaks = {name: machine.peak_memory(run) for name, run in contenders.items()}
        outputs = {name: checked[name]() if checked else output for name, (_, output) in peaks.items()}
        check_agreement(outputs, _tolerance(torch.float32))
        self.report(work, {name: [peak] for name, (peak, _) in peaks.items()}, targets, unit="bytes")

    def report(
        self,
        work: str,
        rounds: Mapping[str, Sequence[float]],
        targets: Targets,
        *,
        unit: str = "seconds",
        share: float | None = None,
    ) -> None:
        """Adds each contender's measurements, round by round. A peer may be a bound worked out on paper."""
        ours = rounds[OURS]
        for peer, theirs in rounds.items():
            if peer != OURS and ours:
                ratio = median(b / a for a, b in zip(ours, theirs, strict=True))
                target = targets.get(peer) if DEVICE.type == self.targets_for else None
                figures = (median(ours), median(theirs), ratio, len(ours), target, share)
                self.publish(Result(work, self.shape, peer, unit, *figures, machine.VERSIONS))

    def skip_if_slower_than(self, seconds: float, flops: float, dtype: torch.dtype) -> None:
        """For a dtype that PyTorch emulates on this processor, where one call could take many minutes."""
        if dtype != torch.float32 and self.effort is not TINY:
            needed = flops / machine.slowest_torch_rate(dtype, self.effort.largest_product)
            if needed > seconds:
                pytest.skip(f"PyTorch's products in {dtype} would take {needed:.0f} s a call here")


def forward_and_backward(
    forward: Run, inputs: Sequence[torch.Tensor], grad: torch.Tensor | None = None
) -> Run:
    """A contender that returns the output, and the gradients of `inputs` given the output's."""

    def run() -> tuple[Any, ...]:
        output = forward()
        return output.detach(), *torch.autograd.grad(output, inputs, grad)

    return run
