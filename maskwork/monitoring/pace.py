"""How fast a run goes, and how long it has left."""

from collections import deque
from collections.abc import Sequence
from statistics import median_low

from maskwork.config import Config
from maskwork.config.phases import Phase, steps_worth_left
from maskwork.monitoring.record import StepRecord


class Pace:
    """The median time of a phase's last steps. A mean would carry the slow first step for long."""

    def __init__(self, phases: Sequence[Phase[Config]]) -> None:
        self._phases, self._recent = phases, deque[float](maxlen=20)
        self.phase = 0
        """That of the latest step."""

    def add(self, record: StepRecord) -> tuple[float, float]:
        """The seconds that a step takes, and that the rest of the run will, now that this one is done."""
        if record.phase != self.phase:
            self.phase = record.phase
            self._recent.clear()
        self._recent.append(record.step_seconds)
        seconds = median_low(self._recent)
        return seconds, steps_worth_left(self._phases, record.step) * seconds
