"""Each step's figures, for the person who watches the terminal or the log."""

import logging
from collections import deque
from datetime import timedelta
from statistics import median_low

from maskwork.monitoring.progress import ProgressDisplay
from maskwork.monitoring.record import StepRecord

logger = logging.getLogger(__name__)


class TerminalSink:
    """Shows the loss, the speed and the time left, and logs each validation and each skipped step."""

    def __init__(self, steps: int, log_every: float) -> None:
        self.steps = steps
        self.display = ProgressDisplay("step", steps, log_every)
        self.recent_seconds = deque[float](maxlen=20)

    def record(self, record: StepRecord) -> None:
        first_or_last = not self.recent_seconds or record.step == self.steps
        self.recent_seconds.append(record.step_seconds)
        seconds = median_low(self.recent_seconds)  # A mean would carry the slow first step for long.
        left = timedelta(seconds=round((self.steps - record.step) * seconds))
        speed = f"{record.tokens / seconds:,.0f} tokens/s  {left} left"
        self.display.update(record.step, f"{record.step}/{self.steps}  loss {record.loss:.3f}  {speed}", first_or_last)
        if record.skipped:
            logger.warning("Step %d was skipped: its gradient norm is %.4g.", record.step, record.grad_norm)
        results = ({} if record.valid_loss is None else {"held-out loss": record.valid_loss}) | record.scores
        if results:
            logger.info("step %d  %s", record.step, "  ".join(f"{name} {value:.3f}" for name, value in results.items()))

    def close(self) -> None:
        self.display.close()
