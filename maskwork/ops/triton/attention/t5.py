"""T5's bias inside the attention kernels, and the gradient of its table.

Here the table has an entry per offset; `shift_copies` and `sum_by_bucket` lead from the model's buckets and back.

A query's bias for a block of keys is a *window* of consecutive entries of the table, which may start anywhere. Loads
are only fast from a multiple of 16 bytes, so the kernels read COPIES copies of the table, each shifted by one more
entry than the last: in one of them the window is aligned. Each copy repeats the table's ends MARGIN times.

An entry's gradient is a sum along diagonals of `ds`. A row of a tile that lies wholly beyond one end of the table is
summed at once. The other rows are stored as they are in a scratch buffer [queries, width], where column c of a query's
row stands for entry `c - phase`. After its loop the same program undoes the phases in two steps. Aligned loads undo the
multiple of COPIES in each phase, and a product sums the rows that have the same *residue*. That leaves only COPIES rows
to read askew.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from maskwork.ops.triton.attention.tiles import PADDING, dot, padded, within

COPIES = tl.constexpr(8)
MARGIN = tl.constexpr(2 * PADDING.value)
_CHUNK = tl.constexpr(16)
_BAND = tl.constexpr(64)
"""The fewest rows of a product on Hopper. No block of keys is longer."""


@triton.jit(do_not_specialize=["offsets", "heads"])
def shift_copies(copies: T, table: T, buckets: T, offsets: T, heads: T) -> None:
    """Fills `copies` [heads, COPIES, padded(offsets) + 2 * MARGIN], PADDING columns of a head in each program."""
    head, column = tl.program_id(0), tl.program_id(1) * PADDING + tl.arange(0, PADDING)[None, :]
    copy = tl.arange(0, COPIES)[:, None]
    bucket = tl.load(buckets + tl.minimum(tl.maximum(column - MARGIN + copy, 0), offsets - 1))
    pointers = copies + (head * COPIES + copy) * (padded(offsets) + 2 * MARGIN) + column
    tl.store(pointers, tl.load(table + bucket * heads + head))


@triton.jit
def load_bias(copies: T, head: T, shift: T, start_n: T, offsets: T, BLOCK_N: tl.constexpr) -> T:
    """A tile [queries, keys]. A query reads the same copy for every block of keys, so a loop only moves along it."""
    residue = shift & (COPIES - 1)
    rows = copies + ((head * COPIES + residue) * (padded(offsets) + 2 * MARGIN) + MARGIN)
    start = tl.multiple_of(tl.minimum(tl.maximum(shift - residue + start_n, -MARGIN), padded(offsets)), COPIES)
    return tl.load(rows[:, None] + (start[:, None] + tl.arange(0, BLOCK_N)[None, :]))


@triton.jit
def scratch_width(offsets: T, BLOCK_N: tl.constexpr) -> T:
    return (tl.cdiv(offsets - 1, BLOCK_N) + 1) * BLOCK_N


@triton.jit
def set_aside(
    scratch: T, ds: T, shift: T, start_n: T, offsets: T, dfirst: T, dlast: T,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[T, T]:  # fmt: skip
    """Takes in a tile. Returns each query's sums for the table's two ends so far."""
    width = scratch_width(offsets, BLOCK_N)
    column = tl.multiple_of(shift + (-shift & (BLOCK_N - 1)) + start_n, BLOCK_N)
    pointers = scratch + (tl.arange(0, BLOCK_M) * width + column)[:, None] + tl.arange(0, BLOCK_N)[None, :]
    tl.store(pointers, ds, within(column, 0, width)[:, None])
    total = tl.sum(ds, 1)
    return dfirst + tl.where(column < 0, total, 0.0), dlast + tl.where(column >= width, total, 0.0)


@triton.jit
def _residue_rows(residues: T, residue: T, width: T) -> T:
    """Column 0 of this program's rows in `residues` [programs, COPIES, PADDING + padded(width)]."""
    return residues + (tl.program_id(0).to(tl.int64) * COPIES + residue) * (PADDING + padded(width)) + PADDING


@triton.jit
def sum_by_residue(residues: T, scratch: T, shift: T, span: tl.tuple, offsets: T, BLOCK_N: tl.constexpr) -> None:
    """Afterwards column c of row r stands for entry `c - r`. Only what the span's tiles wrote is read."""
    tl.static_assert(BLOCK_N <= _BAND)
    first, _, _, end = span
    width = scratch_width(offsets, BLOCK_N)
    phase = -shift & (BLOCK_N - 1)
    first_tile = (shift + phase) // BLOCK_N
    low = tl.maximum(first_tile + first, 0) * BLOCK_N
    high = tl.minimum((first_tile + end) * BLOCK_N, width)
    # A product has at least 16 columns, of which the last are zero here.
    band, residue = tl.arange(0, _BAND), tl.arange(0, 16)[None, :]
    has_residue = (phase[:, None] % COPIES == residue).to(scratch.dtype.element_ty)
    rows = scratch + tl.arange(0, shift.shape[0])[:, None] * width
    tl.debug_barrier()  # Each thread reads what the program's other threads wrote.
    for block in range(-1, tl.cdiv(width, _BAND)):
        column = block * _BAND + (phase // COPIES * COPIES)[:, None] + band[None, :]
        ds = tl.load(rows + column, (column >= low[:, None]) & (column < high[:, None]), 0.0)
        pointers = _residue_rows(residues, residue, width) + (block * _BAND + band[:, None])
        tl.store(pointers, dot(tl.trans(ds), has_residue), residue < COPIES)


@triton.jit
def sum_diagonals(share: T, residues: T, dfirst: T, dlast: T, offsets: T, BLOCK_N: tl.constexpr) -> None:
    """Writes one block of queries' share of the table's gradient."""
    width = scratch_width(offsets, BLOCK_N)
    residue = tl.arange(0, COPIES)[:, None]
    before, beyond = tl.zeros((PADDING,), tl.float32), tl.zeros((PADDING,), tl.float32)
    tl.debug_barrier()  # As in `sum_by_residue`.
    for start in range(-_BAND, width, PADDING):
        entry = start + tl.arange(0, PADDING)
        column = entry[None, :] + residue
        total = tl.sum(tl.load(_residue_rows(residues, residue, width) + column, column < width, 0.0), 0)
        tl.store(share + entry, total, (entry > 0) & (entry < offsets - 1))
        before += tl.where(entry <= 0, total, 0.0)
        beyond += tl.where(entry >= tl.maximum(offsets - 1, 1), total, 0.0)
    first_total, last_total = tl.sum(dfirst) + tl.sum(before), tl.sum(dlast) + tl.sum(beyond)
    tl.store(share, first_total, offsets > 1)
    tl.store(share + offsets - 1, tl.where(offsets > 1, last_total, first_total + last_total))


@triton.jit
def sum_by_bucket(
    dtable: T, shares: T, buckets: T, head: T, heads: T, share_count: T, offsets: T, bucket_count: T
) -> None:
    """Writes a head's column of `dtable` [buckets, heads], from `shares` [heads, share_count, padded(offsets)].

    The padding is never written. It is summed too, so that loads stay whole vectors, and then belongs to no bucket.
    Under the interpreter, numpy may warn that those unused sums overflow.
    """
    shares += head.to(tl.int64) * share_count * padded(offsets)
    for first_bucket in range(0, bucket_count, _CHUNK):
        bucket = first_bucket + tl.arange(0, _CHUNK)
        total = tl.zeros((_CHUNK,), tl.float32)
        for first_entry in range(0, offsets, PADDING):
            entry = first_entry + tl.arange(0, PADDING)
            sums = tl.zeros((_CHUNK, PADDING), tl.float32)
            for first_share in range(0, share_count, _CHUNK):
                share = first_share + tl.arange(0, _CHUNK)[:, None]
                sums += tl.load(shares + share * padded(offsets) + entry[None, :], share < share_count, 0.0)
            belongs = tl.load(buckets + entry, entry < offsets, -1)[None, :] == bucket[:, None]
            total += tl.sum(tl.where(belongs, tl.sum(sums, 0)[None, :], 0.0), 1)
        tl.store(dtable + bucket * heads + head, total, bucket < bucket_count)
