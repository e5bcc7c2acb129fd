"""A distillation step beside a plain transformers script: CPU time on one thread, and peak memory.

The student is a family's mini preset. Its teacher is twice as deep and as wide, and both have 32,000 tokens.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from benchmarks.common import KEEP_FREED_MEMORY, long_document, print_table
from benchmarks.peak import peak_kib
from maskwork.config import read_settings

QUIET = ("train.valid_every=0", "monitoring.port=0", "data.workers=0", "model.vocab_size=32000")


def ours(folder: Path, preset: str, rows: int, steps: int) -> list[float]:
    """The CPU time at the end of each step."""
    from maskwork import train

    ends: list[float] = []
    run = (f"data.train={folder / 'corpus'}", f"out={tempfile.mkdtemp(dir=folder)}", f"batch.global_size={rows}")
    taught = (f"teacher.model={folder / 'teacher'}", "teacher.temperature=2", f"train.steps={steps}")
    train(preset, *run, *taught, *QUIET, on_step=lambda _: ends.append(time.process_time()))
    return ends


def plain(folder: Path, preset: str, rows: int, steps: int) -> list[float]:
    import torch
    import torch.nn.functional as F
    from transformers import AutoModelForCausalLM

    teacher, student = (AutoModelForCausalLM.from_pretrained(folder / name) for name in ("teacher", "student"))
    optimizer, ends = torch.optim.AdamW(student.train().parameters(), fused=True), []
    ids = torch.randint(student.config.vocab_size, (rows, read_settings(preset)["data"]["seq_len"]))

    def step() -> None:
        with torch.no_grad():
            wanted = (teacher(ids, use_cache=False).logits.flatten(0, 1) / 2).softmax(1)
        output = student(ids, labels=ids, use_cache=False)
        divergence = F.kl_div((output.logits.flatten(0, 1) / 2).log_softmax(1), wanted, reduction="batchmean")
        (0.5 * output.loss + 0.5 * 4 * divergence).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(steps):
        step()
        ends.append(time.process_time())
    return ends


def make_models(folder: Path, preset: str) -> None:
    from maskwork import load, train

    shape, corpus = read_settings(preset)["model"], long_document(folder, 600_000)
    for name, factor in (("student", 1), ("teacher", 2)):
        sizes = (f"model.{key}={factor * shape[key]}" for key in ("layers", "width", "heads", "ffn"))
        run = (f"data.train={corpus}", f"out={folder / name}-run", "train.steps=1", "batch.global_size=1")
        load(train(preset, *run, *sizes, *QUIET).out).export(folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.two_networks.speed", description=__doc__)
    parser.add_argument("--preset", default="gpt-mini", help="of a causal family")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        side, folder = options.one
        ends = {"ours": ours, "plain": plain}[side](Path(folder), options.preset, options.rows, options.steps)
        print(statistics.median(after - before for before, after in pairwise(ends)), peak_kib() / 1024)
        return

    def measured(side: str, steps: int, allocator: dict[str, str]) -> list[float]:
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--steps", str(steps), "--one", side, scratch]
        environment = os.environ | allocator | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        return list(map(float, subprocess.check_output(command, env=environment, text=True).split()))

    with tempfile.TemporaryDirectory() as scratch:
        make_models(Path(scratch), options.preset)
        # Time is measured without page faults, and memory with the usual allocator.
        seconds = [measured(side, options.steps, KEEP_FREED_MEMORY)[0] for side in ("ours", "plain")]
        memory = [measured(side, 2, {})[1] for side in ("ours", "plain")]
    print_table(
        [
            {"": name, "Ours": f"{own:.2f}", "transformers": f"{other:.2f}", "Ratio": f"{other / own:.2f}"}
            for name, (own, other) in (("CPU seconds a step", seconds), ("Peak MiB", memory))
        ]
    )


if __name__ == "__main__":
    main()
