"""Each measurement runs in a process of its own, so that a crash, a hang or a spoilt CUDA context ends only that."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import psutil

from benchmarks.gpu_check.checks import CheckFailed
from benchmarks.gpu_check.child import TURN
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

    def answer(self) -> Any:
        """Wait for a clean exit, and return what it has written to its `Launcher.answer_file`."""
        self.wait()
        if not (file := self.log.with_suffix(".json")).exists():
            raise CheckFailed(f"It ended without a result. See {self.log}.")
        return json.loads(file.read_text())

    def wait_until_ready(self) -> None:
        """For one that was started `in_turn`."""
        self.wait_until(self.log.with_suffix(".ready").exists)

    @contextmanager
    def turn(self) -> Iterator[Self]:
        """Let it use the GPU, with a fresh time limit. Whatever is left of it at the end of the block is killed."""
        try:
            self.wait_until_ready()
            self.log.with_suffix(".ready").unlink()
            yield replace(self, started=time.monotonic())
        finally:
            self.kill()

    def kill(self) -> None:
        """With its descendants: a supervisor's ranks have sessions of their own, so its process group lacks them."""
        if self.child.poll() is None:
            descendants = psutil.Process(self.child.pid).children(recursive=True)
            self.child.kill()
            self.child.wait()
            for process in descendants:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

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
    def start(
        self, name: str, module: str, *arguments: object, in_turn: bool = False, rank: Mapping[str, str] | None = None
    ) -> Iterator[Process]:
        """Run `python -m module arguments`. Whatever is left of it at the end of the block is killed.

        One that runs `in_turn` gets ready, and then waits for `Process.turn`. `rank` has a launcher's variables.
        """
        log, words = self.out / f"{name}.log", list(map(str, arguments))
        added = {**(rank or {}), **({TURN: str(log.with_suffix(".ready"))} if in_turn else {})}
        environment = os.environ | {"OMP_NUM_THREADS": str(self.threads), "PYTHONUNBUFFERED": "1"} | added
        if added and module == "maskwork":
            module = "benchmarks.gpu_check.child"
        log.touch()
        if self.simulated:
            child = SimulatedChild(module, words, environment, log)
        else:
            with log.open("a") as output:
                command = [sys.executable, "-m", module, *words]
                child = subprocess.Popen(command, cwd=CHECKOUT, env=environment, stdout=output, stderr=output)
        process = Process(child, log, self.timeout, time.monotonic())
        try:
            yield process
        finally:
            process.kill()

    def answer_file(self, name: str) -> Path:
        return self.out / f"{name}.json"

    def ask(self, name: str, module: str, *arguments: object) -> Any:
        """Run a module whose first argument is the JSON file to write, and return what it wrote."""
        with self.start(name, module, self.answer_file(name), *arguments) as process:
            return process.answer()
