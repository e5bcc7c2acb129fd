"""metrics.jsonl, the run's history: one line of JSON per step."""

import json
import math
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from maskwork.io.files import Appender, make_durable
from maskwork.monitoring.record import StepRecord
from maskwork.runs.history import end_of_step
from maskwork.runs.layout import RunFiles


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def line_of(record: StepRecord) -> dict[str, Any]:
    return {key: _finite(value) for key, value in vars(record).items() if value is not None and value != {}}


class JsonlSink:
    """Appends a line per step. While the disk is full, it keeps the lines for later."""

    def __init__(self, run: Path, step: int) -> None:
        files = RunFiles(run)
        self.history, self.dropped = Appender(files.history), Appender(files.dropped_history)
        self._resumed_after: int | None = step
        """Until the file has been cut back to this step."""
        with suppress(OSError):  # The first step reports it.
            self._write()

    def record(self, record: StepRecord) -> None:
        self.history.unwritten += json.dumps(line_of(record)).encode() + b"\n"
        self._write()

    def sync(self) -> None:
        """Called before a checkpoint is committed, so that a resume finds a line for each of its steps."""
        self._write()
        make_durable(self.history.path)

    def close(self) -> None:
        with closing(self.history), closing(self.dropped):
            self._write()

    def _write(self) -> None:
        if self._resumed_after is not None:
            self._cut_back(self._resumed_after)
            self._resumed_after = None
        self.history.write()
        with suppress(OSError):
            self.dropped.write()

    def _cut_back(self, step: int) -> None:
        """What follows the line of `step` moves to another file, because those steps will be done again."""
        self.history.path.touch()
        end = end_of_step(self.history.path, step)
        with self.history.path.open("r+b") as file:
            file.seek(max(0, end - 1))
            is_unended = end and file.read(1) != b"\n"  # An editor may have left the last line so.
            if (later := file.read()).strip():
                self.dropped.unwritten[:] = later.rstrip(b"\n") + b"\n"
                with suppress(OSError):  # On a full disk they wait in memory, and leave their room to the new lines.
                    self.dropped.write()
            file.truncate(end)
        if is_unended:
            self.history.unwritten[:0] = b"\n"
