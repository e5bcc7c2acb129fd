"""XLNet's terms with every load and store aligned. `xlnet.py` explains the terms, and is the plain path.

Askew, a query's row of a tile is aligned only if the tile's first offset and the query's shift are equal modulo ALIGN.
So the queries of all rows are sorted into *groups*, by their table of position keys and by that residue, and within a
group by their shift. A block takes queries of one group, from any rows, and starts its tiles at the group's residue.
Its shifts are close together too, so it needs few more offsets than there are keys.

In the backward pass, `backward_keys` overwrites the bias with its gradient. All of dq is then two products with that
matrix, and no softmax is computed a second time.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from maskwork.distributed.cuda_graphs import device_cache
from maskwork.ops.attention_inputs import XLNetRelativeBias
from maskwork.ops.triton.attention.selects import add_where_equal
from maskwork.ops.triton.attention.tiles import (
    PADDING,
    dense_tile,
    dot,
    load_block,
    load_padded,
    load_span,
    padded,
    program,
    store_block,
)
from maskwork.ops.triton.attention.xlnet import add_to_position_keys, complete_dq, contrast_of, load_vector
from maskwork.ops.triton.launching import UNSPECIALISED

ALIGN = tl.constexpr(16)
"""In 16 bits, one sector of memory."""
RUN = 512
"""Each group is padded to a multiple of this many slots, which one program sums the position keys' gradient over."""
_GROUP, _ROW, _INDEX, _LINE, _SHIFT, _FIRST, _END = map(tl.constexpr, range(7))
"""The rows of an `order`. A query's line is its row in the first head's dense matrices. The last three count ALIGNs:
its shift, and the range of offsets that its span needs, all less the residue."""


def sort_queries(terms: XLNetRelativeBias, spans: Tensor, heads: int, own: int, step: int) -> Tensor:
    """The `order`, int32 [7, slots], with -1 in the slots that pad a group. Its size depends on no device value."""
    (rows, queries), align = terms.query_position.shape, ALIGN.value
    count, groups = rows * queries, len(terms.position_keys) * align
    token, row, index, line, each_group, round_up = _query_indices(rows, queries, heads, groups, own, spans.device)
    shift = terms.zero - terms.query_position
    group, shift = torch.add(shift % align, terms.table_of_row[:, None], alpha=align), shift // align
    tiles = torch.add(round_up, spans[:, :, ::3], alpha=step) // own  # The first and the end, in `backward_keys`.
    tiles = tiles.repeat_interleave(own, 1)[:, :queries]
    first, end = torch.add(shift[:, :, None], tiles, alpha=own // align).unbind(2)
    fields = torch.stack((group, row, index, line, shift, first, end)).flatten(1).int()
    fields = fields.index_select(1, torch.add(shift, group.long(), alpha=2**32).flatten().argsort(stable=True))

    ends = torch.searchsorted(fields[0], each_group)
    padding = (ends[:-1] - ends[1:]) % RUN
    slot = token + (padding.cumsum(0) - padding).index_select(0, fields[0])
    return fields.new_full((len(fields), (count // RUN + min(groups, count)) * RUN), -1).index_copy_(1, slot, fields)


@device_cache(16)
def _query_indices(rows: int, queries: int, heads: int, groups: int, own: int, device: torch.device) -> list[Tensor]:
    """What `sort_queries` takes from the shapes alone."""
    token = torch.arange(rows * queries, dtype=torch.int32, device=device)
    row, index = token.view(rows, queries) // queries, token.view(rows, queries) % queries
    line = row * (heads * triton.cdiv(queries, PADDING.value) * PADDING.value) + index
    each_group, round_up = (torch.arange(count, dtype=torch.int32, device=device) for count in (groups + 1, 2))
    return [token, row, index, line, each_group, round_up * (own - 1)]


def widen_key_spans(key_spans: Tensor, query_spans: Tensor, queries: int, keys: int, own: int, step: int) -> Tensor:
    """Spans of keys that also hold every tile of the queries' spans, so that `backward_keys` leaves no bias there."""
    start, stop, block, tile, next_tile = _tile_indices(key_spans.shape[1], queries, own, step, key_spans.device)
    low, _, _, high = query_spans.index_select(1, block)[:, None].unbind(3)
    read = (low < stop) & (high > start)
    first, end = torch.where(read, tile, next_tile[-1]).amin(2), torch.where(read, next_tile, tile[0]).amax(2)
    first = first.minimum(end)
    full = key_spans[:, :, 1:3].clamp(first[:, :, None], end[:, :, None])
    if keys % own:  # The gradient past the last key must be zero too, so that block is masked.
        full[:, -1] = end[:, -1:]
    return torch.cat((first[:, :, None], full, end[:, :, None]), 2)


@device_cache(16)
def _tile_indices(key_blocks: int, queries: int, own: int, step: int, device: torch.device) -> list[Tensor]:
    """Where each block of keys starts and stops, in tiles; and each tile of queries' block, number and next one."""
    start = torch.arange(key_blocks, dtype=torch.int32, device=device)[:, None] * (own // step)
    tile = torch.arange(triton.cdiv(queries, step), dtype=torch.int32, device=device)
    return [start, start + own // step, tile // (own // step), tile, tile + 1]


@triton.jit
def _field(order: T, slots: T, slot: T, FIELD: tl.constexpr) -> T:
    return tl.load(order + FIELD * slots + slot)


@triton.jit
def _askew(matrices: T, order: T, slots: T, slot: T, head: T, queries: T, keys: T) -> tuple[T, T, T]:
    """For each query, where its row's offset `residue` would lie, and the range of offsets after that one."""
    line = (_field(order, slots, slot, _LINE) + head * padded(queries)).to(tl.int64)
    origin = matrices + (line * padded(keys) - _field(order, slots, slot, _SHIFT) * ALIGN)
    return origin, _field(order, slots, slot, _FIRST) * ALIGN, _field(order, slots, slot, _END) * ALIGN


@triton.jit
def _tile(origin: T, first: T, end: T, band: T, BAND: tl.constexpr) -> tuple[T, T]:
    """The pointers and the mask of a tile [queries, BAND offsets]."""
    offset = (band + tl.arange(0, BAND))[None, :]
    return origin[:, None] + offset, (offset >= first[:, None]) & (offset < end[:, None])


@triton.jit
def _bands(first: T, end: T) -> tuple[T, T]:
    """The range of offsets that some queries need."""
    return tl.maximum(tl.min(tl.where(first < end, first, 2**30)), 0) // ALIGN * ALIGN, tl.max(end)


@triton.jit
def _tokens(
    head: T, stride_b: T, stride_m: T, row: T, index: T, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr
) -> tuple[T, T]:
    """The pointers and the mask of one head of an activation, at tokens of any rows."""
    channel = tl.arange(0, BLOCK_D)[None, :]
    pointers = (head + (row.to(tl.int64) * stride_b + index.to(tl.int64) * stride_m))[:, None] + channel
    return pointers, (row >= 0)[:, None] & (channel < HEAD_DIM)


@triton.jit(do_not_specialize=UNSPECIALISED)
def sorted_bias(
    q: T, content_q: T, position_q: T, bias: T, contrast: T, order: T, slots: T, stride_qb: T, stride_qm: T,
    content_bias: T, position_bias: T, position_keys: T, offsets: T, segment_bias: T, segment_keys: T,
    scale: T, queries: T, keys: T, heads: T,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """`bias`, `contrast` and `content_q` = q + u. For the backward pass also `position_q` = q + v, by head and slot."""
    _, head, block = program(slots, heads, BLOCK_M)
    group = _field(order, slots, block * BLOCK_M, _GROUP)
    if group < 0:
        return
    slot = block * BLOCK_M + tl.arange(0, BLOCK_M)
    row, index = _field(order, slots, slot, _ROW), _field(order, slots, slot, _INDEX)
    position_keys += (group // ALIGN * offsets * heads + head) * HEAD_DIM

    pointers, real = _tokens(q + head * HEAD_DIM, stride_qb, stride_qm, row, index, HEAD_DIM, BLOCK_D)
    q_i = tl.load(pointers, real, 0.0)
    width = heads * HEAD_DIM
    pointers, real = _tokens(content_q + head * HEAD_DIM, queries * width, width, row, index, HEAD_DIM, BLOCK_D)
    tl.store(pointers, q_i + load_vector(content_bias, head, HEAD_DIM, BLOCK_D), real)
    if segment_keys is not None:
        per_query = _field(order, slots, slot, _LINE) + head * padded(queries)
        contrast_i = contrast_of(q_i, segment_bias, segment_keys, head, heads, HEAD_DIM)
        tl.store(contrast + per_query, contrast_i * scale, row >= 0)
    q_i = (q_i + load_vector(position_bias, head, HEAD_DIM, BLOCK_D)).to(q_i.dtype)
    if position_q is not None:
        store_block(position_q + head.to(tl.int64) * slots * HEAD_DIM, HEAD_DIM, block * BLOCK_M, slots, q_i, HEAD_DIM)

    origin, first, end = _askew(bias, order, slots, slot, head, queries, keys)
    low, high = _bands(first, end)
    for nth in range(tl.cdiv(high - low, BLOCK_N)):
        band = low + nth * BLOCK_N
        r = load_block(position_keys, width, band + group % ALIGN, offsets, BLOCK_N, HEAD_DIM, BLOCK_D)
        tile, needed = _tile(origin, first, end, band, BLOCK_N)
        tl.store(tile, dot(q_i, tl.trans(r)) * scale, needed)


@triton.jit(do_not_specialize=UNSPECIALISED)
def sorted_backward_queries(
    dq: T, dscores: T, order: T, slots: T, stride_dqb: T, stride_dqm: T, position_keys: T, offsets: T,
    scale: T, queries: T, keys: T, heads: T,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Writes the position term's part of `dq`."""
    _, head, block = program(slots, heads, BLOCK_M)
    group = _field(order, slots, block * BLOCK_M, _GROUP)
    if group < 0:
        return
    slot = block * BLOCK_M + tl.arange(0, BLOCK_M)
    position_keys += (group // ALIGN * offsets * heads + head) * HEAD_DIM

    origin, first, end = _askew(dscores, order, slots, slot, head, queries, keys)
    low, high = _bands(first, end)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for nth in range(tl.cdiv(high - low, BLOCK_N)):
        band = low + nth * BLOCK_N
        r = load_block(position_keys, heads * HEAD_DIM, band + group % ALIGN, offsets, BLOCK_N, HEAD_DIM, BLOCK_D)
        tile, needed = _tile(origin, first, end, band, BLOCK_N)
        acc = dot(tl.load(tile, needed, 0.0), r, acc)

    row, index = _field(order, slots, slot, _ROW), _field(order, slots, slot, _INDEX)
    pointers, real = _tokens(dq + head * HEAD_DIM, stride_dqb, stride_dqm, row, index, HEAD_DIM, BLOCK_D)
    tl.store(pointers, acc * scale, real)


@triton.jit(do_not_specialize=UNSPECIALISED)
def content_backward_queries(
    q: T, k: T, dq: T, dscores: T, spans: T,
    stride_qb: T, stride_qm: T, stride_kb: T, stride_kn: T, stride_dqb: T, stride_dqm: T,
    dcontent_bias: T, dposition_bias: T, dsegment_bias: T, dsegment_keys: T,
    segment_bias: T, segment_keys: T, query_segment: T, key_segment: T,
    scale: T, queries: T, keys: T, heads: T, GROUP: tl.constexpr, PTX: tl.constexpr,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Completes `dq`, which holds the position term's part. It takes the queries in their own order."""
    row, head, block = program(queries, heads, BLOCK_M)
    start_m = block * BLOCK_M
    m, n = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    q += row * stride_qb + head * HEAD_DIM
    k += row * stride_kb + head // GROUP * HEAD_DIM
    dq += row * stride_dqb + head * HEAD_DIM
    if segment_keys is not None:
        segment_i = load_padded(query_segment, row, start_m + m, queries)

    first, _, _, end = load_span(spans, row, block, queries, BLOCK_M)
    real = (start_m + m < queries)[:, None]
    acc, same = tl.zeros((BLOCK_M, BLOCK_D), tl.float32), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for tile in range(first, end):
        start_n = tile * BLOCK_N
        ds = tl.load(dense_tile(dscores, row * heads + head, start_m, start_n, m, n, queries, keys), real, 0.0)
        acc = dot(ds, load_block(k, stride_kn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D), acc)
        if segment_keys is not None:
            segment_j = load_padded(key_segment, row, start_n + n, keys)
            same = add_where_equal(same, ds.to(tl.float32), segment_i[:, None], segment_j[None, :], PTX)

    dq_position = load_block(dq, stride_dqm, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D).to(tl.float32)
    q_i = load_block(q, stride_qm, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D)
    dq_i = complete_dq(
        acc * scale, dq_position, tl.sum(same, 1) * scale, q_i, segment_bias, segment_keys,
        dcontent_bias, dposition_bias, dsegment_bias, dsegment_keys, head, heads, HEAD_DIM,
    )  # fmt: skip
    store_block(dq, stride_dqm, start_m, queries, dq_i, HEAD_DIM)


@triton.jit(do_not_specialize=UNSPECIALISED)
def sorted_backward_keys(
    position_q: T, dscores: T, dposition_keys: T, order: T, slots: T, offsets: T,
    scale: T, queries: T, keys: T, heads: T,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BAND: tl.constexpr, RUN: tl.constexpr,
) -> None:  # fmt: skip
    """Adds one run's share to the fp32 gradient of the position keys. A program owns BAND offsets."""
    head, run, block = program(offsets, slots // RUN, BAND)
    band, start = block * BAND, run * RUN
    group = _field(order, slots, start, _GROUP)
    _, first, end = _askew(dscores, order, slots, start + tl.arange(0, RUN), head, queries, keys)
    # As the run is sorted, the queries that need these offsets lie together.
    needing = tl.where((first < band + BAND) & (end > band) & (first < end), tl.arange(0, RUN), -1)
    low, high = tl.min(tl.where(needing < 0, RUN, needing)), tl.max(needing) + 1
    if high == 0:
        return
    position_q += head * slots * HEAD_DIM

    acc = tl.zeros((BAND, BLOCK_D), tl.float32)
    for nth in range(low // BLOCK_M, tl.cdiv(high, BLOCK_M)):
        start_m = start + nth * BLOCK_M
        origin, first_i, end_i = _askew(dscores, order, slots, start_m + tl.arange(0, BLOCK_M), head, queries, keys)
        tile, needed = _tile(origin, first_i, end_i, band, BAND)
        q_i = load_block(position_q, HEAD_DIM, start_m, slots, BLOCK_M, HEAD_DIM, BLOCK_D)
        acc = dot(tl.trans(tl.load(tile, needed, 0.0)), q_i, acc)
    first_offset = band + group % ALIGN
    add_to_position_keys(dposition_keys, group // ALIGN, first_offset, acc * scale, head, heads, offsets, HEAD_DIM)
