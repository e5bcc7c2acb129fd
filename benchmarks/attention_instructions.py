"""Count the attention kernels' sm_90 instructions per score, without a GPU: bf16, heads of 64.

These are static counts of the compiled code, not timings. One instruction of one thread counts as one.
"""

import argparse
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
import triton

from benchmarks.compile_kernels import compile_launch, inspect_binary, resources
from maskwork.ops.cases import Cases
from maskwork.ops.fused.attention import FusedAttention
from maskwork.ops.triton import launching
from maskwork.ops.triton.attention.launches import TritonAttention

SCHEMES: dict[str, dict[str, Any]] = {
    "plain": {},
    "t5": {"terms": "offset"},
    "xlnet": {"terms": "segments"},
    "bert": {"bias": True},
    "gpt": {"p": 0, "bias": True},
    "global": {"p": 0, "rotary": True},
    "window": {"radius": 64, "p": 0, "rotary": True},
    "grouped": {"group": 3, "p": 0, "rotary": True},
    "private": {"pattern": "copies", "p": 0, "rotary": True},
}
"""The first four have dropout. The last four are as in ModernBERT's two kinds of layer, Llama and block diffusion."""
LENGTH = 512
"""The number of keys over which work that is not per score is spread."""
T5_TURNS = (6, 3)
"""How often the two loops that sum T5's diagonals go round, for its 257 offsets."""


@dataclass(frozen=True)
class Count:
    """One launch. `full` and `masked` are per score of such a tile, over all of the kernel's loops."""

    phase: str
    kernel: str
    full: float
    masked: float
    outside: float
    """What runs once a program, before and after the loops, per score."""
    opcodes: Counter[str]
    resources: dict[str, int]


def disassemble(compiled: Any) -> tuple[list[str], list[range]]:
    """A binary's opcodes, and the positions of its loops in their order."""
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in inspect_binary(compiled, triton.knobs.nvidia.nvdisasm.path, "-c").splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(opcodes)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@\S+\s+)?(\w+)", line):
            opcodes.append(instruction[1])
            # A label that is already known lies behind. Every kernel ends in a branch to itself, which is no loop.
            target = re.search(r"BRA.*(\.L_x_\d+)", line)
            if target and target[1] in labels and labels[target[1]] < len(opcodes) - 1:
                loops.append(range(labels[target[1]], len(opcodes)))
    return opcodes, loops


def count_launch(phase: str, kernel: Any, arguments: dict[str, Any]) -> Count:
    compiled = compile_launch(kernel, arguments, 90)
    opcodes, loops = disassemble(compiled)
    name, threads = kernel.__name__, 32 * arguments["num_warps"]
    block_m, block_n = arguments["BLOCK_M"], arguments.get("BAND") or arguments.get("BLOCK_N", 1)
    owned = block_n if name.endswith("keys") else block_m
    # A loop for each kind of tile, where the kernel tells them apart.
    kinds = 2 - arguments.get("FIRST_KIND", 1)
    per_score = [len(loop) * threads / (block_m * block_n) for loop in loops[:kinds]] or [0.0]
    if name.startswith(("relative", "sorted")):
        # A block of queries needs about its own length in offsets more than there are keys.
        per_score = [count * (LENGTH + block_m) / LENGTH for count in per_score]
    once = len(opcodes) - sum(map(len, loops))
    if name == "backward_queries" and loops[kinds:]:
        sums_of_t5 = sum(len(loop) * turns for loop, turns in zip(loops[kinds:], T5_TURNS, strict=True))
        per_score = [count + sums_of_t5 * threads / (owned * LENGTH) for count in per_score]
    if name == "backward_keys":
        # Only one program a head runs its later loops. They count as run once by all, which comes to more.
        once = (len(opcodes) - sum(map(len, loops[:kinds]))) / arguments["GROUP"]  # A program serves that many heads.
    if name in ("relative_backward_keys", "sorted_backward_keys"):
        once *= 2  # There are twice as many offsets as keys.
    full, masked, outside = per_score[0], per_score[-1], once * threads / (owned * LENGTH)
    return Count(phase, name, full, masked, outside, Counter(opcodes), resources(compiled))


def count_instructions(scheme: str, kernels: TritonAttention | None = None) -> list[Count]:
    """A count for each launch of one layer that works on scores, under one of the SCHEMES."""
    counts: list[Count] = []
    phase = "forward"

    def instead(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        if "BLOCK_M" in arguments:
            counts.append(count_launch(phase, kernel, arguments))

    cases, options = Cases(dtype=torch.bfloat16), dict(SCHEMES[scheme])
    projection = {name: options.pop(name, False) for name in ("rotary", "bias")}
    case = cases.projected(cases.attention(1, 128, 128, 6, 64, **options), **projection)
    with mock.patch.object(launching, "launch", instead):
        [out] = case.call(FusedAttention(kernels or TritonAttention()).attention)
        phase = "backward"
        out.backward(torch.zeros_like(out))
    return counts


def totals(counts: list[Count], phase: str) -> tuple[float, float]:
    """A pass's instructions per score on full tiles and on masked ones, over all its launches."""
    chosen = [count for count in counts if count.phase == phase]
    return sum(count.full for count in chosen), sum(count.masked for count in chosen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=list(SCHEMES))
    parser.add_argument("--plain", action="store_true", help="the kernels that take over if the fast ones fail")
    arguments = parser.parse_args()
    print(f"{'':<44}{'full':>6}{'masked':>8}{'outside':>9}{'registers':>11}{'spilled':>9}{'shared':>8}")
    for scheme in arguments.schemes:
        counts = count_instructions(scheme, TritonAttention(plain=arguments.plain))
        for count in counts:
            print(
                f"{scheme:<8}{count.phase:<10}{count.kernel:<26}{count.full:6.1f}{count.masked:8.1f}{count.outside:9.1f}",
                "{registers:10}{spilled:9}{shared:8}".format(**count.resources),
            )
        for phase in ("forward", "backward"):
            full, masked = totals(counts, phase)
            outside = sum(count.outside for count in counts if count.phase == phase)
            print(f"{scheme:<8}{phase:<10}{'ALL':<26}{full:6.1f}{masked:8.1f}{outside:9.1f}")


if __name__ == "__main__":
    main()
