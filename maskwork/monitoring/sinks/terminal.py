"""A progress bar on a terminal, and plain lines in a log."""

import logging
import sys
import time
from collections import deque
from datetime import timedelta
from statistics import median_low

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from maskwork.monitoring.record import StepRecord

logger = logging.getLogger(__name__)


class Terminal:
    def __init__(self, first: int, last: int, log_every: float) -> None:
        self.last, self.log_every = last, log_every
        self.logged_at = -float("inf")
        self.recent_seconds = deque[float](maxlen=20)
        self.bar: Progress | None = None
        if sys.stderr.isatty():
            columns = (
                TextColumn("step"),
                MofNCompleteColumn(),
                BarColumn(),
                TextColumn("{task.description}", markup=False),
            )
            self.bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False)
            self.task = self.bar.add_task("", total=last, completed=first)
            self.bar.start()

    def record(self, record: StepRecord) -> None:
        self.recent_seconds.append(record.step_seconds)
        seconds = median_low(self.recent_seconds)  # A mean would carry the slow first step for long.
        left = timedelta(seconds=round((self.last - record.step) * seconds))
        status = f"loss {record.loss:.3f}  {record.tokens / seconds:,.0f} tokens/s  {left} left"
        if self.bar:
            self.bar.update(self.task, completed=record.step, description=status)
        elif time.monotonic() - self.logged_at >= self.log_every or record.step == self.last:
            self.logged_at = time.monotonic()
            logger.info("step %d/%d  %s", record.step, self.last, status)
        if record.skipped:
            logger.warning("Step %d was skipped: its gradient norm is %.4g.", record.step, record.grad_norm)
        results = ({} if record.valid_loss is None else {"held-out loss": record.valid_loss}) | record.scores
        if results:
            logger.info("step %d  %s", record.step, "  ".join(f"{name} {value:.3f}" for name, value in results.items()))

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
