"""Drawing the report's charts. Names stay out of the pictures, where matplotlib would read them as markup."""

import base64
import io
import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from maskwork.errors import require
from maskwork.monitoring.curves import Curve

_FEW_POINTS = 30


class Line(NamedTuple):
    """One run's part of a chart, or one layer's."""

    curve: Curve
    colour: str
    phase_starts: Sequence[tuple[int, int]]
    marks: Sequence[tuple[int, int, float]] = ()
    """The step, the tokens and the value of each spike. One without a finite value is marked at the upper edge."""
    has_band: bool = True


def draw_chart(lines: Sequence[Line], from_zero: bool = False, percent: bool = False) -> dict[str, str]:
    """An SVG in base64 for each view, such as "tokens log". `percent` keeps the vertical axis linear in all."""
    matplotlib, figures, ticker = (
        require(name, extra="report", purpose="maskwork report")
        for name in ("matplotlib", "matplotlib.figure", "matplotlib.ticker")
    )
    views = {}
    for (column, unit), scale in product(enumerate(("steps", "tokens")), ("linear", "log")):
        figure = figures.Figure(figsize=(4.4, 2.8))
        axes = figure.add_axes((0.13, 0.16, 0.83, 0.81))
        for line in lines:
            _plot(axes, line, column)
        if scale == "log":
            axes.set_xscale("log", nonpositive="mask")
            if not percent and any(line.curve.highest.value > 0 for line in lines):
                axes.set_yscale("log", nonpositive="mask")
        else:
            axes.set_xlim(left=0)
            axes.set_ylim(bottom=0 if from_zero else None)
            axes.xaxis.set_major_locator(ticker.MaxNLocator(6, integer=True, steps=(1, 2, 5, 10)))
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":
                low, high = axis.get_view_interval()
                # Within one power of ten, there might be no tick at all.
                within = ticker.LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,), numticks=6)
                axis.set_major_locator(within if high > 10 * low else ticker.MaxNLocator(5))
                axis.set_minor_locator(ticker.NullLocator())
            axis.set_major_formatter(lambda number, _: short_number(number))
        axes.set_xlabel(unit)
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        picture = io.BytesIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            figure.savefig(picture, format="svg", metadata={"Date": None})
        views[f"{unit} {scale}"] = base64.b64encode(picture.getvalue()).decode()
    return views


def colours_by_depth(layers: int) -> list[str]:
    """From dark blue for the first layer to yellow for the last."""
    colours = require("matplotlib", extra="report", purpose="maskwork report").colormaps["viridis"]
    return ["#" + bytes(colours(depth, bytes=True)[:3]).hex() for depth in np.linspace(0, 0.95, layers)]


def short_number(number: float) -> str:
    """As counts are written in settings: 20k, 1.5M, 300B."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(number) >= size:
            return f"{number / size:.4g}{suffix}"
    return f"{number:.1e}".replace(".0e", "e").replace("e-0", "e-") if 0 < abs(number) < 0.01 else f"{number:.4g}"


def _plot(axes: Any, line: Line, column: int) -> None:
    bins = line.curve.bins
    sums = np.array([(each.steps, each.tokens, each.values) for each in bins], np.float64)
    means = sums / np.array([[each.count] for each in bins])
    marker = "o" if len(bins) < _FEW_POINTS else None
    axes.plot(means[:, column], means[:, 2], color=line.colour, linewidth=1.2, marker=marker, markersize=3)
    # The band keeps a spike visible that the mean would hide.
    if line.has_band and any(each.count > 1 for each in bins):
        lowest, highest = [each.lowest.value for each in bins], [each.highest.value for each in bins]
        axes.fill_between(means[:, column], lowest, highest, color=line.colour, alpha=0.2, linewidth=0)
    style = {"linestyle": "", "markeredgecolor": line.colour, "markerfacecolor": "none", "clip_on": False}
    if finite := [(mark[column], mark[2]) for mark in line.marks if math.isfinite(mark[2])]:
        axes.plot(*zip(*finite, strict=True), marker="o", markersize=7, gid="spikes", **style)
    if others := [mark[column] for mark in line.marks if not math.isfinite(mark[2])]:
        axes.plot(
            others, [0.98] * len(others), marker="x", transform=axes.get_xaxis_transform(), gid="skipped", **style
        )
    for start in line.phase_starts:
        axes.axvline(start[column], color=line.colour, linewidth=0.8, linestyle=":")
