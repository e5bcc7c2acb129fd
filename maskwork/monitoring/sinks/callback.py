"""A function of the user's as a place for each step's record."""

from collections.abc import Callable
from typing import Any

from maskwork.monitoring.record import StepRecord
from maskwork.monitoring.sinks.jsonl import line_of

OnStep = Callable[[dict[str, Any]], object]
"""It gets the step's line of metrics.jsonl."""


class CallbackSink:
    def __init__(self, on_step: OnStep) -> None:
        self.on_step = on_step

    def record(self, record: StepRecord) -> None:
        self.on_step(line_of(record))

    def close(self) -> None:
        pass
