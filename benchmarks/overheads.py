"""What monitoring, waiting for data and saving cost a run of xlnet-mini."""

import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.common import keep_freed_memory, long_document, print_table, step_seconds
from maskwork import train
from maskwork.distributed.section_clock import SectionClock
from maskwork.monitoring.monitor import Monitor

STEPS, EVERY = 20, 4


def run(out: Path, corpus: Path, background: bool) -> dict[str, float]:
    """Seconds a step on monitoring, with a scrape in each, and on data; and seconds that a save holds training up."""
    spent: dict[str, float] = {"monitoring": 0}
    marks: list[dict[Any, float]] = []
    record, enter = Monitor.record, SectionClock.enter

    def timed(function: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            started = time.perf_counter()
            function(*arguments)
            spent["monitoring"] += time.perf_counter() - started

        return call

    def record_and_scrape(monitor: Monitor, step: Any) -> None:
        record(monitor, step)
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            f"http://{monitor.endpoint.address}/metrics"
        ).read()
        marks.append(monitor.metrics.clock.seconds() | spent)

    with (
        mock.patch.object(Monitor, "record", timed(record_and_scrape)),
        mock.patch.object(SectionClock, "enter", timed(enter)),
    ):
        train(
            "xlnet-mini",
            f"data.train={corpus}",
            f"out={out}",
            "batch.global_size=4",
            f"train.steps={STEPS}",
            "train.valid_every=0",
            f"checkpoint.every={EVERY}",
            f"checkpoint.background={background}",
            "monitoring.port=0",
        )
    first, last = marks[EVERY - 1], marks[-1]
    per_step = {name: (last[name] - first[name]) / (STEPS - EVERY) for name in ("monitoring", "data", "checkpoint")}
    return per_step | {"save": per_step["checkpoint"] * EVERY, "step": step_seconds(out)}


def main() -> None:
    keep_freed_memory()
    with tempfile.TemporaryDirectory() as scratch:
        corpus = long_document(Path(scratch))
        background, blocking = (run(Path(scratch, str(mode)), corpus, mode) for mode in (True, False))
    print_table(
        [
            {
                "Step, s": f"{blocking['step']:.3f}",
                "Monitoring": f"{blocking['monitoring'] / blocking['step']:.2%}",
                "Waiting for data": f"{blocking['data'] / blocking['step']:.2%}",
                "Blocking save, s": f"{blocking['save']:.3f}",
                "Background save, s": f"{background['save']:.3f}",
                "Ratio": f"{background['save'] / blocking['save']:.2f}",
            }
        ]
    )


if __name__ == "__main__":
    main()
