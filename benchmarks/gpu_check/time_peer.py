"""The process that times transformers on a preset's settings, in the largest micro-batches that fit."""

import argparse
import gc
import json
import statistics
import time
from contextlib import suppress
from pathlib import Path

import torch

from benchmarks.gpu_check.child import wait_for_turn
from benchmarks.peer import config_of, peer_step
from maskwork.config import Config
from maskwork.distributed.threads import backward_in_this_thread

_KINDS_OF_BLOCK = 4
"""Within this many layers every family has had each of its kinds of block."""


def compile_blocks(options: argparse.Namespace, layers: int, micro_size: int) -> None:
    """Compile at the real shapes, in a model that is small enough to share the GPU: few layers, and few logits."""
    small = (f"model.layers={min(layers, _KINDS_OF_BLOCK)}", "model.vocab_size=256", f"batch.global_size={micro_size}")
    with suppress(torch.OutOfMemoryError):  # The timed model then compiles them itself.
        step = peer_step(config_of(options.preset, *options.settings, *small), "cuda", compiled=True)
        for _ in range(options.warm_up):  # XLNet's shapes change as its memory fills.
            step()


def time_steps(config: Config, compiled: bool, micro_size: int, warm_up: int, timed: int) -> dict:
    torch.cuda.reset_peak_memory_stats()
    step = peer_step(config, "cuda", compiled, micro_size)
    losses, times = [], []
    for _ in range(warm_up + timed):
        started = time.perf_counter()
        losses.append(step())
        times.append(time.perf_counter() - started)
    return {
        "tokens_per_second": config.batch.global_size * config.data.seq_len / statistics.median(times[warm_up:]),
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "micro_size": micro_size,
        "losses": losses,
    }


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("answer", type=Path)
    parser.add_argument("mode", choices=["eager", "compiled"])
    for name in ("largest_micro_batch", "warm_up", "timed"):
        parser.add_argument(name, type=int)
    parser.add_argument("preset")
    parser.add_argument("settings", nargs="*")
    options = parser.parse_args()
    config, compiled = config_of(options.preset, *options.settings), options.mode == "compiled"
    candidates = [size for size in range(options.largest_micro_batch, 0, -1) if config.batch.global_size % size == 0]
    if compiled:
        compile_blocks(options, config.model.layers, candidates[0])
        free_memory()
    wait_for_turn()
    for micro_size in candidates:
        try:
            figures = time_steps(config, compiled, micro_size, options.warm_up, options.timed)
        except torch.OutOfMemoryError:
            print(f"Micro-batches of {micro_size} rows do not fit.")
        else:
            options.answer.write_text(json.dumps(figures))
            return
        free_memory()


if __name__ == "__main__":
    with backward_in_this_thread():
        main()
