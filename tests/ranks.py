"""Real ranks over gloo on loopback, forked from a server that has done the imports."""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from maskwork.distributed.launcher_env import free_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


def _rank(environment, folder, directory, arguments, before, gpu, program):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_APPEND), descriptor)
    import torch

    from maskwork.launcher.cli import main

    torch.set_num_threads(1)
    sys.argv = ["maskwork", *arguments]
    rank = int(environment["RANK"])

    def run():
        if before:
            before(rank)
        if program:
            program(rank)
        else:
            main()

    if gpu:
        gpu.run(run)
    else:
        run()


@dataclass
class Ended:
    statuses: list
    out: str
    err: str

    @property
    def status(self):
        assert len(set(self.statuses)) == 1, (self.statuses, self.err)
        return self.statuses[0]

    def ok(self):
        assert self.status == 0, self.err
        return self


class Job:
    """`maskwork ARGUMENTS` on each rank, or `program(rank)` in its place; on the CPU, or on `gpu`, a `SimulatedGpu`.

    `before(rank)` runs first. Both functions must be importable.
    """

    def __init__(self, *arguments, ranks=1, before=None, environment=None, gpu=None, program=None):
        self.folder = tempfile.TemporaryDirectory()
        for name in ("out", "err"):
            Path(self.folder.name, name).touch()
        shared = os.environ | {"OMP_NUM_THREADS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)} | (environment or {})
        self.processes = [
            _CONTEXT.Process(
                target=_rank,
                args=(
                    shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    self.folder.name,
                    Path.cwd(),
                    list(map(str, arguments)),
                    before,
                    gpu,
                    program,
                ),
            )
            for rank in range(ranks)
        ]
        for process in self.processes:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()

    def read(self, name):
        return Path(self.folder.name, name).read_text()

    def signal(self, rank, number):
        os.kill(self.processes[rank].pid, number)

    def wait(self, timeout=150, ranks=None):
        waited = [self.processes[rank] for rank in ranks] if ranks else self.processes
        deadline = time.monotonic() + timeout
        while any(process.is_alive() for process in waited):
            assert time.monotonic() < deadline, f"The ranks did not end.\n{self.read('err')}"
            if any(process.exitcode for process in waited):
                deadline = min(deadline, time.monotonic() + 30)
            time.sleep(0.02)
        return Ended([process.exitcode for process in waited], self.read("out"), self.read("err"))


def launch(*arguments, **options):
    with Job(*arguments, **options) as job:
        return job.wait()


def history(run):
    path = Path(run, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def wait_for(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "It did not happen in time."
        time.sleep(0.02)
    return result


def assert_same_run(run, reference, tolerance=1e-4):
    got, expected = history(run), history(reference)
    assert [line["step"] for line in got] == [line["step"] for line in expected] != []
    for key in ("loss", "grad_norm", "valid_loss", "lr", "tokens"):
        assert [line.get(key, 0) for line in got] == pytest.approx(
            [line.get(key, 0) for line in expected], rel=tolerance
        ), key
