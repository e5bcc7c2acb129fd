"""The one place where kernels are launched, so that a compiler check can see every launch."""

from typing import Any

import torch
from torch import Tensor

from maskwork.ops.randomness import Dropout


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    if all(grid):
        kernel[grid](**arguments)


def dense(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def dropout_arguments(drop: Dropout | None, like: Tensor) -> dict[str, Any]:
    """Dropout is a branch at run time, which halves the variants to compile. A scale of 1 turns it off."""
    if drop is None:
        return {
            "places": like.new_empty(1, dtype=torch.int64),
            "drop_key": 1 << 62,
            "drop_offset": 0,
            "drop_threshold": 0,
            "drop_scale": 1.0,
        }
    return {
        "places": drop.places.contiguous(),
        "drop_key": drop.key,
        "drop_offset": drop.offset,
        "drop_threshold": drop.threshold,
        "drop_scale": drop.scale,
    }


UNSPECIALISED = ["drop_key", "drop_offset", "drop_threshold", "rows", "queries", "keys", "offsets", "zero", "heads"]
"""Triton would otherwise compile again whenever one of these is 1 or a multiple of 16."""
