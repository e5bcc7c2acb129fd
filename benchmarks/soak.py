"""Kill a random rank again and again, in steps and in saves. The run must end as an unbroken one does."""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from benchmarks.common import history
from maskwork.checkpoint.weights import read_whole
from maskwork.runs.models import open_model

STEPS_PER_KILL = 12


def steps_done(run: Path) -> int:
    return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0


def restarts(run: Path) -> int:
    with suppress(OSError):
        return int(json.loads((run / "status.json").read_text())["restarts"])
    return -1


def soak(folder: Path, kills: int, seed: int) -> dict[str, int]:
    """Raises AssertionError if anything was lost, repeated or left behind."""
    rng = random.Random(seed)
    run, steps = folder / "broken", STEPS_PER_KILL * (kills + 2)
    command = [
        sys.executable,
        "-m",
        "maskwork",
        "train",
        "xlnet-tiny",
        "data.train=builtin:python-reference",
        f"train.steps={steps}",
        "checkpoint.every=4",
        "checkpoint.keep=2",
        "monitoring.port=0",
        "--ranks",
        "2",
    ]
    subprocess.run([*command, f"out={folder / 'whole'}"], check=True, capture_output=True)
    seen, in_saves = list[psutil.Process](), 0
    with psutil.Popen([*command, f"out={run}", "--max-restarts", str(kills)], stdout=subprocess.DEVNULL) as supervisor:
        for kill in range(kills):
            target = STEPS_PER_KILL * (kill + 1) + rng.randrange(-3, 4)
            during_save = kill % 2 == 1
            while not (
                restarts(run) == kill
                and steps_done(run) >= target
                and (not during_save or any(run.glob("checkpoints/*.partial")))
            ):
                assert supervisor.poll() is None, f"The run ended before kill {kill + 1}."
                time.sleep(0.001)
            seen += (ranks := supervisor.children())
            time.sleep(rng.random() * (0.004 if during_save else 0.03))
            os.kill(rng.choice(ranks).pid, signal.SIGKILL)
            psutil.wait_procs(ranks, 0.3)
            in_saves += any(run.glob("checkpoints/*.partial"))
        assert supervisor.wait() == 0
    assert not [process for process in seen if process.is_running()], "A rank was left behind."
    broken, whole = history(run), history(folder / "whole")
    assert [line["step"] for line in broken] == list(range(1, steps + 1))
    assert [(line["loss"], line["grad_norm"]) for line in broken] == [
        (line["loss"], line["grad_norm"]) for line in whole
    ]
    ours = open_model(run)
    theirs = open_model(folder / "whole")
    assert all(
        torch.equal(read_whole(ours.weights, spec), read_whole(theirs.weights, spec)) for spec in ours.specs.values()
    )
    return {"steps": steps, "restarts": restarts(run), "kills that cut a save": in_saves}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(
            "Losses and weights are bit-equal to the unbroken run's:", soak(Path(scratch), options.kills, options.seed)
        )


if __name__ == "__main__":
    main()
