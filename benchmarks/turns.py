"""Runs that take turns a step at a time, so that a machine's changes of pace fall on all of them alike."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from unittest import mock

from maskwork.distributed.launcher_env import free_port
from maskwork.launcher import cli
from maskwork.monitoring.monitor import Monitor
from maskwork.monitoring.record import StepRecord

_STEP_DONE = "step done\n"


class PausedRun:
    """`maskwork ARGUMENTS` on this machine's ranks, which are stopped after each step until they are told to go on."""

    def __init__(self, arguments: Sequence[str], ranks: int, environment: Mapping[str, str]) -> None:
        meeting = {"MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        self.processes = [
            subprocess.Popen(
                [sys.executable, "-m", "benchmarks.turns", *arguments],
                env={**os.environ, **environment, **meeting, "RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(ranks)
        ]

    def go_on(self) -> None:
        for process in self.processes:
            process.send_signal(signal.SIGCONT)
            print(file=process.stdin, flush=True)

    def wait_for_step(self) -> None:
        for process in self.processes:
            assert process.stdout
            if _STEP_DONE not in process.stdout:
                sys.exit(f"{process.args!r} ended with status {process.wait()}.")
        # Merely waiting, their threads would still poll on the cores of the run whose turn it is.
        for process in self.processes:
            process.send_signal(signal.SIGSTOP)

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.communicate()


def _run_rank() -> None:
    record = Monitor.record

    def record_and_pause(monitor: Monitor, step: StepRecord) -> None:
        record(monitor, step)
        print(_STEP_DONE, end="", flush=True)
        input()

    with mock.patch.object(Monitor, "record", record_and_pause):
        cli.main()


if __name__ == "__main__":
    _run_rank()
