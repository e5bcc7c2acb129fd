"""One self-contained HTML page that plots and compares runs."""

import base64
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from maskwork.config import read_settings
from maskwork.errors import UserError, require
from maskwork.monitoring.sinks.jsonl import FILE, read_history

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#444444", "#8c6d31")
_CHARTS = {
    "loss": "Training loss",
    "valid_loss": "Held-out loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "speed": "Tokens a second",
}
_PARTS = {"scores": "Score", "objective_loss": "Loss of objective", "source_loss": "Loss on"}
_POINTS = 400
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 1180px; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse } td, th { padding: .3em .9em; border-bottom: 1px solid #ddd; text-align: right }
td:first-child, th:first-child { text-align: left }
i { display: inline-block; width: .8em; height: .8em; margin-right: .5em }
section { display: grid; grid-template-columns: repeat(auto-fill, minmax(340px, 1fr)); gap: 1.2em; margin: 1.5em 0 }
figure { margin: 0 } figcaption { font-weight: 600; overflow-wrap: anywhere }
img { width: 100% } summary { margin: 1em 0; cursor: pointer }
"""


@dataclass(frozen=True)
class _Run:
    name: str
    colour: str
    curves: dict[str, list[tuple[int, float]]]
    summary: dict[str, str]
    settings: dict[str, str]


def render_report(folders: Sequence[Path]) -> str:
    names = [folder.resolve().name for folder in folders]
    runs = [
        _read(folder, name if names.count(name) == 1 else str(folder), _COLOURS[index % len(_COLOURS)])
        for index, (folder, name) in enumerate(zip(folders, names, strict=True))
    ]
    headings = [f'<i style="background:{run.colour}"></i>{escape(run.name)}' for run in runs]
    summary = _table(
        ["Run", *runs[0].summary],
        [[heading, *run.summary.values()] for heading, run in zip(headings, runs, strict=True)],
    )
    titles = dict.fromkeys([*_CHARTS.values(), *(title for run in runs for title in run.curves)])
    charts = "".join(_chart(title, runs) for title in titles if any(title in run.curves for run in runs))
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    rows = [[escape(key), *(escape(run.settings.get(key, "")) for run in runs)] for key in keys]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>maskwork report</title><style>{_STYLE}</style>"
        f"<h1>maskwork report</h1>{summary}<section>{charts}</section>"
        + (f"<h2>Settings that differ</h2>{_table(['Key', *headings], differing)}" if differing else "")
        + f"<details><summary>All settings</summary>{_table(['Key', *headings], rows)}</details></html>"
    )


def _read(folder: Path, name: str, colour: str) -> _Run:
    lines = [values for values, _ in read_history(folder / FILE)] if (folder / FILE).is_file() else []
    if not lines:
        raise UserError(f"{folder} is not a run with steps in its {FILE}.")
    curves: dict[str, list[tuple[int, float]]] = {}
    for line in lines:
        line["speed"] = line["tokens"] / line["step_seconds"]
        points = {title: line.get(key) for key, title in _CHARTS.items()}
        points |= {
            f"{title} {part}": value for key, title in _PARTS.items() for part, value in line.get(key, {}).items()
        }
        for title, value in points.items():
            if value is not None:
                curves.setdefault(title, []).append((line["step"], value))
    for key in ("objective_loss", "source_loss"):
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
    settings = dict(_flat(read_settings(folder / "config.yaml"))) if (folder / "config.yaml").is_file() else {}
    return _Run(name, colour, curves, summary, settings)


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", str(value)


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{''.join(f'<th>{heading}</th>' for heading in headings)}</tr>{body}</table>"


def _chart(title: str, runs: Sequence[_Run]) -> str:
    """Names stay out of the picture, where matplotlib would read them as markup."""
    figure = require("matplotlib.figure", extra="report", purpose="maskwork report").Figure(
        figsize=(4.4, 2.8), layout="constrained"
    )
    axes = figure.subplots()
    for run in runs:
        if title in run.curves:
            points = np.array(run.curves[title], np.float64)
            groups = np.array_split(points, min(len(points), _POINTS))
            steps, means = np.array([group.mean(0) for group in groups]).T
            axes.plot(
                steps, means, color=run.colour, linewidth=1.2, marker="o" if len(points) < 30 else None, markersize=3
            )
            # The band keeps a spike visible that the mean would hide.
            axes.fill_between(
                steps,
                *np.array([(group[:, 1].min(), group[:, 1].max()) for group in groups]).T,
                color=run.colour,
                alpha=0.2,
                linewidth=0,
            )
    axes.set_xlabel("step")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format="svg", metadata={"Date": None})
    source = base64.b64encode(picture.getvalue()).decode()
    image = f'<img alt="{escape(title)} by step" src="data:image/svg+xml;base64,{source}">'
    return f"<figure><figcaption>{escape(title)}</figcaption>{image}</figure>"
