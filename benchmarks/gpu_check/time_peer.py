"""The process that times transformers on a run's settings, in the largest micro-batches that fit."""

import argparse
import gc
import json
import statistics
import time
from pathlib import Path

import torch

from benchmarks.peer import config_of_run, peer_step
from maskwork.config import Config


def time_steps(config: Config, compiled: bool, micro_size: int, warm_up: int, timed: int) -> dict:
    torch.cuda.reset_peak_memory_stats()
    step = peer_step(config, "cuda", compiled, micro_size)
    losses, times = [], []
    for _ in range(warm_up + timed):
        started = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - started)
    return {
        "step_seconds": statistics.median(times[warm_up:]),
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "micro_size": micro_size,
        "losses": losses,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answer", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("mode", choices=["eager", "compiled"])
    for name in ("largest_micro_batch", "warm_up", "timed"):
        parser.add_argument(name, type=int)
    options = parser.parse_args()
    config = config_of_run(options.run)
    candidates = [size for size in range(options.largest_micro_batch, 0, -1) if config.batch.global_size % size == 0]
    for micro_size in candidates:
        try:
            figures = time_steps(config, options.mode == "compiled", micro_size, options.warm_up, options.timed)
        except torch.OutOfMemoryError:
            print(f"Micro-batches of {micro_size} rows do not fit.")
        else:
            options.answer.write_text(json.dumps(figures))
            return
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
