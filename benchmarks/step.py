"""The whole training step beside transformers, in turns in one process; then each one's peak memory, alone."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

from benchmarks.common import KEEP_FREED_MEMORY, history, keep_freed_memory, long_document, print_table
from benchmarks.peak import peak_kib
from maskwork import ops
from maskwork.config import read_settings
from maskwork.distributed.context import init_distributed
from maskwork.distributed.stopping import StopRequests
from maskwork.monitoring.monitor import Monitor
from maskwork.monitoring.record import StepRecord
from maskwork.training.run import pretrain
from tests.recipes import config_of

FAMILIES = ("xlnet", "t5", "bert", "gpt", "modernbert", "llama")
WARM_UP = 3
QUIET = ("train.valid_every=0", "checkpoint.every=0", "monitoring.port=0")


def best_matmul_rate() -> float:
    """FLOPs a second: the best of torch's, oneDNN's and ours."""
    x, best = torch.randn(2048, 2048), float("inf")
    products = [lambda: x @ x.T, lambda: ops.linear(x, x, None)]
    if torch.backends.mkldnn.is_available():
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(x, x, None, "none", [], ""))
    for product in products * 5:
        start = time.perf_counter()
        product()
        best = min(best, time.perf_counter() - start)
    return 2 * 2048**3 / best


def compare(preset: str, overrides: list[str], steps: int) -> tuple[float, float, float]:
    """Median seconds of our step and of the peer's, and our useful FLOPs."""
    from benchmarks.peer import peer_step

    values = read_settings(preset, [*overrides, *QUIET, f"train.steps={WARM_UP + steps}"])
    config = config_of(values)
    theirs, flops, record = [], [], Monitor.record
    peer = peer_step(config)

    def then_the_peer(monitor: Monitor, step: StepRecord) -> None:
        record(monitor, step)
        flops.append(monitor.metrics.count_flops())
        start = time.perf_counter()
        peer()
        theirs.append(time.perf_counter() - start)

    with mock.patch.object(Monitor, "record", then_the_peer), init_distributed() as ranks:
        pretrain(values, ranks, StopRequests())
    ours = [line["step_seconds"] for line in history(config.out)]
    return statistics.median(ours[WARM_UP:]), statistics.median(theirs[WARM_UP:]), flops[0]


def in_new_process(*arguments: str, plain_allocator: bool = False) -> list[float]:
    environment = {
        name: value for name, value in os.environ.items() if not (plain_allocator and name in KEEP_FREED_MEMORY)
    }
    output = subprocess.run(
        [sys.executable, "-m", "benchmarks.step", "--one", *arguments],
        env=environment,
        check=True,
        stdout=subprocess.PIPE,
        text=True,
    )
    return [float(word) for word in output.stdout.split()]


def measure_one(what: str, preset: str, steps: str, *overrides: str) -> None:
    values = read_settings(preset, [*overrides, *QUIET, f"train.steps={steps}"])
    if what in ("times", "cpu_times"):
        with mock.patch.object(time, "perf_counter", time.perf_counter if what == "times" else time.process_time):
            print(*compare(preset, list(overrides), int(steps)), best_matmul_rate())
        return
    if what == "ours":
        with init_distributed() as ranks:
            pretrain(values, ranks, StopRequests())
    else:
        from benchmarks.peer import peer_step

        step = peer_step(config_of(values))
        for _ in range(int(steps)):
            step()
    print(peak_kib() / 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=FAMILIES)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="such as model.experts=8")
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine; set OMP_NUM_THREADS=1 with it")
    parser.add_argument("--one", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        return measure_one(*options.one)
    keep_freed_memory()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        data = f"data.train={long_document(Path(scratch))}"
        for family in options.families:
            preset, settings = f"{family}-mini", ["batch.global_size=4"] * (family != "elmo") + options.set
            ours, theirs, flops, peak = in_new_process(
                "cpu_times" if options.cpu_time else "times",
                preset,
                str(options.steps),
                data,
                *settings,
                f"out={scratch}/{family}",
            )
            row = {
                "Family": family,
                "Ours, s": f"{ours:.3f}",
                "transformers, s": f"{theirs:.3f}",
                "Speed-up": f"{theirs / ours:.2f}x",
            }
            row |= {
                "Useful GFLOP": f"{flops / 1e9:.0f}",
                "Of best matmul rate": f"{flops / ours / peak:.0%} of {peak / 1e9:.0f}",
            }
            for who in () if options.no_memory else ("ours", "peer"):
                (row[f"Peak MiB, {who}"],) = (
                    f"{peak:.0f}"
                    for peak in in_new_process(
                        who, preset, "4", data, *settings, f"out={scratch}/{family}-{who}", plain_allocator=True
                    )
                )
            rows.append(row)
    return print_table(rows)


if __name__ == "__main__":
    main()
