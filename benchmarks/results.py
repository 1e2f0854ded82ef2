"""Measurements, their summary for each kind of work, and the files that keep them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean

FOLDER = Path(__file__).parent / "results"
COLUMNS = ("Work", "Shapes", "fastlm", "Peer", "Peer's", "Ratio", "Worst", "Target", "Matrix rate")
_SCALES = {"seconds": {"s": 1, "ms": 1e-3, "µs": 1e-6}, "bytes": {"GB": 1e9, "MB": 1e6, "kB": 1e3}}


@dataclass(frozen=True)
class Result:
    """fastlm against one peer on one shape. Less is better, so a ratio above 1 is fastlm's win."""

    work: str
    shape: str
    peer: str
    unit: str
    ours: float
    theirs: float
    ratio: float
    rounds: int
    target: float | None
    share: float | None  # of the machine's matrix rate
    versions: str

    def __str__(self) -> str:
        share = f", {self.share:.0%} of the matrix rate" if self.share else ""
        return (
            f"{self.work} [{self.shape}]: {_amount(self.ours, self.unit)} against {self.peer} "
            f"{_amount(self.theirs, self.unit)}, {self.ratio:.2f}x{share} (rounds: {self.rounds})"
        )


@dataclass(frozen=True)
class Row:
    """One kind of work against one peer, over all its shapes."""

    results: Sequence[Result]

    def mean(self, field: str) -> float:
        return geometric_mean([getattr(result, field) for result in self.results])

    @property
    def worst(self) -> float:
        return min(result.ratio for result in self.results)

    @property
    def missed(self) -> bool:
        """A good mean does not excuse a shape on which fastlm loses."""
        target = self.results[0].target
        return target is not None and (self.mean("ratio") < target or self.worst < min(1, target))

    def cells(self, label: str | None = None) -> list[str]:
        """In the order of COLUMNS. `label` stands in for the number of shapes, and hides the target."""
        first = self.results[0]
        target = f"{first.target:g}x {'missed' if self.missed else 'met'}" if first.target else ""
        return [
            first.work,
            label or str(len(self.results)),
            _amount(self.mean("ours"), first.unit),
            first.peer,
            _amount(self.mean("theirs"), first.unit),
            f"{self.mean('ratio'):.2f}x",
            f"{self.worst:.2f}x" if len(self.results) > 1 else "",
            "" if label else target,
            f"{self.mean('share'):.0%}" if all(result.share for result in self.results) else "",
        ]


def _amount(value: float, unit: str) -> str:
    scales = _SCALES[unit]
    name = next((name for name, scale in scales.items() if value >= scale), list(scales)[-1])
    return f"{float(f'{value / scales[name]:.3g}'):g} {name}"


def summarise(results: Iterable[Result]) -> list[Row]:
    groups = defaultdict(list)
    for result in results:
        groups[result.work, result.peer].append(result)
    return [Row(group) for group in groups.values()]


def table(rows: Iterable[Sequence[str]], columns: Sequence[str] = COLUMNS) -> str:
    """Markdown, padded so that it also reads well in a terminal. `columns` picks among the rows' cells."""
    lines = [[cells[COLUMNS.index(name)] for name in columns] for cells in (COLUMNS, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def read(path: Path) -> tuple[str, list[Result]]:
    stored = json.loads(path.read_text(encoding="utf-8"))
    return stored["hardware"], [Result(**fields) for fields in stored["results"]]


def record(hardware: str, results: Iterable[Result], folder: Path = FOLDER) -> Path:
    """Merges results into this hardware's file, in place of earlier ones for the same case."""
    path = folder / ("-".join(re.findall(r"[a-z0-9]+", hardware.lower())) + ".json")
    earlier = read(path)[1] if path.exists() else []
    merged = {(x.work, x.shape, x.peer): asdict(x) for x in [*earlier, *results]}
    folder.mkdir(exist_ok=True)
    text = json.dumps({"hardware": hardware, "results": list(merged.values())}, indent=1)
    path.write_text(text + "\n", encoding="utf-8")
    return path
