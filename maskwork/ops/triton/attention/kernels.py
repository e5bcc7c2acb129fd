"""FlashAttention-2, under its own names, with visibility by rank, a sliding window, a bias and dropout.

Activations are [batch, length, heads, HEAD_DIM]. Those of q, k and v and their gradients come with a stride per row
of the batch (`stride_qb`) and per token (`stride_qm`); `out` and `dout` are contiguous. Scores are in base 2.
Each kernel's loop is compiled twice, for full tiles and for masked ones (see `tiles.py`). `heads` counts the
queries' heads, and GROUP of them read one head of k and v.

`BIAS` is one of three. With OFFSET_BIAS, `bias` holds copies of T5's table (see `t5.py`). With DENSE_BIAS it
is a padded [batch, heads, queries, keys] in base 2, and a key of the query's own segment gets that query's `contrast`
on top; `xlnet.py` makes both for XLNet. What belongs to a feature that is not in use is None: without
dropout, for one, `columns`, the table of the hash's column words.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from maskwork.ops.triton.attention.t5 import (
    scratch_width,
    set_aside,
    sum_by_bucket,
    sum_by_residue,
    sum_diagonals,
    window_start,
)
from maskwork.ops.triton.attention.tiles import (
    MASKED,
    dot,
    load_block,
    load_other_fields,
    load_other_positions,
    load_own_fields,
    load_positions,
    load_span,
    nth_tile,
    padded,
    program,
    store_block,
    tile_count,
    within,
)
from maskwork.ops.triton.hashing import halves, is_kept, row_words
from maskwork.ops.triton.launching import UNSPECIALISED

NO_BIAS, OFFSET_BIAS, DENSE_BIAS = map(tl.constexpr, range(3))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def load_shift(query_position: T, zero: T, row: T, offs_m: T, queries: T) -> T:
    """What each query adds to a key's index to get their entry in a table by offset."""
    return zero - tl.load(query_position + row * queries + tl.minimum(offs_m, queries - 1))


@triton.jit
def dense_tile(matrices: T, row_and_head: T, start_m: T, start_n: T, m: T, n: T, queries: T, keys: T) -> T:
    """Pointers into a padded [batch, heads, queries, keys]. `m` and `n` count within the tile, and broadcast."""
    corner = matrices + (row_and_head * padded(queries) + start_m) * padded(keys) + start_n
    return corner + (m * padded(keys) + n)


@triton.jit
def _load_bias(pointers: T) -> T:
    return tl.load(pointers).to(tl.float32) * LOG2_E


@triton.jit
def _load_segment(segments: T, row: T, index: T, length: T) -> T:
    return tl.load(segments + row * length + index, index < length, 0)


@triton.jit
def _hash_rows(drop_ids: T, drop_key: T, head: T, row: T, offs_m: T, queries: T) -> tuple[T, T]:
    ids = tl.load(drop_ids + row * queries + offs_m, offs_m < queries, 0)
    multiplier, addend = halves(row_words(tl.load(drop_key), ids, head))
    return multiplier, addend


@triton.jit
def _hide(qk: T, query_document: T, query_rank: T, key_document: T, key_rank: T) -> T:
    return tl.where((query_document == key_document) & (key_rank <= query_rank), qk, float("-inf"))


@triton.jit
def _hide_beyond(qk: T, radius: T, own_position: T, other_position: T) -> T:
    """The sliding window."""
    return tl.where(within(other_position - (own_position - radius), 0, 2 * radius + 1), qk, float("-inf"))


@triton.jit(do_not_specialize=UNSPECIALISED)
def forward(
    q: T, k: T, v: T, out: T, lse: T,
    stride_qb: T, stride_qm: T, stride_kb: T, stride_kn: T, stride_vb: T, stride_vn: T,
    spans: T, other_fields: T, query_document: T, query_rank: T, other_positions: T, query_in_window: T, radius: T,
    bias: T, query_position: T, zero: T, offsets: T, contrast: T, query_segment: T, key_segment: T,
    columns: T, drop_ids: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T,
    scale: T, queries: T, keys: T, heads: T, GROUP: tl.constexpr,
    BIAS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """`out`, and `lse` [batch, heads, padded queries]: the base-2 logarithm of each softmax's denominator."""
    row, head, block = program(queries, heads, BLOCK_M)
    row_and_head = row * heads + head
    start_m = block * BLOCK_M
    m, n = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    offs_m = start_m + m
    q += row * stride_qb + head * HEAD_DIM
    k += row * stride_kb + head // GROUP * HEAD_DIM
    v += row * stride_vb + head // GROUP * HEAD_DIM
    out += (row * queries * heads + head) * HEAD_DIM
    per_query = row_and_head * padded(queries) + offs_m

    span = load_span(spans, row, block, queries, BLOCK_M)
    q_i = load_block(q, stride_qm, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D)
    document_i, rank_i = load_own_fields(query_document, query_rank, row, offs_m, queries)
    if radius is not None:
        position_i = load_positions(query_in_window, row, offs_m, queries)
    if BIAS == OFFSET_BIAS:
        shift = load_shift(query_position, zero, row, offs_m, queries)
    if contrast is not None:
        contrast_i, segment_i = tl.load(contrast + per_query), _load_segment(query_segment, row, offs_m, queries)
    if columns is not None:
        multiplier, addend = _hash_rows(drop_ids, drop_key, drop_offset + head, row, offs_m, queries)

    # The maximum starts finite, so that a query that sees nothing meets no inf - inf.
    m_i = tl.full((BLOCK_M,), -1e30, tl.float32)
    l_i = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for kind in tl.static_range(2):
        for tile in range(tile_count(span, kind)):
            start_n = nth_tile(span, tile, kind) * BLOCK_N
            offs_n = start_n + n
            k_j = load_block(k, stride_kn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D, kind)
            qk = dot(q_i, tl.trans(k_j)) * (scale * LOG2_E)
            if BIAS == OFFSET_BIAS:
                qk += _load_bias(window_start(bias, head, shift + start_n, offsets)[:, None] + n[None, :])
            if BIAS == DENSE_BIAS:
                qk += tl.load(dense_tile(bias, row_and_head, start_m, start_n, m[:, None], n[None, :], queries, keys))
            if contrast is not None:
                same_segment = segment_i[:, None] == _load_segment(key_segment, row, offs_n, keys)[None, :]
                qk = tl.where(same_segment, qk + contrast_i[:, None], qk)
            if kind == MASKED:
                document_j, rank_j = load_other_fields(other_fields, row, offs_n, keys)
                qk = _hide(qk, document_i[:, None], rank_i[:, None], document_j[None, :], rank_j[None, :])
                if radius is not None:
                    position_j = load_other_positions(other_positions, row, offs_n, keys)
                    qk = _hide_beyond(qk, radius, position_i[:, None], position_j[None, :])
            m_ij = tl.maximum(m_i, tl.max(qk, 1))
            p = tl.exp2(qk - m_ij[:, None])
            alpha = tl.exp2(m_i - m_ij)
            l_i = l_i * alpha + tl.sum(p, 1)
            m_i = m_ij
            if columns is not None:
                column = tl.load(columns + offs_n)
                p = tl.where(is_kept(multiplier[:, None], addend[:, None], column[None, :], drop_threshold), p, 0.0)
            v_j = load_block(v, stride_vn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D, kind)
            acc = dot(p, v_j, acc * alpha[:, None])

    l_i = tl.where(l_i == 0, 1.0, l_i)
    store_block(out, heads * HEAD_DIM, start_m, queries, acc * (drop_scale / l_i)[:, None], HEAD_DIM)
    tl.store(lse + per_query, m_i + tl.log2(l_i))


@triton.jit(do_not_specialize=[*UNSPECIALISED, "share_count"])
def backward_queries(
    q: T, k: T, v: T, out: T, dout: T, lse: T, delta: T, dq: T,
    dbias: T, dcontrast: T, scratch: T, residues: T, share_count: T,
    stride_qb: T, stride_qm: T, stride_kb: T, stride_kn: T, stride_vb: T, stride_vn: T, stride_dqb: T, stride_dqm: T,
    spans: T, other_fields: T, query_document: T, query_rank: T, other_positions: T, query_in_window: T, radius: T,
    bias: T, query_position: T, zero: T, offsets: T, contrast: T, query_segment: T, key_segment: T,
    columns: T, multipliers: T, addends: T, drop_ids: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T,
    scale: T, queries: T, keys: T, heads: T, GROUP: tl.constexpr,
    BIAS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """`dq` and `dbias`; and per query, laid out like `lse`, what `backward_keys` needs: `delta` and the hash's halves.

    A dense bias's gradient is written for the tiles that are not skipped. For T5's table it is each block's share,
    [heads, batch * blocks, padded offsets].
    """
    row, head, block = program(queries, heads, BLOCK_M)
    row_and_head = row * heads + head
    start_m = block * BLOCK_M
    m, n = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    offs_m = start_m + m
    q += row * stride_qb + head * HEAD_DIM
    k += row * stride_kb + head // GROUP * HEAD_DIM
    v += row * stride_vb + head // GROUP * HEAD_DIM
    dq += row * stride_dqb + head * HEAD_DIM
    out += (row * queries * heads + head) * HEAD_DIM
    dout += (row * queries * heads + head) * HEAD_DIM
    per_query = row_and_head * padded(queries) + offs_m

    span = load_span(spans, row, block, queries, BLOCK_M)
    q_i = load_block(q, stride_qm, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D)
    do = load_block(dout, heads * HEAD_DIM, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D)
    o = load_block(out, heads * HEAD_DIM, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D)
    delta_i = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(delta + per_query, delta_i)
    lse_i = tl.load(lse + per_query, offs_m < queries, float("inf"))
    document_i, rank_i = load_own_fields(query_document, query_rank, row, offs_m, queries)
    if radius is not None:
        position_i = load_positions(query_in_window, row, offs_m, queries)
    if BIAS == OFFSET_BIAS:
        shift = load_shift(query_position, zero, row, offs_m, queries)
        scratch += (row_and_head * padded(queries) + start_m) * scratch_width(offsets, BLOCK_N)
        dfirst, dlast = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    if contrast is not None:
        contrast_i, segment_i = tl.load(contrast + per_query), _load_segment(query_segment, row, offs_m, queries)
        dcontrast_i = tl.zeros((BLOCK_M,), tl.float32)
    if columns is not None:
        multiplier, addend = _hash_rows(drop_ids, drop_key, drop_offset + head, row, offs_m, queries)
        tl.store(multipliers + per_query, multiplier)
        tl.store(addends + per_query, addend)

    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for kind in tl.static_range(2):
        for tile in range(tile_count(span, kind)):
            start_n = nth_tile(span, tile, kind) * BLOCK_N
            offs_n = start_n + n
            v_j = load_block(v, stride_vn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D, kind)
            dp = dot(do, tl.trans(v_j))
            if columns is not None:
                column = tl.load(columns + offs_n)
                kept = is_kept(multiplier[:, None], addend[:, None], column[None, :], drop_threshold)
                dp = tl.where(kept, dp, 0.0) * drop_scale
            k_j = load_block(k, stride_kn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D, kind)
            qk = dot(q_i, tl.trans(k_j)) * (scale * LOG2_E) - lse_i[:, None]
            if BIAS == OFFSET_BIAS:
                qk += _load_bias(window_start(bias, head, shift + start_n, offsets)[:, None] + n[None, :])
            if BIAS == DENSE_BIAS:
                qk += tl.load(dense_tile(bias, row_and_head, start_m, start_n, m[:, None], n[None, :], queries, keys))
            if contrast is not None:
                same_segment = segment_i[:, None] == _load_segment(key_segment, row, offs_n, keys)[None, :]
                qk = tl.where(same_segment, qk + contrast_i[:, None], qk)
            if kind == MASKED:
                document_j, rank_j = load_other_fields(other_fields, row, offs_n, keys)
                qk = _hide(qk, document_i[:, None], rank_i[:, None], document_j[None, :], rank_j[None, :])
                if radius is not None:
                    position_j = load_other_positions(other_positions, row, offs_n, keys)
                    qk = _hide_beyond(qk, radius, position_i[:, None], position_j[None, :])
            ds = tl.exp2(qk) * (dp - delta_i[:, None])
            acc = dot(ds, k_j, acc)
            if BIAS == OFFSET_BIAS:
                dfirst, dlast = set_aside(scratch, ds, shift + start_n, offsets, dfirst, dlast, BLOCK_M, BLOCK_N)
            if BIAS == DENSE_BIAS:
                tl.store(dense_tile(dbias, row_and_head, start_m, start_n, m[:, None], n[None, :], queries, keys), ds)
            if contrast is not None:
                dcontrast_i += tl.sum(tl.where(same_segment, ds, 0.0), 1)

    store_block(dq, stride_dqm, start_m, queries, acc * scale, HEAD_DIM)
    if BIAS == OFFSET_BIAS:
        share = dbias + (head * share_count + row * tl.cdiv(queries, BLOCK_M) + block) * padded(offsets)
        sum_by_residue(residues, scratch, shift, span, offsets, BLOCK_N)
        sum_diagonals(share, residues, dfirst, dlast, offsets, BLOCK_N)
    if contrast is not None:
        tl.store(dcontrast + per_query, dcontrast_i)


@triton.jit(do_not_specialize=[*UNSPECIALISED, "share_count", "bucket_count"])
def backward_keys(
    q: T, k: T, v: T, dout: T, lse: T, delta: T, dk: T, dv: T,
    dtable: T, dbias: T, buckets: T, share_count: T, bucket_count: T,
    stride_qb: T, stride_qm: T, stride_kb: T, stride_kn: T, stride_vb: T, stride_vn: T,
    stride_dkb: T, stride_dkn: T, stride_dvb: T, stride_dvn: T,
    spans: T, other_fields: T, key_document: T, key_rank: T, other_positions: T, key_in_window: T, radius: T,
    bias: T, query_position: T, zero: T, offsets: T, contrast: T, query_segment: T, key_segment: T,
    columns: T, multipliers: T, addends: T, drop_threshold: T, drop_scale: T,
    scale: T, queries: T, keys: T, heads: T, GROUP: tl.constexpr,
    BIAS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """`dk` and `dv`. Tiles are transposed, [keys, queries], so that no product needs to transpose its registers.

    A program has one key-value head, and visits each tile once for each query head of its group.
    To save a launch, the first programs also sum the shares that `backward_queries` left into T5's `dtable`.
    """
    row, kv_head, block = program(keys, heads // GROUP, BLOCK_N)
    first_head = kv_head * GROUP
    row_and_first_head = row * heads + first_head
    start_n = block * BLOCK_N
    m, n = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    offs_n = start_n + n
    q += row * stride_qb + first_head * HEAD_DIM
    k += row * stride_kb + kv_head * HEAD_DIM
    v += row * stride_vb + kv_head * HEAD_DIM
    dk += row * stride_dkb + kv_head * HEAD_DIM
    dv += row * stride_dvb + kv_head * HEAD_DIM
    dout += (row * queries * heads + first_head) * HEAD_DIM

    span = load_span(spans, row, block, keys, BLOCK_N)
    k_j = load_block(k, stride_kn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D)
    v_j = load_block(v, stride_vn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D)
    document_j, rank_j = load_own_fields(key_document, key_rank, row, offs_n, keys)
    if radius is not None:
        position_j = load_positions(key_in_window, row, offs_n, keys)
    if contrast is not None:
        segment_j = _load_segment(key_segment, row, offs_n, keys)
    if columns is not None:
        column = tl.load(columns + offs_n)

    dk_acc = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    dv_acc = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for kind in tl.static_range(2):
        for visit in range(tile_count(span, kind) * GROUP):
            tile, member = visit // GROUP, visit % GROUP
            head, row_and_head, to_head = first_head + member, row_and_first_head + member, member * HEAD_DIM
            start_m = nth_tile(span, tile, kind) * BLOCK_M
            offs_m = start_m + m
            per_query = row_and_head * padded(queries) + offs_m
            q_i = load_block(q + to_head, stride_qm, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D, kind)
            qk = dot(k_j, tl.trans(q_i)) * (scale * LOG2_E) - tl.load(lse + per_query)[None, :]
            if BIAS == OFFSET_BIAS:
                shift = load_shift(query_position, zero, row, offs_m, queries)
                qk += _load_bias(window_start(bias, head, shift + start_n, offsets)[None, :] + n[:, None])
            if BIAS == DENSE_BIAS:
                qk += tl.load(dense_tile(bias, row_and_head, start_m, start_n, m[None, :], n[:, None], queries, keys))
            if contrast is not None:
                same_segment = _load_segment(query_segment, row, offs_m, queries)[None, :] == segment_j[:, None]
                qk = tl.where(same_segment, qk + tl.load(contrast + per_query)[None, :], qk)
            if kind == MASKED:
                document_i, rank_i = load_other_fields(other_fields, row, offs_m, queries)
                qk = _hide(qk, document_i[None, :], rank_i[None, :], document_j[:, None], rank_j[:, None])
                if radius is not None:
                    position_i = load_other_positions(other_positions, row, offs_m, queries)
                    qk = _hide_beyond(qk, radius, position_j[:, None], position_i[None, :])
            p = tl.exp2(qk)
            do = load_block(dout + to_head, heads * HEAD_DIM, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D, kind)
            dp = dot(v_j, tl.trans(do))
            p_kept = p
            if columns is not None:
                multiplier, addend = tl.load(multipliers + per_query), tl.load(addends + per_query)
                kept = is_kept(multiplier[None, :], addend[None, :], column[:, None], drop_threshold)
                p_kept = tl.where(kept, p, 0.0)
                dp = tl.where(kept, dp, 0.0) * drop_scale
            dv_acc = dot(p_kept, do, dv_acc)
            ds = p * (dp - tl.load(delta + per_query)[None, :])
            dk_acc = dot(ds, q_i, dk_acc)

    store_block(dk, stride_dkn, start_n, keys, dk_acc * scale, HEAD_DIM)
    store_block(dv, stride_dvn, start_n, keys, dv_acc * drop_scale, HEAD_DIM)
    if BIAS == OFFSET_BIAS and tl.program_id(0) < heads // GROUP:
        for nth in tl.static_range(GROUP):
            sum_by_bucket(
                dtable, dbias, buckets, tl.program_id(0) * GROUP + nth, heads, share_count, offsets, bucket_count
            )
