"""Each measurement runs in a process of its own, so that a crash, a hang or a spoilt CUDA context ends only that."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.gpu_check.checks import CheckFailed
from benchmarks.gpu_check.simulate import SimulatedChild

CHECKOUT = Path(__file__).parents[2]
Child = subprocess.Popen | SimulatedChild


@dataclass(frozen=True)
class Process:
    """A running command, whose output goes to `log`."""

    child: Child
    log: Path
    timeout: float
    started: float

    def wait(self) -> None:
        """Wait for a clean exit."""
        self.wait_until(lambda: self.child.poll() == 0)

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while True:
            status = self.child.poll()
            if condition():
                return
            if status is not None:
                last_lines = "\n".join(self.log.read_text(errors="replace").splitlines()[-12:])
                raise CheckFailed(f"It ended with status {status}. The end of {self.log}:\n{last_lines}")
            if time.monotonic() - self.started > self.timeout:
                raise CheckFailed(f"It ran out of time after {self.timeout:g} seconds. See {self.log}.")
            time.sleep(0.05)


@dataclass(frozen=True)
class Launcher:
    """Starts Python modules from the checkout, on the GPU or on the simulated one."""

    out: Path
    timeout: float
    threads: int
    simulated: bool

    @contextmanager
    def start(self, name: str, module: str, *arguments: object) -> Iterator[Process]:
        """Run `python -m module arguments`. Whatever is left of it at the end of the block is killed."""
        environment = os.environ | {"OMP_NUM_THREADS": str(self.threads), "PYTHONUNBUFFERED": "1"}
        log, words = self.out / f"{name}.log", list(map(str, arguments))
        log.touch()
        if self.simulated:
            child = SimulatedChild(module, words, environment, log)
        else:
            with log.open("a") as output:
                command = [sys.executable, "-m", module, *words]
                child = subprocess.Popen(command, cwd=CHECKOUT, env=environment, stdout=output, stderr=output)
        try:
            yield Process(child, log, self.timeout, time.monotonic())
        finally:
            if child.poll() is None:
                _kill_with_descendants(child)

    def ask(self, name: str, module: str, *arguments: object) -> Any:
        """Run a module whose first argument is the JSON file to write, and return what it wrote."""
        answer = self.out / f"{name}.json"
        with self.start(name, module, answer, *arguments) as process:
            process.wait()
        if not answer.exists():
            raise CheckFailed(f"It ended without a result. See {process.log}.")
        return json.loads(answer.read_text())


def _kill_with_descendants(child: Child) -> None:
    """A supervisor's ranks have sessions of their own, so they are not in its process group."""
    descendants = psutil.Process(child.pid).children(recursive=True)
    child.kill()
    child.wait()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()
