"""Time and memory of using a model, by command and from Python, over those of a plain transformers script.

Each side is a process of its own, timed from its start to its end, in fp32. DATA is laid out as docs/contributing.md
says. On a busy machine, read the ratio of CPU time, with OMP_NUM_THREADS=1.
"""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import maskwork
from benchmarks.common import print_table
from benchmarks.inference.cases import CASES, Inputs
from maskwork.io.hub import locate

_SMALL, _QUICK_SHARE = 2, 4
_PROGRAM = "import json, maskwork, numpy; lines = lambda path: open(path).read().splitlines(); print(json.dumps({}))"


class Measured(NamedTuple):
    result: Any
    wall: float
    cpu: float
    memory: float
    """The process's peak resident bytes, and the most that its children held of their own."""


def measure(command: list[object], folder: Path) -> Measured:
    """Maskwork's cache lies in `folder`, so only the first command there is a model's first use."""
    with (folder / "out").open("w+") as out, (folder / "err").open("w+") as err:
        started, children = time.perf_counter(), 0
        words, environment = [sys.executable, *map(str, command)], os.environ | {"XDG_CACHE_HOME": str(folder)}
        process = psutil.Popen(words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.Error):
                children = max(children, sum(child.memory_full_info().uss for child in process.children(True)))
            time.sleep(0.05)
        wall, (_, status, usage) = time.perf_counter() - started, ended
    if status:
        sys.exit(f"{command} failed:\n{(folder / 'err').read_text()}")
    result = json.loads((folder / "out").read_text().splitlines()[-1])
    return Measured(result, wall, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 + children)


def compare(name: str, count: int, options: argparse.Namespace) -> Iterator[dict[str, object]]:
    case = CASES[name]
    model = str(locate(case.model, weights=True))  # Neither side asks the hub.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        sides = case.sides(model, Inputs(options.data, folder, count, options.seed))
        job = sides.theirs | {"model": model, "sorted": options.sorted}
        theirs = measure([Path(__file__).with_name("peer.py"), json.dumps(job)], folder)
        command: list[object] = ["-m", "maskwork", *sides.ours.command, "--json"]
        commands = {"first command": command, "command": command}
        if sides.ours.python:
            commands["python"] = ["-c", _PROGRAM.format(sides.ours.python)]
        for interface, words in commands.items():
            shutil.rmtree(folder / "ours", ignore_errors=True)  # A run that is there would be resumed.
            (folder / "ours.npy").unlink(missing_ok=True)
            ours = measure(words, folder)
            row = {"Case": name, "Through": interface, "Examples": count} | _beside(ours, theirs)
            row["Results"] = sides.agreement(ours.result, theirs.result)
            print(*row.values(), sep=" | ", file=sys.stderr, flush=True)
            yield row


def _beside(ours: Measured, theirs: Measured) -> dict[str, object]:
    def ratio(a: float, b: float, digits: int) -> str:
        return f"{a / b:.2f} ({a:.{digits}f} / {b:.{digits}f})"

    return {
        "Wall s": ratio(ours.wall, theirs.wall, 1),
        "CPU s": ratio(ours.cpu, theirs.cpu, 1),
        "Peak MiB": ratio(ours.memory / 2**20, theirs.memory / 2**20, 0),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--sizes", nargs="+", choices=("small", "quick", "large"), default=("small", "large"))
    parser.add_argument("--seed", type=int, default=0, help="Decides which examples are drawn.")
    parser.add_argument("--sorted", action="store_true", help="The peer batches inputs of like length.")
    options = parser.parse_args()
    compileall.compile_dir(Path(maskwork.__file__).parent, quiet=1)  # As pip does, and as it did for transformers.
    counts = {
        name: {"small": _SMALL, "quick": case.large // _QUICK_SHARE, "large": case.large}
        for name, case in CASES.items()
    }
    jobs = [(name, counts[name][size]) for name in options.cases for size in options.sizes]
    print_table([row for name, count in jobs for row in compare(name, count, options)])


if __name__ == "__main__":
    main()
