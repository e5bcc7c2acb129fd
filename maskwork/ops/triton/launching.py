"""The one place where kernels are launched, so that a compiler check can see every launch."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch import Tensor

from maskwork.ops.randomness import Dropout

_COMPILERS = 8
_only_compiles = ContextVar("only_compiles", default=False)


def launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
    if all(grid):
        # By position, as Python takes quadratic time to match dozens of keywords. What is left are the options.
        by_position = [arguments.pop(name) for name in kernel.arg_names]
        kernel.run(*by_position, grid=grid, warmup=_only_compiles.get(), **arguments)


def compile_ahead(calls: Iterable[Callable[[], object]]) -> None:
    """Compile the kernels that these calls launch, in several threads, and run none of them.

    Their tensors are left unwritten, even those that an input keeps, so the inputs are of no further use.
    Whatever goes wrong here will go wrong again, and be reported, when the call is made in earnest.
    """
    token = _only_compiles.set(True)
    try:
        with ThreadPoolExecutor(_COMPILERS) as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
            for call in calls:
                with suppress(Exception):
                    call()
    finally:
        _only_compiles.reset(token)


def runs_assembly() -> bool:
    """Triton's interpreter runs no inline assembly."""
    return not triton.knobs.runtime.interpret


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
