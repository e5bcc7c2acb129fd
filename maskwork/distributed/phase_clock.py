"""Where a rank's time goes. Other threads read it, also while the rank hangs."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Phase = Literal["starting", "data", "compute", "waiting", "optimizer", "validation", "checkpoint", "other"]
PHASES: tuple[Phase, ...] = get_args(Phase)


class PhaseClock:
    def __init__(self) -> None:
        self.current: Phase = "starting"
        self.changed_at = time.monotonic()
        self.device_seconds: float | None = None
        """On a GPU, the forward passes as timed by the device; the host cannot tell its work from its waits."""
        self._spent = dict.fromkeys(PHASES, 0.0)
        self._lock = threading.Lock()

    def enter(self, phase: Phase) -> None:
        with self._lock:
            now = time.monotonic()
            self._spent[self.current] += now - self.changed_at
            self.current, self.changed_at = phase, now

    def beat(self) -> None:
        """A sign of life within a long phase."""
        self.enter(self.current)

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        """Inner phases interrupt outer ones; but all of a validation counts as that, bar the waiting."""
        outer = self.current
        self.enter(outer if outer in ("starting", "validation") and phase != "waiting" else phase)
        try:
            yield
        finally:
            self.enter(outer)

    def seconds(self) -> dict[Phase, float]:
        with self._lock:
            return self._spent | {self.current: self._spent[self.current] + time.monotonic() - self.changed_at}

    def own_seconds(self) -> float:
        """Work that involves no other rank, by which a straggler is found."""
        spent = self.seconds()
        return spent["data"] + (spent["compute"] if self.device_seconds is None else self.device_seconds)
