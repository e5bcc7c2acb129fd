"""One self-contained HTML page that plots and compares runs."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from heapq import nlargest
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import jinja2
import numpy as np

from maskwork.config import dotted
from maskwork.errors import UserError
from maskwork.io.storage import redact_url
from maskwork.monitoring.batch_log import highest_losses
from maskwork.monitoring.charts import Line, colours_by_depth, draw_chart, short_number
from maskwork.monitoring.curves import BY_LAYER, Curve, History, Key
from maskwork.monitoring.rollback import Advice, Rollbacks
from maskwork.monitoring.spikes import LONGEST, HardRows, Spike, hard_rows
from maskwork.runs.layout import RunFiles
from maskwork.runs.run import Run

logger = logging.getLogger(__name__)

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c6d31")
# In the order of the page.
_TITLES = {
    "loss": "Training loss",
    "valid_loss": "Held-out loss",
    "scores": "Score",
    "valid_loss_by_set": "Held-out loss on",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "speed": "Tokens a second",
    "loss_terms": "Loss term",
    "objective_loss": "Loss of objective",
    "source_loss": "Loss on",
}
_VALIDATION = ("valid_loss", "scores", "valid_loss_by_set")
_MOST_PARTS = 12
"""Charts of one kind, such as sources. The rest go in a table."""
_MOST_LAYERS = 16
"""Lines in a chart. A table has every layer."""
_MOST_SPIKES, _MOST_SPIKES_LOGGED, _MOST_HARD_ROWS = 100, 3, 10
"""Of a run with more, the highest are listed."""


class _ListedSpike(NamedTuple):
    spike: Spike
    title: str
    advice: Advice | None
    """None for fine-tuning, and for a history without its run."""


class _LayerChart(NamedTuple):
    title: str
    views: dict[str, str]
    colours: dict[str, str]
    """Of the layers that are drawn."""


@dataclass(frozen=True)
class _Run:
    """What the page shows of one run."""

    name: str
    colour: str
    history: History
    curves: dict[Key, Curve]
    summary: dict[str, str]
    error: str | None
    settings: dict[str, str]
    phases: dict[int, str]
    """By the step after which it begins, what each later phase changes."""
    spikes: list[_ListedSpike]
    hard_rows: list[HardRows]


def render_report(folders: Sequence[Path]) -> str:
    names = [folder.resolve().name for folder in folders]
    runs = [
        _read(folder, name if names.count(name) == 1 else str(folder), _COLOURS[index % len(_COLOURS)])
        for index, (folder, name) in enumerate(zip(folders, names, strict=True))
    ]
    for run in runs:
        _log_spikes(run)
    found = dict.fromkeys(key for run in runs for key in run.curves)
    by_kind = [[key for key in found if key[0] == kind] for kind in _TITLES]
    charted = [key for keys in by_kind for key in keys[:_MOST_PARTS]]
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    pages = jinja2.Environment(loader=jinja2.PackageLoader("maskwork", "monitoring"), autoescape=True)
    return pages.get_template("report.html").render(
        runs=runs,
        charts={_title(key): _chart(key, runs) for key in charted},
        validation=_rows([key for key in charted if key[0] in _VALIDATION], runs),
        uncharted=_rows([key for keys in by_kind for key in keys[_MOST_PARTS:]], runs),
        layers=[(run, *_layers(run)) for run in runs if any(kind in BY_LAYER for kind, _ in run.history.curves)],
        keys=keys,
        differing_keys=[key for key in keys if len({run.settings.get(key) for run in runs}) > 1],
    )


def _read(folder: Path, name: str, colour: str) -> _Run:
    run, lines = Run(folder), RunFiles(folder).history
    history = History(lines) if lines.is_file() else None
    if not (history and history.curves):
        raise UserError(f"{folder} is not a run with steps in its {lines.name}.")
    # A lone set, objective or source only repeats the loss.
    parts = Counter(kind for kind, _ in history.curves)
    curves = {
        key: curve for key, curve in history.curves.items() if not key[1] or parts[key[0]] > 1 or key[0] == "scores"
    }
    status = None
    with suppress(UserError):  # A copy of the history alone can still be plotted.
        status = run.status()
    steps, error = (status.steps or 0, status.error or "") if status else (0, "")
    held_out, speed = curves.get(("valid_loss", "")), curves.get(("speed", ""))
    summary = {
        "State": status.state if status else "unknown",
        "Steps": f"{history.step:,}" + (f" of {steps:,}" if steps > history.step else ""),
        "Tokens": f"{history.tokens:,}",
        "Loss, last 20 steps": f"{fmean(history.recent_losses):.3f}" if history.recent_losses else "",
        "Best held-out loss": f"{held_out.lowest.value:.3f}" if held_out else "",
        "Tokens a second": f"{speed.median:,.0f}" if speed else "",
        "Skipped steps": f"{history.skipped:,}",
        "Spikes": f"{len(history.spikes):,}",
    }
    values = run.settings() or {}
    stored, is_running = dotted(values), bool(status and status.state == "running")
    rollbacks = Rollbacks(folder, values, is_running) if values and not values.get("task") else None
    spikes = [
        _ListedSpike(spike, _described(spike), rollbacks.advice(spike, history.step) if rollbacks else None)
        for spike in _highest(history.spikes, _MOST_SPIKES)
    ]
    phases = {
        phase.get("after_step"): ", ".join(
            redact_url(f"{key}={value}") for key, value in dotted(phase).items() if "." in key
        )
        for phase in stored.pop("phases", None) or ()
    }
    settings = {key: redact_url(str(value)) for key, value in stored.items() if value is not None}
    hardest = sorted(nlargest(_MOST_HARD_ROWS, hard_rows(highest_losses(folder)), lambda rows: rows.loss - rows.usual))
    return _Run(name, colour, history, curves, summary, redact_url(error) or None, settings, phases, spikes, hardest)


def _highest(spikes: Sequence[Spike], count: int) -> list[Spike]:
    """In the order of their steps."""
    return sorted(sorted(spikes, key=lambda spike: -spike.height)[:count], key=lambda spike: spike.first)


def _described(spike: Spike) -> str:
    events = []
    for name, peak in spike.peaks.items():
        figure = "the loss" if name == "loss" else "the gradient norm"
        if math.isfinite(peak.value) and peak.usual is not None:
            events.append(f"{figure} rose from {peak.usual:.4g} to {peak.value:.4g}")
        else:
            events.append(f"{figure} was not finite")
    if count := len(spike.skipped):
        events.append("the update was skipped" if spike.first == spike.last else f"updates skipped: {count:,}")
    if spike.last - spike.first + 1 >= LONGEST:
        events.append("it had not come back by then")
    steps = f"Step {spike.first:,}" if spike.first == spike.last else f"Steps {spike.first:,} to {spike.last:,}"
    return f"{steps}: {'; '.join(events)}."


def _log_spikes(run: _Run) -> None:
    shown = _highest([each.spike for each in run.spikes], _MOST_SPIKES_LOGGED)
    for spike, title, advice in run.spikes:
        if spike in shown:
            lines = ("To see its rows:", advice.show, "To go on without it:", advice.roll_back) if advice else ()
            logger.info("\n".join((f"{run.name} has a spike. {title}", *lines, *(advice.notes if advice else ()))))
    if more := len(run.history.spikes) - len(shown):
        logger.info("%s has %d more. See the page.", run.name, more)


def _title(key: Key) -> str:
    return f"{_TITLES[key[0]]} {key[1]}".strip()


def _chart(key: Key, runs: Sequence[_Run]) -> dict[str, str]:
    lines = [
        Line(run.curves[key], run.colour, run.history.phase_starts, _marks(key, run.history.spikes))
        for run in runs
        if key in run.curves
    ]
    return draw_chart(lines, from_zero=key[0] in ("grad_norm", "lr", "speed"), percent=key[0] == "scores")


def _marks(key: Key, spikes: Sequence[Spike]) -> list[tuple[int, int, float]]:
    """The charts of the loss and of the gradient norm each mark their own peaks, and both mark skipped steps."""
    peaks = (spike.peaks[key[0]] for spike in spikes if key[0] in spike.peaks)
    skipped = (each for spike in spikes for each in spike.skipped if key[0] in ("loss", "grad_norm"))
    return [*((peak.step, peak.tokens, peak.value) for peak in peaks), *((*each, math.inf) for each in skipped)]


def _layers(run: _Run) -> tuple[list[_LayerChart], dict[str, dict[str, tuple[str, str, int]]]]:
    """A chart for each figure by layer; and by layer and title, the last value and the highest, with its step."""
    charts, table = [], dict[str, dict[str, tuple[str, str, int]]]()
    for kind, title in BY_LAYER.items():
        if not (curves := {layer: curve for (name, layer), curve in run.history.curves.items() if name == kind}):
            continue
        colours = dict(zip(curves, colours_by_depth(len(curves)), strict=True))
        spaced = {list(curves)[round(index)] for index in np.linspace(0, len(curves) - 1, _MOST_LAYERS)}
        spaced.add(max(curves, key=lambda layer: curves[layer].highest.value))
        drawn = {layer: colour for layer, colour in colours.items() if layer in spaced}
        lines = [
            Line(curves[layer], colour, run.history.phase_starts, has_band=False) for layer, colour in drawn.items()
        ]
        charts.append(_LayerChart(title, draw_chart(lines, from_zero=True), drawn))
        for layer, curve in curves.items():
            highest, step = curve.highest
            table.setdefault(layer, {})[title] = short_number(curve.last.value), short_number(highest), step
    return charts, table


def _rows(keys: Sequence[Key], runs: Sequence[_Run]) -> list[tuple[str, _Run, list[tuple[str, str]]]]:
    """For each figure and run: its first, best and last value, each with its step."""
    rows = []
    for key in keys:
        for run in runs:
            if curve := run.curves.get(key):
                best, digits = (curve.highest, 2) if key[0] == "scores" else (curve.lowest, 3)
                cells = [(f"{value:.{digits}f}", f"{step:,}") for value, step in (curve.first, best, curve.last)]
                rows.append((_title(key), run, cells))
    return rows
