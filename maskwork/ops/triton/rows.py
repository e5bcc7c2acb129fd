"""What the kernels that work a row at a time share. A missing tensor is None.

A program takes every `num_programs`-th row, so it hashes its columns once and sums gradients in registers.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from maskwork.ops.randomness import Dropout
from maskwork.ops.triton import launching
from maskwork.ops.triton.hashing import kept_share, row_words

PROGRAMS = 1024
"""The most programs that share the rows."""
BLOCK_COLUMNS = 1024
"""The columns that a program takes at once, unless it needs a whole row."""


@triton.jit
def load_fp32(tensor: T, offsets: T, mask: T) -> T:
    return tl.load(tensor + offsets, mask, 0.0).to(tl.float32)


@triton.jit
def apply_dropout(x: T, row: T, words: T, places: T, key: T, threshold: T, scale: T) -> T:
    if scale != 1:
        x *= kept_share(row_words(key, tl.load(places + row), 0), words, threshold, scale)
    return x


def launch_over_rows(kernel: Any, like: Tensor, drop: Dropout | None, block: int, **arguments: Any) -> None:
    """Launch a kernel over a matrix of the shape of `like`, in blocks of `block` columns."""
    rows, channels = like.shape
    arguments = {name: x.contiguous() if isinstance(x, Tensor) else x for name, x in arguments.items()}
    arguments |= launching.dropout_arguments(drop, like)
    grid = (min(rows, PROGRAMS), triton.cdiv(channels, block))
    warps = min(16, max(1, block // 256))
    launching.launch(kernel, grid, rows=rows, channels=channels, BLOCK=block, num_warps=warps, **arguments)


def partial_sums(like: Tensor, count: int) -> Tensor:
    """Room for each program's sums over its rows: fp32 [programs, count, channels]."""
    return like.new_empty(min(len(like), PROGRAMS), count, like.shape[1], dtype=torch.float32)
