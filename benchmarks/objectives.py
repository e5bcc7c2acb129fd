"""What it costs to feed a rank rows of 512 tokens under each objective, in the CPU time of each process.

A worker's time covers reading the shards, the objective, stacking and sending. Workers add up, to the packing process's
limit. The last column is wall-clock time with `data.workers=auto`, so it needs idle CPUs.
"""

import argparse
import tempfile
import time
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.common import corpus_of, made_up_text, print_table
from maskwork.config import read_settings
from maskwork.data_pipeline.loader.build import DataLoaders
from maskwork.data_pipeline.loader.mixture import starting_cursors
from maskwork.distributed.collective import Collective
from maskwork.training.host_batches import BatchPacker, DataWorkers
from tests.recipes import prepared

LENGTH, WANTED = 512, 2e6
VARIANTS = [
    ("xlnet", "permutation"),
    *(("t5", name) for name in ("span_corruption", "iid_denoising", "prefix_lm", "ul2")),
    *(("unilm", name) for name in ("unilm", "pseudo_masked_lm")),
    *(("bert", name) for name in ("masked_lm", "masked_lm, whole_word: true, next_sentence: true", "masked_diffusion")),
    *(("llama", name) for name in ("masked_next_token", "block_diffusion", "causal_lm", "fill_in_the_middle")),
    ("elmo", "bidirectional_lm"),
]


def made_up_pages(folder: Path) -> Path:
    """A prepared corpus of documents as long as web pages."""
    text = made_up_text(8_000_000)
    cuts = np.random.default_rng(0).lognormal(7.7, 1.1, 10_000).astype(int).cumsum()
    pages = (text[start:stop] for start, stop in pairwise(cuts) if stop < len(text))
    return corpus_of(pages, folder, vocab_size=16000)


def seconds_per_batch(
    loaders: DataLoaders, workers: int | str, rows: int, steps: int, micro_size: int = 0
) -> list[float]:
    """Wall-clock time, and the CPU time of the rank, of the packing process and of each worker, once they are warm."""
    mixture = loaders.train
    packer = BatchPacker(range(rows), micro_size or rows, len(mixture.components), torch.device("cpu"))
    cursors = starting_cursors(rows, 1)
    with (
        closing(DataWorkers(loaders, workers)) as data,
        data.batches(mixture, packer, 0, cursors, (), 3 * steps, Collective()) as batches,
    ):
        clocks = []
        for _ in range(2):
            for _ in range(steps):
                next(batches)
            children = psutil.Process().children(recursive=True)[: 2 if workers == 1 else 0]
            clocks.append([time.perf_counter(), time.process_time(), *(sum(each.cpu_times()[:2]) for each in children)])
    return (np.diff(clocks, axis=0)[0] / steps).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=Path, help="a prepared folder; by default made-up text")
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--cpu-only", action="store_true", help="leave out the last column")
    options, table = parser.parse_args(), []
    tokens = options.rows * LENGTH
    with tempfile.TemporaryDirectory() as scratch:
        corpus = options.corpus or made_up_pages(Path(scratch))
        run = [f"data.train={corpus}", f"out={scratch}", f"data.seq_len={LENGTH}", f"batch.global_size={options.rows}"]
        for family, objective in VARIANTS:
            values = read_settings(f"{family}-mini", [*run, f"objective={{name: {objective}}}", "train.valid_every=0"])
            loaders = prepared(values)[1].loaders
            _, rank, packing, worker = seconds_per_batch(loaders, 1, options.rows, options.steps)
            line = {
                "Objective": objective,
                "A worker, M tokens/s": f"{tokens / worker / 1e6:.1f}",
                "Workers for 2 M": int(np.ceil(WANTED * worker / tokens)),
                "Packing, M tokens/s": f"{tokens / packing / 1e6:.0f}",
                "The rank, ms a batch": f"{rank * 1e3:.2f}",
            }
            if not options.cpu_only:
                wall, _ = seconds_per_batch(loaders, "auto", options.rows, options.steps)
                line["Delivered, M tokens/s"] = f"{tokens / wall / 1e6:.1f}"
            table.append(line)
    print_table(table)


if __name__ == "__main__":
    main()
