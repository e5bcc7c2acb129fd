"""T5's bias inside the attention kernels, and the gradient of its table.

A query's bias for a block of keys is a *window* of consecutive entries of the table, which may start anywhere. Loads
are only fast from a multiple of 16 bytes, so the kernels read COPIES copies of the table, each shifted by one more
entry than the last: in one of them the window is aligned. Each copy repeats the table's ends MARGIN times.

An entry's gradient is a sum along diagonals of `ds`. A row of a tile that lies wholly beyond one end of the table is
summed at once. The other rows are stored as they are in a scratch buffer [queries, width], which the same program
reads askew after its loop. Column c of a query's scratch row then stands for entry `c - phase`.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from maskwork.ops.triton.tile_kernels import PADDING, padded, within

COPIES = tl.constexpr(8)
MARGIN = PADDING


@triton.jit
def window_start(copies: T, head: T, entry: T, offsets: T) -> T:
    """Where to read the table from `entry` on. `copies` is [heads, COPIES, padded(offsets) + 2 * MARGIN]."""
    start = tl.minimum(tl.maximum(entry, -MARGIN), offsets - 1) + MARGIN
    copy = head * COPIES + start % COPIES
    return copies + (copy * (padded(offsets) + 2 * MARGIN) + start // COPIES * COPIES)


@triton.jit
def scratch_width(offsets: T, BLOCK_N: tl.constexpr) -> T:
    return (tl.cdiv(offsets - 1, BLOCK_N) + 1) * BLOCK_N


@triton.jit
def set_aside(
    scratch: T, ds: T, entry: T, offsets: T, dfirst: T, dlast: T, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[T, T]:
    """Takes in a tile whose rows start at `entry`. Returns each query's sums for the table's two ends so far."""
    width = scratch_width(offsets, BLOCK_N)
    column = tl.multiple_of(entry + (-entry & (BLOCK_N - 1)), BLOCK_N)
    pointers = scratch + (tl.arange(0, BLOCK_M) * width + column)[:, None] + tl.arange(0, BLOCK_N)[None, :]
    tl.store(pointers, ds, within(column, 0, width)[:, None])
    total = tl.sum(ds, 1)
    return dfirst + tl.where(column < 0, total, 0.0), dlast + tl.where(column >= width, total, 0.0)


@triton.jit
def sum_diagonals(
    dtable: T, scratch: T, dfirst: T, dlast: T, shift: T, span: tl.tuple, offsets: T, BLOCK_N: tl.constexpr
) -> None:
    """Writes one block of queries' share of the table's gradient. Only what the span's tiles wrote is read."""
    first, _, _, end = span
    width = scratch_width(offsets, BLOCK_N)
    phase = -shift & (BLOCK_N - 1)
    low = tl.maximum(first * BLOCK_N + shift, -phase)
    high = tl.maximum(tl.minimum(end * BLOCK_N + shift, width - phase), low)
    n = tl.arange(0, BLOCK_N)
    askew = scratch + ((tl.arange(0, shift.shape[0]) * width + phase)[:, None] + n[None, :])
    before, beyond = tl.zeros((BLOCK_N,), tl.float32), tl.zeros((BLOCK_N,), tl.float32)
    tl.debug_barrier()  # Each thread reads what the program's other threads wrote.
    for start in range(-BLOCK_N, width, BLOCK_N):
        entry = start + n
        ds = tl.load(askew + start, within(entry[None, :], low[:, None], high[:, None]), 0.0)
        total = tl.sum(ds.to(tl.float32), 0)
        tl.store(dtable + entry, total, (entry > 0) & (entry < offsets - 1))
        before += tl.where(entry <= 0, total, 0.0)
        beyond += tl.where(entry >= tl.maximum(offsets - 1, 1), total, 0.0)
    first_total, last_total = tl.sum(dfirst) + tl.sum(before), tl.sum(dlast) + tl.sum(beyond)
    tl.store(dtable, first_total, offsets > 1)
    tl.store(dtable + offsets - 1, tl.where(offsets > 1, last_total, first_total + last_total))
