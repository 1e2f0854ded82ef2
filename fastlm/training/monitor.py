"""What a run shows of itself: a progress bar, metrics as JSON Lines and a picture of the curves."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from fastlm.models.checkpoint import replacing

METRICS, CURVES, HELD_OUT = "metrics.jsonl", "curves.png", "held_out_"
_LINES = 10  # printed in place of the bar when standard error is no terminal


def finite_or_none(metrics: Mapping[str, float]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


class Monitor:
    """Only the first process of a run calls its methods."""

    def __init__(self, folder: Path, title: str, steps: int, console: Console) -> None:
        self._folder, self._title, self._steps, self._console = folder, title, steps, console
        columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}")
        self.bar = Progress(*columns, TimeRemainingColumn(), console=console, disable=not console.is_terminal)
        self._task, self._lines = self.bar.add_task("", total=steps), 0

    def rewind(self, size: int) -> None:
        """Drops the metrics of steps that are about to be run again."""
        with (self._folder / METRICS).open("ab") as file:
            file.truncate(min(size, file.tell()))

    def flush(self) -> int:
        """Puts the metrics on the disk, and returns their size."""
        with (self._folder / METRICS).open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def advance(self, step: int) -> None:
        self.bar.update(self._task, completed=step)

    def log(self, row: Mapping[str, float]) -> None:
        with (self._folder / METRICS).open("a") as file:
            print(json.dumps(finite_or_none(row)), file=file)
        if "loss" not in row:
            return
        status = f"loss {row['loss']:.3f}, {row['tokens_per_second']:,.0f} tokens/s"
        status += f", {row['skipped_steps']} steps skipped" if row["skipped_steps"] else ""
        self.bar.update(self._task, description=status)
        held_out = f", held-out loss {row[f'{HELD_OUT}loss']:.3f}" if f"{HELD_OUT}loss" in row else ""
        lines = int(row["step"] * _LINES / self._steps)
        if held_out or (self.bar.disable and lines > self._lines):
            self._console.print(f"{self._title} {row['step']}/{self._steps}: {status}{held_out}")
        self._lines = lines

    def draw(self) -> None:
        from matplotlib.figure import Figure

        rows = [json.loads(line) for line in (self._folder / METRICS).read_text().splitlines()]
        names = dict.fromkeys(name for row in rows for name in row)
        losses = [name for name in names if name.endswith("loss")]
        scores = [name for name in names if name.startswith(HELD_OUT) and name not in losses]
        panels = [panel for panel in (losses, scores, ["gradient_norm"], ["learning_rate"]) if panel]
        figure = Figure((7, 2.5 * len(panels)))
        for axes, panel in zip(figure.subplots(len(panels), sharex=True), panels, strict=True):
            for name in panel:
                points = {row["step"]: row[name] for row in rows if row.get(name) is not None}
                style = "o-" if name.startswith(HELD_OUT) else "-"
                axes.plot(list(points), list(points.values()), style, label=name.replace("_", " "))
            axes.legend(loc="best")
        axes.set_xlabel("step")
        with replacing(self._folder / CURVES) as scratch:
            figure.savefig(scratch, format="png")
