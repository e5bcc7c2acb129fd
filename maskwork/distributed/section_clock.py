"""Where a rank's time goes. Other threads read it, also while the rank hangs."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch

TimerSection = Literal["starting", "data", "compute", "waiting", "optimizer", "validation", "checkpoint", "other"]
SECTIONS: tuple[TimerSection, ...] = get_args(TimerSection)


class SectionClock:
    """The section that a rank is in, the time of its last sign of life, and the seconds spent in each section."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        self.current: TimerSection = "starting"
        self.changed_at = time.monotonic()
        self._spent = dict.fromkeys(SECTIONS, 0.0)
        self._lock = threading.Lock()
        self._waiting_thread: int | None = None
        self._device_seconds = 0.0
        self._device_spans: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def enter(self, section: TimerSection) -> None:
        with self._lock:
            now = time.monotonic()
            self._spent[self.current] += now - self.changed_at
            self.current, self.changed_at = section, now

    def beat(self) -> None:
        """A sign of life within a long section."""
        self.enter(self.current)

    @contextmanager
    def section(self, section: TimerSection) -> Iterator[None]:
        """Inner sections interrupt outer ones; but all of a start or a validation counts as that, bar the waiting."""
        if threading.get_ident() == self._waiting_thread:
            yield
            return
        outer = self.current
        self.enter(outer if outer in ("starting", "validation") and section != "waiting" else section)
        try:
            yield
        finally:
            self.enter(outer)

    @contextmanager
    def waiting_in_background(self) -> Iterator[None]:
        """For the thread that makes batches, while it waits for other ranks. The rank's own section goes on."""
        self._waiting_thread = threading.get_ident()
        try:
            yield
        finally:
            self._waiting_thread = None

    @contextmanager
    def timed_on_device(self) -> Iterator[None]:
        """On a GPU, time the work that is launched in this block with events, which makes the host wait for nothing."""
        if self.device.type != "cuda":
            yield
            return
        while self._device_spans and self._device_spans[0][1].query():
            earlier_start, earlier_end = self._device_spans.pop(0)
            self._device_seconds += earlier_start.elapsed_time(earlier_end) / 1000
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._device_spans.append((start, end))

    def idle_seconds(self) -> float:
        return time.monotonic() - self.changed_at

    def stalled_section(self) -> TimerSection:
        """What holds up a rank that makes no progress.

        NCCL blocks the device and not the host, which then stops wherever it next needs a result, in any section.
        So a rank whose device has unfinished work is waiting. The one at fault has an idle device.
        """
        if self.device.type == "cuda" and not torch.cuda.default_stream(self.device).query():
            return "waiting"
        if self.current == "data" and self._waiting_thread:  # It is a peer's share of the batch that is late.
            return "waiting"
        return self.current

    def seconds(self) -> dict[TimerSection, float]:
        with self._lock:
            return self._spent | {self.current: self._spent[self.current] + self.idle_seconds()}

    def own_seconds(self) -> float:
        """Work that involves no other rank, by which a straggler is found. On a GPU, only forward passes count."""
        spent = self.seconds()
        return spent["data"] + (self._device_seconds if self.device.type == "cuda" else spent["compute"])
