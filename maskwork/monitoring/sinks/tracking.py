"""Feeding an experiment tracker from metrics.jsonl, in a thread. The trackers themselves are in `trackers.py`.

The history is the queue. So a slow or absent server costs neither time nor memory, and gets what it missed later.
"""

import logging
import secrets
import threading
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from maskwork.io.files import write_atomically
from maskwork.io.storage import redact_url
from maskwork.monitoring.record import StepRecord
from maskwork.runs.history import read_history
from maskwork.runs.layout import RunFiles
from maskwork.runs.status import Status

CLOSING_SECONDS = 30.0
"""How long the end of a job waits for a tracker."""
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 2.0, 120.0
_LINES_AT_ONCE = 200

logger = logging.getLogger(__name__)


class Point(NamedTuple):
    """The figures of one step."""

    step: int
    time: float | None
    values: dict[str, float]


class Tracker(Protocol):
    """A service that keeps runs. All three methods are called from one thread, and may block or raise."""

    def open(self, run_id: str) -> int | None:
        """Make the tracked run, or resume it. Returns the first step that it lacks, if it can tell."""

    def send(self, points: list[Point]) -> None: ...

    def finish(self, state: str) -> None:
        """`state` is that of status.json."""


def tracker_id(run: Path) -> str:
    """The name by which trackers know this run, however often it is started and wherever its folder moves."""
    path = RunFiles(run).tracker_id
    if not (path.is_file() and path.read_text().strip()):
        write_atomically(path, secrets.token_hex(8) + "\n")
    return path.read_text().strip()


def points_of(line: Mapping[str, Any]) -> list[Point]:
    """A line of the history, with names such as `source_loss/news`. The first line has step 0's figures too."""
    before: dict[str, float] = {}
    after: dict[str, float] = {}
    for key, value in line.items():
        values, name = before if key.startswith("first_") else after, key.removeprefix("first_")
        parts = {f"{name}/{part}": each for part, each in value.items()} if isinstance(value, dict) else {name: value}
        values |= {part: float(each) for part, each in parts.items() if isinstance(each, int | float)}
    time = after.pop("time", None)
    del after["step"]
    after["tokens_per_second"] = line["tokens"] / line["step_seconds"]
    return [*([Point(0, time, before)] if before else []), Point(line["step"], time, after)]


class TrackerSink:
    """Sends each step once. It must be made after the history has been cut back to `step`, where the job starts."""

    def __init__(self, name: str, tracker: Tracker, run: Path, step: int) -> None:
        self.name, self.tracker, self.run, self.run_id = name, tracker, run, tracker_id(run)
        self._history = RunFiles(run).history
        self._next_step, self._offset = step + 1 if step else 0, 0
        self._opened = self._finished = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._feed, name=name, daemon=True)
        self._thread.start()

    def record(self, record: StepRecord) -> None:
        """The thread finds the step in the history."""

    def close(self) -> None:
        self._closing.set()
        self._thread.join(CLOSING_SECONDS)
        if not self._finished:
            logger.warning(
                f"{self.name} may lack the last steps. They are in {self._history.name}, and a later start sends them."
            )

    def _feed(self) -> None:
        pause, last_try = _PAUSE_SECONDS, False
        while not last_try:
            last_try = self._closing.is_set()
            try:
                self._catch_up()
                if last_try:
                    self.tracker.finish(self._state())
                    self._finished = True
                pause = _PAUSE_SECONDS
            except Exception as error:
                if pause == _PAUSE_SECONDS:  # Once for each outage.
                    problem = redact_url(str(error)) or type(error).__name__
                    logger.warning("Cannot write to %s (%s). Training continues.", self.name, problem)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._closing.wait(pause)

    def _catch_up(self) -> None:
        if not self._opened:
            lacking = self.tracker.open(self.run_id)
            self._next_step, self._opened = self._next_step if lacking is None else lacking, True
        lines = read_history(self._history, start=self._offset)
        while batch := list(islice(lines, _LINES_AT_ONCE)):
            if points := [point for line, _ in batch for point in points_of(line) if point.step >= self._next_step]:
                self.tracker.send(points)
                self._next_step = points[-1].step + 1
            self._offset = batch[-1][1]

    def _state(self) -> str:
        status = Status.read(self.run)
        return status.state if status else "failed"
