"""Two ranks of one core each, beside one rank of one core, at 16 rows a step."""

import argparse
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from benchmarks.common import KEEP_FREED_MEMORY, history, long_document, print_table, step_seconds
from benchmarks.turns import PausedRun

WARM_UP = 2
LAYOUTS = {
    "One rank": (1, []),
    "Data": (2, []),
    "Tensor": (2, ["parallel.tensor=2"]),
    "Pipeline": (2, ["parallel.pipeline=2", "batch.micro_size=1"]),
}
COMMON = ("batch.global_size=16", "train.valid_every=0", "checkpoint.every=0", "monitoring.port=0")


def time_layouts(
    family: str, corpus: Path, folder: Path, steps: int, layouts: Mapping[str, tuple[int, Sequence[str]]]
) -> dict[str, float]:
    """The median seconds of each layout's step."""
    shared = ["train", f"{family}-mini", f"data.train={corpus}", f"train.steps={WARM_UP + steps}", *COMMON]
    environment = KEEP_FREED_MEMORY | {"OMP_NUM_THREADS": "1"}
    with ExitStack() as running:
        runs = [
            running.enter_context(closing(PausedRun([*shared, f"out={folder / name}", *layout], ranks, environment)))
            for name, (ranks, layout) in layouts.items()
        ]
        for run in runs:
            run.wait_for_step()
        for run in runs * (WARM_UP + steps - 1):
            run.go_on()
            run.wait_for_step()
    return {name: step_seconds(folder / name, WARM_UP) for name in layouts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=["xlnet", "t5"])
    parser.add_argument("--steps", type=int, default=15)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        corpus = long_document(Path(scratch))
        for family in options.families:
            seconds = time_layouts(family, corpus, Path(scratch, family), options.steps, LAYOUTS)
            alone = seconds.pop("One rank")
            # These steps all do the same work, so their range shows how steady the machine was.
            steps = [line["step_seconds"] for line in history(Path(scratch, family, "One rank"))[WARM_UP:]]
            rows.append(
                {"Family": family, "One rank, s": f"{alone:.2f} ({min(steps):.2f} to {max(steps):.2f})"}
                | {name: f"{alone / taken:.2f}x" for name, taken in seconds.items()}
            )
    print_table(rows)


if __name__ == "__main__":
    main()
