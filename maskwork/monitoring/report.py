"""One self-contained HTML page that plots and compares runs."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import numpy as np

from maskwork.config import dotted, read_settings
from maskwork.errors import UserError, require
from maskwork.io.history import FILE, read_history

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c6d31")
_CHARTS = {
    "loss": "Training loss",
    "valid_loss": "Held-out loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "speed": "Tokens a second",
}
_PARTS = {
    "scores": "Score",
    "valid_loss_by_set": "Held-out loss on",
    "objective_loss": "Loss of objective",
    "source_loss": "Loss on",
}
_POINTS = 400


@dataclass(frozen=True)
class _Run:
    """What the page shows of one run."""

    name: str
    colour: str
    curves: dict[str, list[tuple[int, float]]]
    summary: dict[str, str]
    settings: dict[str, str]
    phases: dict[int, str]
    """By the step after which it begins, what each later phase changes."""
    last_step: int


def render_report(folders: Sequence[Path]) -> str:
    names = [folder.resolve().name for folder in folders]
    runs = [
        _read(folder, name if names.count(name) == 1 else str(folder), _COLOURS[index % len(_COLOURS)])
        for index, (folder, name) in enumerate(zip(folders, names, strict=True))
    ]
    titles = dict.fromkeys([*_CHARTS.values(), *(title for run in runs for title in run.curves)])
    charts = {title: _chart(title, runs) for title in titles if any(title in run.curves for run in runs)}
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    differing_keys = [key for key in keys if len({run.settings.get(key) for run in runs}) > 1]
    pages = jinja2.Environment(loader=jinja2.PackageLoader("maskwork", "monitoring"), autoescape=True)
    return pages.get_template("report.html").render(runs=runs, charts=charts, keys=keys, differing_keys=differing_keys)


def _read(folder: Path, name: str, colour: str) -> _Run:
    lines = [values for values, _ in read_history(folder / FILE)] if (folder / FILE).is_file() else []
    if not lines:
        raise UserError(f"{folder} is not a run with steps in its {FILE}.")
    curves: dict[str, list[tuple[int, float]]] = {}
    for line in lines:
        line["speed"] = line["tokens"] / line["step_seconds"]
        # The first line also has the figures of step 0.
        for step, prefix in ((0, "first_"), (line["step"], "")):
            points = {title: line.get(prefix + key) for key, title in _CHARTS.items()}
            for key, title in _PARTS.items():
                points |= {f"{title} {part}": value for part, value in line.get(prefix + key, {}).items()}
            for title, value in points.items():
                if value is not None:
                    curves.setdefault(title, []).append((step, value))
    for key in ("valid_loss_by_set", "objective_loss", "source_loss"):
        if len(parts := [title for title in curves if title.startswith(_PARTS[key])]) == 1:
            del curves[parts[0]]  # It repeats the loss.
    held_out = [value for _, value in curves.get("Held-out loss", [])]
    losses = [value for _, value in curves.get("Training loss", [])]
    summary = {
        "Steps": f"{lines[-1]['step']:,}",
        "Tokens": f"{sum(line['tokens'] for line in lines):,}",
        "Loss, last 20 steps": f"{np.mean(losses[-20:]):.3f}" if losses else "",
        "Best held-out loss": f"{min(held_out):.3f}" if held_out else "",
        "Tokens a second": f"{np.median([line['speed'] for line in lines]):,.0f}",
        "Skipped steps": str(sum(bool(line.get("skipped")) for line in lines)),
    }
    stored = dotted(read_settings(folder / "config.yaml")) if (folder / "config.yaml").is_file() else {}
    phases = {
        phase.get("after_step"): ", ".join(f"{key}={value}" for key, value in dotted(phase).items() if "." in key)
        for phase in stored.pop("phases", None) or ()
    }
    settings = {key: str(value) for key, value in stored.items() if value is not None}
    return _Run(name, colour, curves, summary, settings, phases, lines[-1]["step"])


def _chart(title: str, runs: Sequence[_Run]) -> str:
    """One chart, as an SVG in base64. Names stay out of the picture, where matplotlib would read them as markup."""
    figure = require("matplotlib.figure", extra="report", purpose="maskwork report").Figure(
        figsize=(4.4, 2.8), layout="constrained"
    )
    axes = figure.subplots()
    for run in runs:
        if title in run.curves:
            points = np.array(run.curves[title], np.float64)
            groups = np.array_split(points, min(len(points), _POINTS))
            steps, means = np.array([group.mean(0) for group in groups]).T
            marker = "o" if len(points) < 30 else None
            axes.plot(steps, means, color=run.colour, linewidth=1.2, marker=marker, markersize=3)
            # The band keeps a spike visible that the mean would hide.
            lowest, highest = np.array([(group[:, 1].min(), group[:, 1].max()) for group in groups]).T
            axes.fill_between(steps, lowest, highest, color=run.colour, alpha=0.2, linewidth=0)
            for start in run.phases:
                if start < run.last_step:
                    axes.axvline(start + 0.5, color=run.colour, linewidth=0.8, linestyle=":")
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    return base64.b64encode(picture.getvalue()).decode()
