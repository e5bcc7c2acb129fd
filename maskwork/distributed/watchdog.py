"""Ending a job that hangs, with the name and the stack of the rank that holds it up."""

import faulthandler
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from maskwork.distributed.patches import dump_flight_recorder
from maskwork.distributed.phase_clock import PhaseClock

HUNG = 3
"""The exit status."""
_SETTLING_SECONDS = 3
_MOST_NAMED = 8


class Watchdog:
    """A thread that ends this rank after `timeout` seconds without progress, or when another rank's has.

    Ranks compare notes through the run folder, because collectives are what no longer works.
    """

    def __init__(self, run: Path, rank: int, ranks: int, clock: PhaseClock, timeout: float) -> None:
        self.folder = run / "hangs"
        self.rank, self.ranks, self.clock, self.timeout = rank, ranks, clock, timeout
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
            if self.clock.idle_seconds() > self.timeout or self._alarm() != quiet:
                self._end_job()
            self._over.wait(min(1, self.timeout / 4))

    def _alarm(self) -> int | None:
        """Changes when any rank gives up, so that all describe the same moment."""
        with suppress(OSError):
            return (self.folder / ".alarm").stat().st_mtime_ns
        return None

    def _end_job(self) -> None:
        with suppress(OSError):
            self._write_report()
        deadline = time.monotonic() + _SETTLING_SECONDS
        while len(self._reported_phases()) < self.ranks and time.monotonic() < deadline:
            time.sleep(0.1)
        verdict = name_suspects(self._reported_phases(), self.ranks)
        print(f"error: The job hangs: {verdict}. Stacks are in {self.folder}.", file=sys.stderr, flush=True)
        time.sleep(0.5)
        os._exit(HUNG)

    def _write_report(self) -> None:
        self.folder.mkdir(exist_ok=True)
        (self.folder / ".alarm").touch()
        heading = f"{self.clock.stalled_phase()} for {self.clock.idle_seconds():.0f} s on rank {self.rank}\n"
        with (self.folder / f"rank-{self.rank}.txt").open("w") as file:
            print(heading, file=file, flush=True)
            faulthandler.dump_traceback(file)
        if self.clock.device.type == "cuda":
            dump_flight_recorder(self.folder / f"nccl_trace_rank_{self.rank}")

    def _reported_phases(self) -> dict[int, str]:
        """The first word of each report of this hang. Older reports are of an earlier one."""
        phases = {}
        for rank in range(self.ranks):
            with suppress(OSError, IndexError):
                report = self.folder / f"rank-{rank}.txt"
                if time.time() - report.stat().st_mtime < 4 * _SETTLING_SECONDS:
                    phases[rank] = report.read_text().split()[0]
        return phases


def name_suspects(phases: dict[int, str], ranks: int) -> str:
    """Name the ranks that do not answer, or else those that are not waiting, the rarest phase first."""
    silent = [f"rank {rank} does not answer" for rank in range(ranks) if rank not in phases]
    busy = [rank for rank, phase in phases.items() if phase != "waiting"]
    reported = list(phases.values())
    busy.sort(key=lambda rank: reported.count(phases[rank]))
    stuck = [f"rank {rank} is stuck in the phase '{phases[rank]}'" for rank in busy]
    return "; ".join([*silent, *stuck][:_MOST_NAMED]) or "all ranks wait for each other, or for a device"
