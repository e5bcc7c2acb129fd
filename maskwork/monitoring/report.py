"""One self-contained HTML page that plots and compares runs."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import jinja2

from maskwork.config import dotted
from maskwork.errors import UserError
from maskwork.io.storage import redact_url
from maskwork.monitoring.charts import Line, draw_chart
from maskwork.monitoring.curves import Curve, History, Key
from maskwork.runs.layout import RunFiles
from maskwork.runs.run import Run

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


def render_report(folders: Sequence[Path]) -> str:
    names = [folder.resolve().name for folder in folders]
    runs = [
        _read(folder, name if names.count(name) == 1 else str(folder), _COLOURS[index % len(_COLOURS)])
        for index, (folder, name) in enumerate(zip(folders, names, strict=True))
    ]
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
    }
    stored = dotted(run.settings() or {})
    phases = {
        phase.get("after_step"): ", ".join(
            redact_url(f"{key}={value}") for key, value in dotted(phase).items() if "." in key
        )
        for phase in stored.pop("phases", None) or ()
    }
    settings = {key: redact_url(str(value)) for key, value in stored.items() if value is not None}
    return _Run(name, colour, history, curves, summary, redact_url(error) or None, settings, phases)


def _title(key: Key) -> str:
    return f"{_TITLES[key[0]]} {key[1]}".strip()


def _chart(key: Key, runs: Sequence[_Run]) -> dict[str, str]:
    lines = [Line(run.curves[key], run.colour, run.history.phase_starts) for run in runs if key in run.curves]
    return draw_chart(lines, from_zero=key[0] in ("grad_norm", "lr", "speed"), percent=key[0] == "scores")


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
