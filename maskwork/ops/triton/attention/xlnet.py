"""XLNet's position and segment terms, as a dense bias for the attention kernels, and the way back from its gradient.

The position term is a product of queries and position keys, a score per query and *offset*. Attention wants it per
query and *key*, which shifts each row by its query's position. Here that shift is only an address: a tile by offset is
written to, or read from, the dense matrix askew. Queries may therefore stand anywhere, as the query stream's do.
Only the keys within each block's span are touched, in blocks of the same size as `forward` has.

The kernels of this file take the queries in their order, so each row of a tile is aligned differently, and moves an
element at a time. They serve short rows and the plain path; `xlnet_sorted.py` has the fast ones.

u, v and w are `content_bias`, `position_bias` and `segment_bias`. A softmax ignores what is added to a whole row, so
the segment term is just a *contrast* for the keys of the query's own segment. Without segments, its arguments are None.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from maskwork.ops.triton.attention.tiles import (
    dense_tile,
    dot,
    inside,
    load_block,
    load_shift,
    load_span,
    padded,
    program,
    store_block,
    within,
)
from maskwork.ops.triton.launching import UNSPECIALISED


@triton.jit
def load_vector(vectors: T, head: T, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> T:
    """One head's row of [heads, HEAD_DIM], as [1, BLOCK_D]."""
    channel = tl.arange(0, BLOCK_D)
    return tl.load(vectors + head * HEAD_DIM + channel, channel < HEAD_DIM, 0.0).to(tl.float32)[None, :]


@triton.jit
def _add_to_vector(vectors: T, head: T, block: T, HEAD_DIM: tl.constexpr) -> None:
    """Adds the sum of a block's rows to one head's row."""
    channel = tl.arange(0, block.shape[1])
    tl.atomic_add(vectors + head * HEAD_DIM + channel, tl.sum(block, 0), channel < HEAD_DIM, sem="relaxed")


@triton.jit
def _segment_difference(segment_keys: T, head: T, heads: T, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> T:
    same = load_vector(segment_keys, head, HEAD_DIM, BLOCK_D)
    return same - load_vector(segment_keys, heads + head, HEAD_DIM, BLOCK_D)


@triton.jit
def contrast_of(q_i: T, segment_bias: T, segment_keys: T, head: T, heads: T, HEAD_DIM: tl.constexpr) -> T:
    segment_q = q_i + load_vector(segment_bias, head, HEAD_DIM, q_i.shape[1])
    return tl.sum(segment_q * _segment_difference(segment_keys, head, heads, HEAD_DIM, q_i.shape[1]), 1)


@triton.jit
def complete_dq(
    dq_content: T, dq_position: T, dcontrast_i: T, q_i: T, segment_bias: T, segment_keys: T,
    dcontent_bias: T, dposition_bias: T, dsegment_bias: T, dsegment_keys: T, head: T, heads: T, HEAD_DIM: tl.constexpr,
) -> T:  # fmt: skip
    """A block of dq from its three parts. It also adds to the fp32 gradients of the four vectors."""
    _add_to_vector(dcontent_bias, head, dq_content, HEAD_DIM)
    _add_to_vector(dposition_bias, head, dq_position, HEAD_DIM)
    dq_i = dq_content + dq_position
    if segment_keys is not None:
        dq_segment = dcontrast_i[:, None] * _segment_difference(segment_keys, head, heads, HEAD_DIM, q_i.shape[1])
        _add_to_vector(dsegment_bias, head, dq_segment, HEAD_DIM)
        dq_i += dq_segment
        ddifference = dcontrast_i[:, None] * (q_i + load_vector(segment_bias, head, HEAD_DIM, q_i.shape[1]))
        _add_to_vector(dsegment_keys, head, ddifference, HEAD_DIM)
        _add_to_vector(dsegment_keys, heads + head, -ddifference, HEAD_DIM)
    tl.debug_barrier()  # Every thread has read its part from `dq` before any overwrites it.
    return dq_i


@triton.jit
def add_to_position_keys(
    dposition_keys: T, table: T, first: T, block: T, head: T, heads: T, offsets: T, HEAD_DIM: tl.constexpr
) -> None:
    """Adds a block to the fp32 gradient of one table's keys, from the offset `first` on."""
    entries = (table * offsets + first + tl.arange(0, block.shape[0])[:, None]) * heads + head
    pointers = dposition_keys + entries * HEAD_DIM + tl.arange(0, block.shape[1])[None, :]
    tl.atomic_add(pointers, block, inside(first, offsets, block.shape[0], HEAD_DIM, block.shape[1]), sem="relaxed")


@triton.jit
def _span_keys(spans: T, row: T, block: T, queries: T, keys: T, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> T:
    """The range of keys that a block of queries does not skip."""
    first, _, _, end = load_span(spans, row, block, queries, BLOCK_M)
    return first * BLOCK_N, tl.minimum(end * BLOCK_N, keys)


@triton.jit(do_not_specialize=UNSPECIALISED)
def relative_bias(
    q: T, content_q: T, bias: T, contrast: T, spans: T, stride_qb: T, stride_qm: T,
    content_bias: T, position_bias: T, position_keys: T, table_of_row: T, query_position: T, zero: T, offsets: T,
    segment_bias: T, segment_keys: T, scale: T, queries: T, keys: T, heads: T,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """`bias` and `contrast`, and `content_q` = q + u, which the attention kernels take as their queries."""
    row, head, block = program(queries, heads, BLOCK_M)
    start_m = block * BLOCK_M
    m, n = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    q += row * stride_qb + head * HEAD_DIM
    content_q += (row * queries * heads + head) * HEAD_DIM
    position_keys += (tl.load(table_of_row + row) * offsets * heads + head) * HEAD_DIM

    q_i = load_block(q, stride_qm, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D)
    u = load_vector(content_bias, head, HEAD_DIM, BLOCK_D)
    store_block(content_q, heads * HEAD_DIM, start_m, queries, q_i + u, HEAD_DIM)
    position_q = (q_i + load_vector(position_bias, head, HEAD_DIM, BLOCK_D)).to(q_i.dtype)
    if segment_keys is not None:
        contrast_i = contrast_of(q_i, segment_bias, segment_keys, head, heads, HEAD_DIM)
        tl.store(contrast + (row * heads + head) * padded(queries) + start_m + m, contrast_i * scale)

    shift = load_shift(query_position, zero, row, start_m + m, queries)
    low, high = _span_keys(spans, row, block, queries, keys, BLOCK_M, BLOCK_N)
    askew = n[None, :] - shift[:, None]
    for band in range(tl.maximum(low + tl.min(shift), 0), high + tl.max(shift), BLOCK_N):
        r = load_block(position_keys, heads * HEAD_DIM, band, offsets, BLOCK_N, HEAD_DIM, BLOCK_D)
        tile = dense_tile(bias, row * heads + head, start_m, band, m, n, queries, keys) - shift[:, None]
        tl.store(tile, dot(position_q, tl.trans(r)) * scale, within(band + askew, low, high))


@triton.jit(do_not_specialize=UNSPECIALISED)
def relative_backward_queries(
    q: T, dq: T, dbias: T, dcontrast: T, spans: T, stride_qb: T, stride_qm: T, stride_dqb: T, stride_dqm: T,
    dcontent_bias: T, dposition_bias: T, dsegment_bias: T, dsegment_keys: T,
    position_keys: T, table_of_row: T, query_position: T, zero: T, offsets: T,
    segment_bias: T, segment_keys: T, scale: T, queries: T, keys: T, heads: T,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Completes `dq`, which holds the gradient of `content_q`."""
    row, head, block = program(queries, heads, BLOCK_M)
    start_m = block * BLOCK_M
    m, n = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    q += row * stride_qb + head * HEAD_DIM
    dq += row * stride_dqb + head * HEAD_DIM
    position_keys += (tl.load(table_of_row + row) * offsets * heads + head) * HEAD_DIM

    shift = load_shift(query_position, zero, row, start_m + m, queries)
    low, high = _span_keys(spans, row, block, queries, keys, BLOCK_M, BLOCK_N)
    askew = n[None, :] - shift[:, None]
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for band in range(tl.maximum(low + tl.min(shift), 0), high + tl.max(shift), BLOCK_N):
        tile = dense_tile(dbias, row * heads + head, start_m, band, m, n, queries, keys) - shift[:, None]
        ds = tl.load(tile, within(band + askew, low, high), 0)
        acc = dot(ds, load_block(position_keys, heads * HEAD_DIM, band, offsets, BLOCK_N, HEAD_DIM, BLOCK_D), acc)

    dq_content = load_block(dq, stride_dqm, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D).to(tl.float32)
    q_i = load_block(q, stride_qm, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D)
    per_query = (row * heads + head) * padded(queries) + start_m + m
    dcontrast_i = None if segment_keys is None else tl.load(dcontrast + per_query) * scale
    dq_i = complete_dq(
        dq_content, acc * scale, dcontrast_i, q_i, segment_bias, segment_keys,
        dcontent_bias, dposition_bias, dsegment_bias, dsegment_keys, head, heads, HEAD_DIM,
    )  # fmt: skip
    store_block(dq, stride_dqm, start_m, queries, dq_i, HEAD_DIM)


@triton.jit(do_not_specialize=UNSPECIALISED)
def relative_backward_keys(
    q: T, dbias: T, dposition_keys: T, spans: T, stride_qb: T, stride_qm: T,
    position_bias: T, table_of_row: T, query_position: T, zero: T, offsets: T,
    scale: T, queries: T, keys: T, heads: T,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BAND: tl.constexpr,
) -> None:  # fmt: skip
    """Adds one row's share to the fp32 gradient of the position keys. A program owns BAND offsets."""
    row, head, block = program(offsets, heads, BAND)
    band = block * BAND
    m, n = tl.arange(0, BLOCK_M), tl.arange(0, BAND)
    q += row * stride_qb + head * HEAD_DIM
    v = load_vector(position_bias, head, HEAD_DIM, BLOCK_D)

    acc = tl.zeros((BAND, BLOCK_D), tl.float32)
    for block_m in range(tl.cdiv(queries, BLOCK_M)):
        start_m = block_m * BLOCK_M
        shift = load_shift(query_position, zero, row, start_m + m, queries)
        low, high = _span_keys(spans, row, block_m, queries, keys, BLOCK_M, BLOCK_N)
        reaches_band = (low + shift < band + BAND) & (high + shift > band)
        if tl.max(reaches_band.to(tl.int32)) > 0:
            tile = dense_tile(dbias, row * heads + head, start_m, band, m, n, queries, keys) - shift[:, None]
            ds = tl.load(tile, within(band + n[None, :] - shift[:, None], low, high), 0)
            q_i = load_block(q, stride_qm, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D)
            acc = dot(tl.trans(ds), (q_i + v).to(q_i.dtype), acc)

    add_to_position_keys(dposition_keys, tl.load(table_of_row + row), band, acc * scale, head, heads, offsets, HEAD_DIM)
