"""Two ranks of one core each, beside one rank of one core, at 16 rows a step."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.common import KEEP_FREED_MEMORY, long_document, maskwork, print_table, step_seconds

LAYOUTS = {
    "One rank": (),
    "Data": ("--ranks", 2),
    "Tensor": ("parallel.tensor=2", "--ranks", 2),
    "Pipeline": ("batch.micro_size=1", "parallel.pipeline=2", "--ranks", 2),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=["xlnet", "t5"])
    parser.add_argument("--steps", type=int, default=5)
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        common = (
            f"data.train={long_document(Path(scratch))}",
            "batch.global_size=16",
            f"train.steps={2 + options.steps}",
            "train.valid_every=0",
            "monitoring.port=0",
        )
        for family in options.families:
            seconds = {}
            for name, layout in LAYOUTS.items():
                run = Path(scratch, family, name)
                maskwork(
                    "train",
                    f"{family}-mini",
                    f"out={run}",
                    *common,
                    *layout,
                    environment=KEEP_FREED_MEMORY | {"OMP_NUM_THREADS": "1"},
                )
                seconds[name] = step_seconds(run, warm_up=2)
            alone = seconds.pop("One rank")
            rows.append(
                {"Family": family, "One rank, s": f"{alone:.2f}"}
                | {name: f"{alone / taken:.2f}x" for name, taken in seconds.items()}
            )
    print_table(rows)


if __name__ == "__main__":
    main()
