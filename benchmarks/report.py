"""The memory and time of `maskwork report`, on made-up histories of growing length."""

import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import print_table


def write_history(run: Path, steps: int, sources: int) -> None:
    """Lines with all the fields of a run that mixes two objectives and validates on two sets."""
    rng = random.Random(0)
    run.mkdir()
    with (run / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            loss = 2 + 8 * step**-0.3 + 0.1 * rng.random()
            line = {"step": step, "loss": loss, "grad_norm": rng.random(), "lr": 1e-3 * (1 - step / steps)}
            line |= {"tokens": 2**17, "total_tokens": 2**17 * step, "step_seconds": 0.3, "time": 0.3 * step, "phase": 1}
            line["objective_loss"] = {"masked": loss - 0.5, "causal": loss + 0.5}
            line["source_loss"] = {f"source-{number}": loss + number / sources for number in range(sources)}
            if step % 100 == 0:
                line |= {"valid_loss": loss, "valid_loss_by_set": {"news": loss - 0.1, "code": loss + 0.1}}
            file.write(json.dumps(line) + "\n")


def measure(folder: Path, steps: int, sources: int) -> dict[str, str]:
    run, page = folder / f"run-{steps}-{sources}", folder / "report.html"
    write_history(run, steps, sources)
    command = [sys.executable, "-m", "maskwork", "report", run, "--out", page]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("maskwork report failed.")
    return {
        "Steps": f"{steps:,}",
        "Sources": str(sources),
        "History, MB": f"{(run / 'metrics.jsonl').stat().st_size / 1e6:.0f}",
        "Peak memory, MB": f"{usage.ru_maxrss * 1024 / 1e6:.0f}",
        "CPU seconds": f"{usage.ru_utime + usage.ru_stime:.0f}",
        "Page, MB": f"{page.stat().st_size / 1e6:.1f}",
    }


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        print_table([measure(Path(scratch), *size) for size in ((10_000, 3), (1_000_000, 3), (10_000, 200))])


if __name__ == "__main__":
    main()
