"""`python -m benchmarks.publish` rewrites the manual's tables and chart from the recorded results."""

from collections.abc import Iterable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks import results
from benchmarks.results import Result, Row, summarise, table

BEGIN, END = "<!-- results -->", "<!-- end of results -->"
# The README's rows: a kind of work and its peer.
HEADLINES = (
    ("LSTM, dense, float32", "torch.nn"),
    ("LSTM, variable lengths", "torch.nn, PackedSequence"),
    ("LSTM, projected", "torch.nn"),
    ("GRU", "torch.nn"),
    ("Attention, float32", "scaled_dot_product_attention"),
    ("Attention, dropout 0.1", "scaled_dot_product_attention"),
    ("Clipping plus AdamW", "torch.optim, fused"),
    ("GPT-2 step, float32, dropout 0.1", "transformers"),
    ("BERT-base step, dropout 0.1", "transformers"),
    ("ELMo Small step, dropout 0.1", "eager"),
    ("MiniLM embedding, float32", "sentence-transformers"),
    ("MiniLM embedding, float32", "OpenVINO"),
    ("GPT-2 decoding, batch 1, float32", "transformers"),
    ("GPT-2 decoding, batch 1, int8", "CTranslate2"),
)


def _section(hardware: str, measured: list[Result]) -> str:
    rows = summarise(measured)
    versions = "; ".join(sorted({result.versions for result in measured}))
    every_shape = table(Row([result]).cells(result.shape) for row in rows for result in row.results)
    return (
        f"### {hardware}\n\n{versions}.\n\n{table(row.cells() for row in rows)}\n\n"
        f"<details><summary>Every shape</summary>\n\n{every_shape}\n\n</details>"
    )


def _draw(axes: Axes, hardware: str, rows: list[Row]) -> None:
    for y, row in enumerate(rows):
        ratio, ratios = row.mean("ratio"), [result.ratio for result in row.results]
        axes.barh(y, ratio - 1, left=1, color="#e69f00" if row.missed else "#56b4e9")
        axes.plot(ratios, [y] * len(ratios), ".", color="0.25", markersize=3)
        if target := row.results[0].target:
            axes.plot(target, y, "k|", markersize=10)
        axes.text(1.01, y, f"{ratio:.2f}x", transform=axes.get_yaxis_transform(), va="center", size=8)
    ticks = [2.0**power for power in range(-4, 8)]
    axes.set_xscale("log")
    limits = axes.get_xlim()
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(rows)), [f"{x.results[0].work} vs {x.results[0].peer}" for x in rows], size=8)
    axes.set(xlim=limits, ylim=(len(rows) - 0.5, -0.5), title=hardware)
    axes.set_xlabel(
        "fastlm's advantage in time or memory\n"
        "bar: mean (orange if short of target); dot: a shape; stroke: target",
        size=8,
    )
    axes.axvline(1, color="black", linewidth=0.8)


def _chart(rows: dict[str, list[Row]], path: Path) -> None:
    heights = [1.2 + 0.21 * len(x) for x in rows.values()]
    figure = Figure(figsize=(10, sum(heights)), layout="constrained")
    for axes, item in zip(
        figure.subplots(len(rows), squeeze=False, height_ratios=heights).flat, rows.items(), strict=True
    ):
        _draw(axes, *item)
    figure.savefig(path, dpi=110)


def _rewrite(page: Path, parts: Iterable[str]) -> None:
    before, rest = page.read_text(encoding="utf-8").split(BEGIN)
    page.write_text("\n\n".join([before + BEGIN, *parts, END + rest.split(END)[1]]), encoding="utf-8")


def publish(folder: Path, root: Path) -> None:
    """Every figure goes to docs/benchmarks.md, and the headlines to the README and its chart."""
    machines = dict(results.read(path) for path in sorted(folder.glob("*.json")))
    if not machines:
        raise SystemExit("nothing is recorded yet: run `pytest benchmarks --record`")
    _rewrite(root / "docs" / "benchmarks.md", (_section(*x) for x in machines.items()))

    chosen = {
        hardware: summarise(x for key in HEADLINES for x in measured if (x.work, x.peer) == key)
        for hardware, measured in machines.items()
    }
    chosen = {hardware: rows for hardware, rows in chosen.items() if rows}
    _chart(chosen, root / "docs" / "benchmarks.png")
    columns = ("Work", "Peer", "Ratio", "Matrix rate")
    tables = (f"{name}:\n\n{table((row.cells() for row in rows), columns)}" for name, rows in chosen.items())
    _rewrite(root / "README.md", [*tables, "![fastlm against its peers](docs/benchmarks.png)"])


if __name__ == "__main__":
    publish(results.FOLDER, Path(__file__).parents[1])
