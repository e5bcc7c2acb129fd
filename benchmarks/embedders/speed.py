"""Processor time of a contrastive step, beside sentence-transformers' cached loss. MULTI30K has train.en.gz and so on.

The two take turns in one process, on one thread, in fp32 and with the model's dropout. Ours has its default
micro-batch, and makes its rows within its time. The first step of each is not counted.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch

import maskwork
from benchmarks.common import keep_freed_memory, print_table
from benchmarks.embedders.sides import Peer, our_run, translations


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("multi30k", type=Path)
    parser.add_argument("settings", nargs="*", help="KEY=VALUE, for our run")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rows", type=int, default=256, help="pairs in a step")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--mini-batches", type=int, nargs="+", default=[32], help="the peer's; 32 is its default")
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        pairs = translations(options.multi30k, "train", file := Path(folder, "pairs.jsonl"))
        peers = {size: Peer(options.model, pairs, options.rows, size) for size in options.mini_batches}
        ours, theirs, resumed = list[float](), {size: list[float]() for size in peers}, time.process_time()

        def take_turn(record: object) -> None:
            nonlocal resumed
            ours.append(time.process_time() - resumed)
            for size, peer in peers.items():
                step, started = peer.next_step(), time.process_time()
                step()
                theirs[size].append(time.process_time() - started)
            resumed = time.process_time()

        run = our_run(options.model, file, Path(folder, "run"), options.rows)
        maskwork.train(run, f"train.steps={options.steps + 1}", *options.settings, on_step=take_turn)
    own, others = statistics.median(ours[1:]), {size: statistics.median(each[1:]) for size, each in theirs.items()}
    print_table(
        [
            {"Its mini-batch": size, "Its seconds": f"{peer:.2f}", "Ours": f"{own:.2f}", "Ratio": f"{peer / own:.2f}"}
            for size, peer in others.items()
        ]
    )


if __name__ == "__main__":
    main()
