"""The one place where kernels are launched, so that a compiler check can see every launch."""

from typing import Any

import torch
from torch import Tensor

from maskwork.ops.randomness import Dropout


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    if all(grid):
        # By position, as Python takes quadratic time to match dozens of keywords. What is left are the options.
        by_position = [arguments.pop(name) for name in kernel.arg_names]
        kernel[grid](*by_position, **arguments)


def power_of_two(at_least: int) -> int:
    """Triton's own takes microseconds, as it also serves inside kernels."""
    return 1 << (at_least - 1).bit_length()


def dropout_arguments(drop: Dropout | None, like: Tensor) -> dict[str, Any]:
    """Dropout is a branch at run time, which halves the variants to compile. A scale of 1 turns it off."""
    if drop is None:
        unused = like.new_empty(1, dtype=torch.int64)
        return {"drop_ids": unused, "drop_key": unused, "drop_offset": 0, "drop_threshold": 0, "drop_scale": 1.0}
    return {
        "drop_ids": drop.ids.contiguous(),
        "drop_key": drop.key,
        "drop_offset": drop.offset,
        "drop_threshold": drop.threshold,
        "drop_scale": drop.scale,
    }


UNSPECIALISED = [
    "drop_key", "drop_offset", "drop_threshold", "rows", "queries", "keys", "offsets", "zero", "heads", "radius",
]  # fmt: skip
"""Triton would otherwise compile again whenever one of these is 1 or a multiple of 16, or lies at such an address."""
