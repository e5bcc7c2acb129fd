"""Measured peak memory of a rank: by layout beside the planner's estimate, by length beside transformers, and that of
its activations by `parallel.context`."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.common import long_document, print_table
from benchmarks.step import FAMILIES, in_new_process
from maskwork.launcher.planner import make_plans

SHAPE = (
    "model.layers=14",
    "model.width=1024",
    "model.heads=16",
    "model.ffn=4096",
    "data.seq_len=128",
    "batch.global_size=4",
    "batch.micro_size=1",
)
BARE = (
    "model.layers=2",
    "model.width=16",
    "model.heads=4",
    "model.ffn=16",
    "data.seq_len=8",
    "batch.global_size=4",
    "batch.micro_size=1",
)
QUIET = ("train.steps=2", "train.valid_every=0", "checkpoint.background=false", "monitoring.port=0")
LONG_ROWS = ("model.layers=8", "model.width=256", "model.heads=8", "model.ffn=1024", "batch.global_size=1")
LAYOUTS = {
    "One rank": (1, 1, 1, 1),
    "Tensor 2": (2, 2, 1, 1),
    "Pipeline 2": (2, 1, 2, 1),
    "Data 2, ZeRO-1": (2, 1, 1, 1),
    "Data 2, ZeRO-2": (2, 1, 1, 2),
    "Data 2, ZeRO-3": (2, 1, 1, 3),
}


def peak_mib(ranks: int, *arguments: str) -> float:
    """Of the fullest rank. glibc hands freed tensors back at once, as a GPU's allocator would reuse them."""
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        str(ranks),
        "--master-addr",
        "127.0.0.1",
        "--no-python",
    ]
    command = [
        "env",
        "MALLOC_MMAP_THRESHOLD_=65536",
        *launcher * (ranks > 1),
        sys.executable,
        "-m",
        "benchmarks.peak",
        "train",
        *arguments,
    ]
    ended = subprocess.run(command, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    return max(map(int, re.findall(r"peak KiB (\d+)", ended.stdout))) / 1024


def by_layout(data: str, scratch: str) -> None:
    rows, bare = [], {}
    for name, (ranks, tensor, pipeline, zero) in LAYOUTS.items():
        layout = [
            f"parallel.tensor={tensor}",
            f"parallel.pipeline={pipeline}",
            f"parallel.zero={zero}",
            "parallel.sequence=false",
            "parallel.recompute=false",
            "parallel.offload=false",
        ]
        if tensor not in bare:  # megatron-core is imported only for tensor parallelism.
            bare[tensor] = peak_mib(ranks, "gpt-mini", data, f"out={scratch}/bare-{tensor}", *BARE, *QUIET, *layout)
        measured = peak_mib(ranks, "gpt-mini", data, f"out={scratch}/{name}", *SHAPE, *QUIET, *layout) - bare[tensor]
        (plan,) = make_plans("gpt-mini", [data, *SHAPE, *layout], ranks, "1TiB", 8, device="cpu")
        planned = plan.total_memory_bytes / 2**20
        rows.append(
            {
                "Layout": name,
                "Parameters": f"{plan.parameters / 1e6:.0f}M",
                "Planned, MiB": f"{planned:.0f}",
                "Measured, MiB": f"{measured:.0f}",
                "Error": f"{planned / measured - 1:+.0%}",
            }
        )
        subprocess.run(["rm", "-r", f"{scratch}/{name}"], check=True)
    print_table(rows)


def by_length(data: str, scratch: str, families: Sequence[str]) -> None:
    """One row a step. The peer is left out where it would need tens of gigabytes."""
    rows = []
    for family in families:
        row = {"Family": family}
        for length in (512, 2048, 4096, 8192):
            # Longer spans, so that T5's sentinels suffice.
            settings = [
                data,
                f"data.seq_len={length}",
                "batch.global_size=1",
                *["objective.mean_span=12"] * (family == "t5"),
            ]
            for who in ("ours", "peer")[: 1 if length > 2048 else 2]:
                (row[f"{length}, {who}"],) = (
                    f"{peak:.0f}"
                    for peak in in_new_process(
                        who, f"{family}-mini", "2", *settings, f"out={scratch}/{family}-{length}", plain_allocator=True
                    )
                )
        rows.append(row)
    print_table(rows)


def by_context(data: str, scratch: str, families: Sequence[str], length: int, sizes: Sequence[int]) -> None:
    """The activations are what one long row adds to the peak of a short one on the same layout."""

    def peak(family: str, size: int, tokens: int) -> float:
        settings = [data, f"data.seq_len={tokens}", f"parallel.context={size}", *LONG_ROWS, *QUIET]
        settings += ["objective.mean_span=12"] * (family == "t5")
        return peak_mib(size, f"{family}-tiny", f"out={scratch}/{family}-{size}-{tokens}", *settings)

    rows = []
    for family in families:
        measured = {size: peak(family, size, length) - peak(family, size, 32) for size in (1, *sizes)}
        cells = {f"Context {size}": f"{mib:.0f} MiB ({mib / measured[1]:.2f})" for size, mib in measured.items()}
        rows.append({"Family": family, "Tokens": str(length)} | cells)
    print_table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("by", choices=["layout", "length", "context"])
    parser.add_argument("families", nargs="*", default=FAMILIES, help="for length and context")
    parser.add_argument("--length", type=int, default=4096, help="for context: the tokens of the row")
    parser.add_argument("--sizes", type=int, nargs="+", default=[2, 4], help="for context: those beside 1")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        data = f"data.train={long_document(Path(scratch))}"
        if options.by == "layout":
            by_layout(data, scratch)
        elif options.by == "context":
            by_context(data, scratch, options.families, options.length, options.sizes)
        else:
            by_length(data, scratch, options.families)


if __name__ == "__main__":
    main()
