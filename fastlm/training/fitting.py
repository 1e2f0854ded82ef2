"""The steps of a run, and what falls due between them: logging, evaluation, checkpoints and stopping."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fastlm.training import checkpoints
from fastlm.training.learner import Learner
from fastlm.training.monitor import HELD_OUT, Monitor, finite_or_none

_LONGEST_STREAK = 20  # float16's loss scale halves at each skipped step, and may need a dozen to settle
_SAVE_SECONDS = 300
_EVALUATIONS = 5


@dataclass
class Progress:
    """What a checkpoint holds beside tensors."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # spent in steps
    skipped: int = 0
    streak: int = 0  # of skipped steps
    metrics_size: int = 0
    before: dict[str, Any] = field(default_factory=dict)
    after: dict[str, Any] = field(default_factory=dict)


class Fitting:
    def __init__(self, learner: Learner, monitor: Monitor, home: Path) -> None:
        self.learner, self.monitor, self.home = learner, monitor, home
        self.settings, self.team = learner.settings, learner.team
        found = self.team.once(lambda: checkpoints.latest(home))
        self.progress = Progress(**checkpoints.load(found, learner)) if found else Progress()
        self.stopped_by: int | None = None  # a signal
        self._unread: list[Tensor] = []  # each step's loss and norm, still on the device
        self._unread_tokens = 0
        self._signals: list[int] = []
        self._logged_at = self._saved_at = time.perf_counter()

    def run(self) -> None:
        """Trains up to the last step, or up to a checkpoint after a signal."""
        self.team.once(lambda: self.monitor.rewind(self.progress.metrics_size))
        self.learner.job.model.train()
        if self.progress.step == 0 and self.learner.job.evaluate_first:
            row = {"step": 0, **self._evaluate()}
            self.progress.before = self.progress.after
            self.team.once(lambda: self.monitor.log(row))
        self._logged_at = time.perf_counter()
        with _noting_signals(self._signals), self.monitor.bar:
            while self.progress.step < self.settings.steps and self.stopped_by is None:
                self._advance()
        self.team.once(self.monitor.draw)

    def _advance(self) -> None:
        settings, progress = self.settings, self.progress
        batches = self.learner.batches(progress.step)
        labels, tokens = self.team.sum(sum(x.labels for x in batches), sum(x.tokens for x in batches))
        self._unread.append(self.learner.step(progress.step, batches, labels))
        self._unread_tokens += tokens
        progress.step += 1
        self.monitor.advance(progress.step)

        last = progress.step == settings.steps
        evaluate = last or progress.step % (settings.eval_every or -(-settings.steps // _EVALUATIONS)) == 0
        save = not last and self._agree_to_save()
        if evaluate or save or progress.step % settings.log_every == 0:
            row = self._read_steps() | (self._evaluate() if evaluate else {})
            self.team.once(lambda: self.monitor.log(row))
            if save:
                self._save()
            self._logged_at = time.perf_counter()

    def _agree_to_save(self) -> bool:
        """Clocks and signals differ between processes, and all must stop at the same step."""
        every, late = self.settings.save_every, time.perf_counter() - self._saved_at > _SAVE_SECONDS
        due = self.progress.step % every == 0 if every else late
        stops = (signal.SIGINT, signal.SIGTERM)
        votes, *received = self.team.sum(due, *(int(number in self._signals) for number in stops))
        self.stopped_by = next((number for number, count in zip(stops, received, strict=True) if count), None)
        return votes > 0 or self.stopped_by is not None

    def _read_steps(self) -> dict[str, float]:
        """Metrics of the steps since the last call. Only this waits for the device."""
        progress = self.progress
        shares = torch.stack(self.team.gather(torch.stack(self._unread).cpu()))
        losses, norms = shares[..., 0].sum(0), shares[0, :, 1]
        seconds, taken = time.perf_counter() - self._logged_at, norms.isfinite()
        tokens, self._unread, self._unread_tokens = self._unread_tokens, [], 0
        progress.tokens += tokens
        progress.seconds += seconds
        progress.skipped += int((~taken).sum())
        for finite in taken.tolist():
            progress.streak = 0 if finite else progress.streak + 1
        if progress.streak >= min(_LONGEST_STREAK, self.settings.steps):
            raise ValueError(
                f"stopped at step {progress.step}: {self.learner.culprit()} is not finite, and "
                f"{progress.streak} steps in a row were skipped; try a lower --learning-rate or --precision "
                "float32"
            )
        return {
            "step": progress.step,
            "loss": losses[taken].mean().item(),
            "learning_rate": self.settings.rate(progress.step - 1),
            "gradient_norm": norms[taken].mean().item(),
            "clipped_share": (norms[taken] > self.settings.max_grad_norm).float().mean().item(),
            "skipped_steps": progress.skipped,
            "tokens": progress.tokens,
            "tokens_per_second": tokens / seconds,
        }

    def _evaluate(self) -> dict[str, float]:
        metrics = self.learner.evaluate()
        if self.progress.step == self.settings.steps and not math.isfinite(loss := metrics.get("loss", 0)):
            raise ValueError(f"training diverged (held-out loss {loss}); try a lower --learning-rate")
        self.progress.after = finite_or_none(metrics)
        return {HELD_OUT + name: value for name, value in metrics.items()}

    def _save(self) -> None:
        self.progress.metrics_size = self.team.once(self.monitor.flush)
        checkpoints.save(self.home, self.progress.step, self.learner, asdict(self.progress))
        if self.settings.save_every is None and self.stopped_by is None:  # minutes apart
            self.team.once(self.monitor.draw)
        self._saved_at = time.perf_counter()


@contextmanager
def _noting_signals(received: list[int]) -> Iterator[None]:
    """Defers Ctrl-C and SIGTERM to the end of the step. A second Ctrl-C does not wait."""

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, note) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
