"""metrics.jsonl, the run's history: one line of JSON per step."""

import json
import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from maskwork.monitoring.record import StepRecord

FILE = "metrics.jsonl"

logger = logging.getLogger(__name__)


def read_history(path: Path) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line with the offset of its end. A crash may leave a last line that is not."""
    with path.open("rb") as file:
        for line in file:
            try:
                values = json.loads(line)
            except (ValueError, RecursionError):
                return
            if not line.endswith(b"\n") or not isinstance(values, dict) or not isinstance(values.get("step"), int):
                return
            yield values, file.tell()


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class JsonlSink:
    """Appends a line per step. While the disk is full, it keeps the lines for later."""

    def __init__(self, run: Path, step: int) -> None:
        """Lines after `step` are dropped: those steps will be done again."""
        path = run / FILE
        path.touch()
        self.end = max((end for values, end in read_history(path) if values["step"] <= step), default=0)
        self.file = path.open("r+b", buffering=0)
        self.unwritten = b""
        self.file.truncate(self.end)

    def record(self, record: StepRecord) -> None:
        values = {key: _finite(value) for key, value in vars(record).items() if value is not None and value != {}}
        behind = bool(self.unwritten)
        self.unwritten += json.dumps(values).encode() + b"\n"
        try:
            self._write()
        except OSError as error:
            if not behind:
                logger.warning("Cannot write %s (%s); keeping its lines until there is room.", FILE, error.strerror)

    def sync(self) -> None:
        """A checkpoint must not get ahead of the lines."""
        self._write()
        os.fsync(self.file.fileno())

    def close(self) -> None:
        self.file.close()

    def _write(self) -> None:
        while self.unwritten:
            count = os.pwrite(self.file.fileno(), self.unwritten, self.end)
            self.end, self.unwritten = self.end + count, self.unwritten[count:]
