"""What the kernels that work a row at a time share. A missing tensor is None.

A program takes every `num_programs`-th row, so it hashes its columns once and sums gradients in registers.
"""

from itertools import zip_longest
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from maskwork.ops.main_grad import VectorGradients
from maskwork.ops.randomness import Dropout
from maskwork.ops.triton import launching
from maskwork.ops.triton.hashing import kept_share, row_words

PROGRAMS = 1024
"""The most programs that share the rows, where each keeps sums."""
BLOCK_COLUMNS = 1024
"""The columns that a program takes at once, unless it needs a whole row."""
_SUM_COLUMNS = 32


@triton.jit
def load_fp32(tensor: T, offsets: T, mask: T) -> T:
    return tl.load(tensor + offsets, mask, 0.0).to(tl.float32)


@triton.jit
def apply_dropout(x: T, row: T, words: T, drop_ids: T, key: T, threshold: T, scale: T) -> T:
    if scale != 1:
        x *= kept_share(row_words(key, tl.load(drop_ids + row), 0), words, threshold, scale)
    return x


def launch_over_rows(kernel: Any, like: Tensor, drop: Dropout | None, **arguments: Any) -> None:
    """Launch a kernel whose block holds a whole row of `like`."""
    block, sums = launching.power_of_two(like.shape[1]), arguments.get("sums")
    # Timed on an H100. One warp sums a row without a barrier, and programs that keep no sums cost nothing.
    warps = 1 if block <= 1024 else min(16, block // 512)
    programs = min(len(like), 4 * PROGRAMS) if sums is None else len(sums)
    launch_with_dropout(kernel, (programs,), like, drop, BLOCK=block, num_warps=warps, **arguments)


def launch_with_dropout(
    kernel: Any, grid: tuple[int, ...], like: Tensor, drop: Dropout | None, **arguments: Any
) -> None:
    """Launch a kernel over a matrix of the shape of `like`."""
    rows, channels = like.shape
    arguments = {name: x.contiguous() if isinstance(x, Tensor) else x for name, x in arguments.items()}
    launching.launch(kernel, grid, rows=rows, channels=channels, **arguments, **launching.dropout_arguments(drop, like))


def partial_sums(like: Tensor, count: int) -> Tensor:
    """Room for each program's sums over its rows: fp32 [programs, count, channels]."""
    return like.new_empty(min(len(like), PROGRAMS), count, like.shape[1], dtype=torch.float32)


@triton.jit(do_not_specialize=["first", "second", "third", "programs"])
def add_partial_sums(sums: T, first: T, second: T, third: T, programs: T, channels: T, BLOCK: tl.constexpr) -> None:
    """Adds `sums[:, 0]`, summed over its programs in a fixed order, to `first`; and so on."""
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    kind, kinds = tl.program_id(1), tl.num_programs(1)
    partial = tl.zeros((128, BLOCK), tl.float32)
    for start in range(0, programs, 128):
        program = start + tl.arange(0, 128)[:, None]
        mask = (program < programs) & (column < channels)
        partial += tl.load(sums + (program * kinds + kind) * channels + column, mask, 0.0)
    total = tl.sum(partial, 0)
    _add_to(first, total, column, (column < channels) & (kind == 0))
    _add_to(second, total, column, (column < channels) & (kind == 1))
    _add_to(third, total, column, (column < channels) & (kind == 2))


@triton.jit
def _add_to(vector: T, values: T, column: T, mask: T) -> None:
    if vector is not None:
        tl.store(vector + column, tl.load(vector + column, mask) + values, mask)


def finish_sums(sums: Tensor, gradients: VectorGradients) -> list[Tensor | None]:
    """From `partial_sums` to the gradients that autograd is to get. One launch adds them all to their `main_grad`."""
    if not gradients.all_have_totals:
        return gradients.deposit(sums.sum(0).unbind())
    programs, kinds, channels = sums.shape
    if any(gradients.wanted):
        totals = dict(zip_longest(("first", "second", "third"), gradients.totals))
        grid = ((channels + _SUM_COLUMNS - 1) // _SUM_COLUMNS, kinds)
        launching.launch(
            add_partial_sums, grid, sums=sums, programs=programs, channels=channels, BLOCK=_SUM_COLUMNS, **totals
        )
    return [None] * kinds
