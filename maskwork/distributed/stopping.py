"""Reasons to save and stop. This imports little, so that signals are caught from a process's first moments."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ORPHAN_GRACE_SECONDS = 120
SUPERVISED = "MASKWORK_SUPERVISED"
"""This variable names a file, which a supervisor's ranks write to if they stop before the end. They cannot say so by
their exit status: torch's agent takes any but 0 for a fault."""

_LAUNCHERS = {
    "maskwork", "deepspeed", "ds", "deepspeed.launcher.launch", "torchrun", "torch.distributed.run",
    "mpirun", "mpiexec", "hydra_pmi_proxy", "orted", "prted", "slurmstepd",
}  # fmt: skip


class StopRequests:
    """A handler only takes note. The ranks agree once a step, so one request stops them all at one step."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self.stopped = False
        """Whether the work has ended early, which all ranks know alike. A reason may come too late, or to one alone."""
        self.started = time.monotonic()

    def listen(self) -> "StopRequests":
        """For a process of our own: take over SIGTERM, SIGUSR1 and SIGHUP, and do not outlive the launcher."""
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._on_signal)
        if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:  # Under nohup it is ignored, and stays so.
            signal.signal(signal.SIGHUP, self._on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGTERM, signal.SIGUSR1))
        if launchers := _launchers():
            threading.Thread(target=self._outlive_briefly, args=(launchers,), name="launchers", daemon=True).start()
        return self

    def release(self) -> None:
        """For work that has nothing to save: a signal ends it."""
        for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """While there is progress to save, the first Ctrl-C saves it. The second does not wait."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, self._on_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)

    def due(self, stop_file: Path | None, time_limit: float | None) -> str | None:
        if time_limit and time.monotonic() - self.started > time_limit:
            self.reason = self.reason or "the time limit"
        if stop_file and stop_file.exists():
            self.reason = self.reason or f"the {stop_file.name} file"
        return self.reason

    def _on_signal(self, number: int, frame: object) -> None:
        self.reason = signal.Signals(number).name
        if number == signal.SIGINT:
            signal.signal(number, signal.default_int_handler)

    def _outlive_briefly(self, launchers: list[psutil.Process]) -> None:
        while all(map(_alive, launchers)):
            time.sleep(0.5)
        self.reason = "the launcher's end"
        time.sleep(ORPHAN_GRACE_SECONDS)
        os._exit(1)


def _launchers() -> list[psutil.Process]:
    """`deepspeed` is two processes, and either can die alone. A shell is none: `nohup` must work."""
    found: list[psutil.Process] = []
    with suppress(psutil.Error):
        for parent in psutil.Process().parents():
            if not _LAUNCHERS.intersection(Path(word).name.rstrip(":") for word in parent.cmdline()[:4]):
                break
            found.append(parent)
    return found


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False
