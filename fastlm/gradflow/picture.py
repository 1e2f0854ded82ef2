"""Draws a `Comparison`."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from fastlm.gradflow.comparison import DISTANCE, MAX_NORM, STRETCHES, Comparison, Run
from fastlm.gradflow.measure import TOLERATED_CHANGE, GradientFlow

_WEIGHT_COLOURS, _UNCLIPPED, _CLIPPED, _BAND = ("#0072b2", "#e08000"), "#c0262d", "#00875f", "#ececec"
_RANGE = 1e14


def draw(comparison: Comparison) -> Figure:
    figure = Figure(figsize=(14, 8.5), dpi=100, layout=ConstrainedLayoutEngine(h_pad=0.08, w_pad=0.08))
    [(left, right)] = figure.subfigures(1, 2, squeeze=False, width_ratios=(2.3, 1), wspace=0.04)
    _draw_flows(left, comparison.flows)
    _draw_training(right, comparison.unclipped, comparison.clipped)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_flows(figure: SubFigure, flows: dict[str, list[GradientFlow]]) -> None:
    figure.suptitle("How the gradient changes on its way back through time", fontsize=15, fontweight="bold")
    grid = figure.subplots(3, 3, sharex=True, sharey=True)
    for axes, (name, pair) in zip(grid.flat, flows.items(), strict=True):
        _draw_pair(axes, name, pair)
    for axes in grid[-1]:
        axes.set_xlabel("steps back")
    figure.supylabel("gradient's norm, relative to that at the loss", fontsize=11)
    key: list[Line2D | Patch] = [
        Line2D([], [], color=colour, linewidth=2, label=rf"{size} weights, $\|W_{{hh}}\|$ = {stretch:g}")
        for size, stretch, colour in zip(("small", "large"), STRETCHES, _WEIGHT_COLOURS, strict=True)
    ]
    key.append(Line2D([], [], color="grey", linestyle=":", label="upper bound"))
    key.append(Patch(color=_BAND, label=f"within a factor of {TOLERATED_CHANGE:,.0f}"))
    caption = "× is the factor for each step back"
    figure.legend(handles=key, loc="outside lower center", ncols=4, frameon=False, title=caption)


def _draw_pair(axes: Axes, name: str, pair: list[GradientFlow]) -> None:
    axes.set(yscale="log", xlim=(0, DISTANCE), ylim=(1 / _RANGE, _RANGE), yticks=(1e-10, 1, 1e10))
    axes.set_title(name, fontsize=11, fontweight="bold", pad=20)
    axes.axhspan(1 / TOLERATED_CHANGE, TOLERATED_CHANGE, color=_BAND, linewidth=0)
    # The first line is the wider, so that it still shows where the second covers it.
    for flow, colour, width, centre in zip(pair, _WEIGHT_COLOURS, (4, 1.8), (0.25, 0.75), strict=True):
        axes.plot(flow.norms / flow.norms[0], color=colour, linewidth=width)
        if flow.bound is not None:
            axes.plot(flow.bound / flow.norms[0], color=colour, linestyle=":")
        label = f"{flow.verdict} ×{flow.rate:.2f}"
        axes.text(centre, 1.03, label, color=colour, ha="center", transform=axes.transAxes)


def _draw_training(figure: SubFigure, unclipped: Run, clipped: Run) -> None:
    figure.suptitle("What clipping does", fontsize=15, fontweight="bold")
    losses, norms = figure.subplots(2, 1, sharex=True)
    for run, colour, label in (
        (clipped, _CLIPPED, "with clipping"),
        (unclipped, _UNCLIPPED, "without clipping"),
    ):
        off_the_top = [_RANGE] if run.overflowed else []
        losses.plot(run.losses + off_the_top, color=colour, label=f"{label}: {run}")
        norms.plot(run.norms + off_the_top, color=colour, linewidth=1)
    norms.axhline(MAX_NORM, color="black", linestyle="--", linewidth=1, label=f"clipping limit, {MAX_NORM:g}")
    losses.set_title("a ReLU RNN learns a running sum", fontsize=11)
    losses.set(yscale="log", ylabel="loss", ylim=(2e-3, 1e3))
    norms.set(yscale="log", ylabel="gradient's norm before clipping", ylim=(2e-3, 1e5), xlabel="update")
    figure.legend(handles=losses.get_lines(), loc="outside lower center", frameon=False)
    norms.legend(loc="lower right", frameon=False)
