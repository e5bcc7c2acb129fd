"""Each step's figures, for the person who watches the terminal or the log."""

import logging
from collections.abc import Sequence
from datetime import timedelta

from maskwork.config import Config
from maskwork.config.phases import Phase
from maskwork.monitoring.pace import Pace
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
        self.steps, self.pace = config.train.steps, Pace(phases)
        self.display = ProgressDisplay("step", self.steps, config.monitoring.log_every)

    def record(self, record: StepRecord) -> None:
        first_or_last = record.phase != self.pace.phase or record.step == self.steps
        seconds, left = self.pace.add(record)
        speed = f"{record.tokens / seconds:,.0f} tokens/s  {timedelta(seconds=round(left))} left"
        self.display.update(record.step, f"{record.step}/{self.steps}  loss {record.loss:.3f}  {speed}", first_or_last)
        if record.skipped:
            logger.warning("Step %d was skipped: its gradient norm is %.4g.", record.step, record.grad_norm)
        if line := results_line(record.valid_loss, record.valid_loss_by_set, record.scores):
            logger.info("step %d  %s", record.step, line)

    def close(self) -> None:
        self.display.close()
