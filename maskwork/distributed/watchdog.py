"""Ending a job that hangs, with the name and the stack of the rank that holds it up."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch.distributed as dist

from maskwork.distributed.phase_clock import PhaseClock

HUNG = 3
"""The exit status."""
_SETTLING_SECONDS = 3


@contextmanager
def timed_waits(clock: PhaseClock) -> Iterator[None]:
    """Every blocking collective, be it DeepSpeed's, megatron's or ours, ends in `Work.wait`."""
    original = dist.Work.wait
    dist.Work.wait = clock.phase("waiting")(original)  # type: ignore[method-assign]
    try:
        yield
    finally:
        dist.Work.wait = original  # type: ignore[method-assign]


class Watchdog:
    """Ranks compare notes through the run folder, because collectives are what no longer works."""

    def __init__(self, run: Path, rank: int, ranks: int, clock: PhaseClock, timeout: float) -> None:
        self.folder, self.rank, self.ranks, self.clock = run / "hangs", rank, ranks, clock
        self.timeout = timeout
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        if timeout:
            self._thread.start()

    def close(self) -> None:
        self._over.set()
        if self.timeout:
            self._thread.join()
            faulthandler.cancel_dump_traceback_later()

    def _watch(self) -> None:
        quiet = self._alarm()
        while not self._over.is_set():
            # If the hang holds the interpreter's lock, this thread cannot run, and a timer in C takes over.
            faulthandler.dump_traceback_later(self.timeout + 10 * _SETTLING_SECONDS, exit=True, file=2)
            if time.monotonic() - self.clock.changed_at > self.timeout or self._alarm() != quiet:
                self._end_job()
            self._over.wait(min(1, self.timeout / 4))

    def _alarm(self) -> int | None:
        """Changes when any rank gives up, so that all describe the same moment."""
        with suppress(OSError):
            return (self.folder / ".alarm").stat().st_mtime_ns
        return None

    def _end_job(self) -> None:
        report = self.folder / f"rank-{self.rank}.txt"
        with suppress(OSError):
            self.folder.mkdir(exist_ok=True)
            (self.folder / ".alarm").touch()
            with report.open("w") as file:
                idle = time.monotonic() - self.clock.changed_at
                print(f"{self.clock.current} for {idle:.0f} s on rank {self.rank}\n", file=file, flush=True)
                faulthandler.dump_traceback(file)
        deadline = time.monotonic() + _SETTLING_SECONDS
        while len(self._phases()) < self.ranks and time.monotonic() < deadline:
            time.sleep(0.1)
        print(
            f"error: The job hangs: {self._verdict(self._phases())}. Stacks are in {self.folder}.",
            file=sys.stderr,
            flush=True,
        )
        time.sleep(0.5)
        os._exit(HUNG)

    def _phases(self) -> dict[int, str]:
        phases = {}
        for rank in range(self.ranks):
            with suppress(OSError, IndexError):
                report = self.folder / f"rank-{rank}.txt"
                if time.time() - report.stat().st_mtime < 4 * _SETTLING_SECONDS:
                    phases[rank] = report.read_text().split()[0]
        return phases

    def _verdict(self, phases: dict[int, str]) -> str:
        busy = [f"rank {rank} is stuck in the phase '{phase}'" for rank, phase in phases.items() if phase != "waiting"]
        silent = [f"rank {rank} does not answer" for rank in range(self.ranks) if rank not in phases]
        # On GPUs every rank that waits for its device looks busy, so there a silent one is the better guess.
        suspects = busy if self.clock.device_seconds is None or not silent else silent
        return "; ".join((suspects or silent)[:8]) or "all ranks wait for each other"
