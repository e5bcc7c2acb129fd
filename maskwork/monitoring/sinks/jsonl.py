"""metrics.jsonl, the run's history: one line of JSON per step."""

import json
import math
import os
from pathlib import Path
from typing import Any

from maskwork.io.history import FILE, end_of_step
from maskwork.monitoring.record import StepRecord

DROPPED = "metrics.dropped.jsonl"


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def line_of(record: StepRecord) -> dict[str, Any]:
    return {key: _finite(value) for key, value in vars(record).items() if value is not None and value != {}}


class JsonlSink:
    """Appends a line per step. While the disk is full, it keeps the lines for later."""

    def __init__(self, run: Path, step: int) -> None:
        """What follows the line of `step` moves to another file, because those steps will be done again."""
        path = run / FILE
        path.touch()
        self.end = end_of_step(path, step)
        with path.open("r+b") as file:
            file.seek(max(0, self.end - 1))
            # An editor may have left the last line without its end.
            self.unwritten = b"\n" if self.end and file.read(1) != b"\n" else b""
            if (later := file.read()).strip():
                with (run / DROPPED).open("ab") as dropped:
                    dropped.write(later.rstrip(b"\n") + b"\n")
            file.truncate(self.end)
        self.file = path.open("r+b", buffering=0)

    def record(self, record: StepRecord) -> None:
        self.unwritten += json.dumps(line_of(record)).encode() + b"\n"
        self._write()

    def sync(self) -> None:
        """Called before a checkpoint is committed, so that a resume finds a line for each of its steps."""
        self._write()
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()

    def _write(self) -> None:
        while self.unwritten:
            count = os.pwrite(self.file.fileno(), self.unwritten, self.end)
            self.end, self.unwritten = self.end + count, self.unwritten[count:]
