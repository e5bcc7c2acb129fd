"""Judging the lines of a run's metrics.jsonl."""

import json
import math
import statistics
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks.gpu_check.checks import CheckFailed, Figures

History = list[dict[str, Any]]

# Relative. Two right runs in 16 bits differ by rounding, which the updates then magnify.
TOLERANCES = {"loss": 0.01, "valid_loss": 0.01, "grad_norm": 0.1}


def read_history(run: Path) -> History:
    """The whole lines so far."""
    path = run / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def tokens_per_second(history: History, steps: int) -> float:
    """Over the last steps, by the median time from one step's end to the next."""
    seconds = statistics.median(now["time"] - before["time"] for before, now in pairwise(history[-steps - 1 :]))
    return statistics.mean(line["tokens"] for line in history[-steps:]) / seconds


def require_sound(history: History, steps: int) -> None:
    """Every step is there and was applied, and its numbers are finite."""
    if [line["step"] for line in history] != list(range(1, steps + 1)):
        raise CheckFailed(f"The run should have recorded steps 1 to {steps}, but has {len(history)} lines.")
    for line in history:
        require_applied(line)


def require_applied(line: dict[str, Any]) -> None:
    if line.get("skipped"):
        raise CheckFailed(f"Step {line['step']} was skipped.")
    for field in TOLERANCES:
        value = line.get(field, 0)
        if value is None or not math.isfinite(value):
            raise CheckFailed(f"The {field} of step {line['step']} is not finite.")


def require_learning(history: History) -> None:
    """The loss on held-out text, always of the same rows, fell. Two runs that learn nothing would agree too."""
    first, *_, last = (line.get("valid_text_loss", line["valid_loss"]) for line in history if "valid_loss" in line)
    if not last < first:
        raise CheckFailed(f"The held-out loss did not fall: it went from {first} to {last}.")


def compare(history: History, reference: History, fields: tuple[str, ...] = tuple(TOLERANCES)) -> Figures:
    """The largest relative difference in each field, which must be within its tolerance."""
    figures: Figures = {}
    for field in fields:
        pairs = [(line[field], other[field]) for line, other in zip(history, reference, strict=True) if field in other]
        differences = [abs(got - expected) / expected for got, expected in pairs]
        if not differences or not all(difference <= TOLERANCES[field] for difference in differences):
            raise CheckFailed(f"The {field} is not within {TOLERANCES[field]:.0%} of the reference's: {pairs}")
        figures[f"{field}_difference"] = max(differences)
    return figures | {"losses": [line["loss"] for line in history]}
