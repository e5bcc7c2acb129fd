"""Ending a job that hangs, with the name and the stack of the rank that holds it up."""

import faulthandler
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from maskwork.distributed.patches import dump_flight_recorder
from maskwork.distributed.section_clock import SectionClock
from maskwork.io.files import write_atomically

HUNG = 3
"""The exit status."""
_SETTLING_SECONDS = 3
"""The judge waits this long for one more rank's note."""
_JUDGING_SECONDS = 15
"""And this long for all."""
_MOST_NAMED = 8
_VERDICT = "verdict"


class Watchdog:
    """A thread that ends this rank after `timeout` seconds without progress, or when another rank's has.

    Ranks compare notes through the run folder, because collectives are what no longer works. The first to give up makes
    a folder for the notes, which alarms the others, and is the judge: it alone lists the notes, and writes the verdict.
    """

    def __init__(
        self, folder: Path, job: str, rank: int, ranks: Sequence[int], clock: SectionClock, timeout: float
    ) -> None:
        """`job` is a name that no earlier job in this folder had. `ranks` are those that see this folder."""
        self.folder = folder
        self.rank, self.ranks, self.clock, self.timeout = rank, ranks, clock, timeout
        self._notes = self.folder / f".{job}"
        """Has an empty file RANK.SECTION from each rank that answers."""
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
        while not self._over.is_set():
            # If the hang holds the interpreter's lock, this thread cannot run, and a timer in C takes over.
            faulthandler.dump_traceback_later(self.timeout + 2 * _JUDGING_SECONDS, exit=True, file=2)
            if self.clock.idle_seconds() > self.timeout or self._alarmed():
                self._end_job()
            self._over.wait(min(1, self.timeout / 4))

    def _alarmed(self) -> bool:
        with suppress(OSError):
            return self._notes.is_dir()
        return False

    def _end_job(self) -> None:
        print(f"error: The job hangs: {self.confer()}. Stacks are in {self.folder}.", file=sys.stderr, flush=True)
        time.sleep(1)  # The launcher ends all ranks with the first.
        os._exit(HUNG)

    def confer(self) -> str:
        """Write this rank's report, and say who holds the job up."""
        section, judges = self.clock.stalled_section(), True
        try:
            try:
                self._notes.mkdir(parents=True)
            except FileExistsError:
                judges = False
            self._write_report(section)
            return self._judge() if judges else self._await_verdict()
        except OSError as error:
            return f"rank {self.rank} is in the section '{section}', and cannot ask the others ({error.strerror})"

    def _write_report(self, section: str) -> None:
        with (self.folder / f"rank-{self.rank}.txt").open("w") as file:
            print(f"{section} for {self.clock.idle_seconds():.0f} s on rank {self.rank}\n", file=file, flush=True)
            faulthandler.dump_traceback(file)
        if section == "data":  # Data workers answer by printing their stacks. Other processes ignore this signal.
            with suppress(psutil.Error):
                for child in psutil.Process().children(recursive=True):
                    child.send_signal(signal.SIGURG)
        (self._notes / f"{self.rank}.{section}").touch()
        if self.clock.device.type == "cuda":
            with suppress(OSError):
                dump_flight_recorder(self.folder / f"nccl_trace_rank_{self.rank}")

    def _judge(self) -> str:
        started = last_news = time.monotonic()
        sections = self._noted_sections()
        while len(sections) < len(self.ranks):
            if time.monotonic() > min(last_news + _SETTLING_SECONDS, started + _JUDGING_SECONDS):
                break
            time.sleep(0.1)
            before, sections = sections, self._noted_sections()
            last_news = last_news if sections == before else time.monotonic()
        verdict = name_suspects(sections, self.ranks)
        with suppress(OSError):
            write_atomically(self._notes / _VERDICT, verdict)
        return verdict

    def _await_verdict(self) -> str:
        deadline = time.monotonic() + _JUDGING_SECONDS + _SETTLING_SECONDS
        while time.monotonic() < deadline:
            with suppress(FileNotFoundError):
                return (self._notes / _VERDICT).read_text()
            time.sleep(0.25)
        return name_suspects(self._noted_sections(), self.ranks)  # The judge is stuck too.

    def _noted_sections(self) -> dict[int, str]:
        notes = (path.name.partition(".") for path in self._notes.iterdir())
        return {int(rank): section for rank, _, section in notes if rank.isdigit()}


def name_suspects(sections: dict[int, str], ranks: Sequence[int]) -> str:
    """Name the ranks that do not answer, or else those that are not waiting, the rarest section first."""
    silent = [f"rank {rank} does not answer" for rank in ranks if rank not in sections]
    busy = [rank for rank, section in sections.items() if section != "waiting"]
    counts = Counter(sections.values())
    busy.sort(key=lambda rank: (counts[sections[rank]], rank))
    stuck = [f"rank {rank} is stuck in the section '{sections[rank]}'" for rank in busy]
    return "; ".join([*silent, *stuck][:_MOST_NAMED]) or "all ranks wait for each other, or for a device"
