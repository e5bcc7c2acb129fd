"""Showing how far some work has come: a bar on a terminal, and plain lines in a log."""

import logging
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

logger = logging.getLogger(__name__)


class ProgressDisplay:
    """The one progress display. It writes to standard error; close it when the work ends."""

    def __init__(self, title: str, total: int, log_every: float = 10, shown: bool = True) -> None:
        self.title, self.total, self.log_every, self.shown = title, total, log_every, shown
        self._done = 0
        self._logged_at = time.monotonic()
        columns = (TextColumn("{task.description}", markup=False), BarColumn())
        self._bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False)
        self._task = self._bar.add_task(title, total=total)
        if shown and sys.stderr.isatty():
            self._bar.start()

    def advance(self, amount: int) -> None:
        """Count some more work as done, and show the percentage."""
        self.update(self._done + amount, f"{(self._done + amount) / max(1, self.total):.0%}")

    def update(self, done: int, status: str, always_log: bool = False) -> None:
        self._done = done
        if self._bar.live.is_started:
            self._bar.update(self._task, completed=done, description=f"{self.title} {status}")
        elif self.shown and (always_log or time.monotonic() - self._logged_at >= self.log_every):
            self._logged_at = time.monotonic()
            logger.info("%s %s", self.title, status)

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
