"""Each step's figures, for the person who watches the terminal or the log."""

import logging
from collections import deque
from collections.abc import Sequence
from datetime import timedelta
from statistics import median_low

from maskwork.config import Config
from maskwork.config.phases import Phase, steps_worth_left
from maskwork.monitoring.progress import ProgressDisplay
from maskwork.monitoring.record import StepRecord

logger = logging.getLogger(__name__)


def results_line(loss: float | None, by_set: dict[str, float], scores: dict[str, float], digits: int = 3) -> str:
    """A validation's figures. A lone set would only repeat the loss, and very many would drown it."""
    results = ({} if loss is None else {"held-out loss": loss}) | (by_set if 1 < len(by_set) <= 8 else {}) | scores
    return "  ".join(f"{name} {value:.{digits}f}" for name, value in results.items())


class TerminalSink:
    """Shows the loss, the speed and the time left, and logs each validation and each skipped step."""

    def __init__(self, phases: Sequence[Phase[Config]]) -> None:
        config = phases[0].config
        self.steps, self.phases = config.train.steps, phases
        self.display = ProgressDisplay("step", self.steps, config.monitoring.log_every)
        self.recent_seconds = deque[float](maxlen=20)
        self.phase = 0

    def record(self, record: StepRecord) -> None:
        if record.phase != self.phase:
            self.phase = record.phase
            self.recent_seconds.clear()
        first_or_last = not self.recent_seconds or record.step == self.steps
        self.recent_seconds.append(record.step_seconds)
        seconds = median_low(self.recent_seconds)  # A mean would carry the slow first step for long.
        left = timedelta(seconds=round(steps_worth_left(self.phases, record.step) * seconds))
        speed = f"{record.tokens / seconds:,.0f} tokens/s  {left} left"
        self.display.update(record.step, f"{record.step}/{self.steps}  loss {record.loss:.3f}  {speed}", first_or_last)
        if record.skipped:
            logger.warning("Step %d was skipped: its gradient norm is %.4g.", record.step, record.grad_norm)
        if line := results_line(record.valid_loss, record.valid_loss_by_set, record.scores):
            logger.info("step %d  %s", record.step, line)

    def close(self) -> None:
        self.display.close()
