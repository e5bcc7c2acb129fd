"""FlashAttention-2, under its own names, with visibility by rank, a sliding window, a bias and dropout.

Activations are [batch, length, heads, HEAD_DIM]. Those of q, k and v and their gradients come with a stride per row
of the batch (`stride_qb`) and per token (`stride_qm`); `out` and `dout` are contiguous. Exponents are in base 2.
Each kernel's loop is compiled twice, for full tiles and for masked ones (see `tiles.py`), unless FIRST_KIND is MASKED.
`heads` counts the queries' heads, and GROUP of them read one head of k and v.

`BIAS` is one of three. With OFFSET_BIAS, `bias` holds copies of T5's table (see `t5.py`). With DENSE_BIAS it is a
padded [batch, heads, queries, keys], and a key of the query's own segment gets that query's `contrast` on top;
`xlnet.py` makes both.

What belongs to a feature that is not in use is None: without dropout, for one, `columns`, the table of the hash's
column words. Dropout's scale costs nothing per score, as it is divided out of `lse` and `delta`.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from maskwork.ops.triton.attention import t5
from maskwork.ops.triton.attention.masks import mask, own_fields
from maskwork.ops.triton.attention.selects import add_where_equal, drop
from maskwork.ops.triton.attention.tiles import (
    MASKED,
    dense_tile,
    dot,
    load_block,
    load_padded,
    load_per_token,
    load_shift,
    load_span,
    nth_tile,
    padded,
    program,
    store_block,
    tile_count,
)
from maskwork.ops.triton.hashing import halves, row_words
from maskwork.ops.triton.launching import UNSPECIALISED

NO_BIAS, OFFSET_BIAS, DENSE_BIAS = map(tl.constexpr, range(3))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _to_base_2(scale: T, BIAS: tl.constexpr) -> T:
    """The last factor of a score. Without a bias, the scale waits for it, which saves an instruction."""
    return scale * LOG2_E if BIAS == NO_BIAS else LOG2_E


@triton.jit
def _hash_rows(drop_ids: T, drop_key: T, head: T, row: T, offs_m: T, queries: T) -> tuple[T, T]:
    multiplier, addend = halves(row_words(tl.load(drop_key), load_per_token(drop_ids, row, offs_m, queries), head))
    return multiplier, addend


@triton.jit
def _store_gradient(
    head: T, stride: T, row: T, start: T, length: T, block: T, cos: T, sin: T, sums: T, sums_stride: T, nth_head: T,
    HEAD_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Stores a block of dq, dk or dv. With `cos` it is turned back first, and `sums` gets its sum over the tokens."""
    BLOCK: tl.constexpr = block.shape[0]  # noqa: N806
    if cos is not None:
        HALF: tl.constexpr = HEAD_DIM // 2  # noqa: N806
        c = load_block(cos + row * length * HALF, HALF, start, length, BLOCK, HALF, HALF)
        s = load_block(sin + row * length * HALF, HALF, start, length, BLOCK, HALF, HALF)
        first, second = block.reshape(BLOCK, 2, HALF).permute(0, 2, 1).split()
        block = tl.join(first * c + second * s, second * c - first * s).permute(0, 2, 1).reshape(BLOCK, HEAD_DIM)
    store_block(head, stride, start, length, block, HEAD_DIM)
    if sums is not None:
        channel = tl.arange(0, block.shape[1])
        sums += (row * tl.cdiv(length, BLOCK) + start // BLOCK) * sums_stride + nth_head * HEAD_DIM
        total = tl.sum(tl.where(tl.arange(0, BLOCK)[:, None] < length - start, block, 0.0), 0)
        tl.store(sums + channel, total, channel < HEAD_DIM)


@triton.jit(do_not_specialize=UNSPECIALISED)
def forward(
    q: T, k: T, v: T, out: T, lse: T,
    stride_qb: T, stride_qm: T, stride_kb: T, stride_kn: T, stride_vb: T, stride_vn: T,
    spans: T, second_spans: T, visible: T, other_fields: T, key_private: T,
    query_document: T, query_rank: T, other_positions: T, query_in_window: T, radius: T,
    bias: T, query_position: T, zero: T, offsets: T, contrast: T, query_segment: T, key_segment: T,
    columns: T, drop_ids: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T,
    scale: T, queries: T, keys: T, heads: T, GROUP: tl.constexpr, FIRST_KIND: tl.constexpr, PTX: tl.constexpr,
    BIAS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """`out`, and `lse` [batch, heads, padded queries]: the logarithm of each softmax's denominator."""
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

    to_base_2 = _to_base_2(scale, BIAS)
    span = load_span(spans, row, block, queries, BLOCK_M, FIRST_KIND)
    second = None if second_spans is None else load_span(second_spans, row, block, queries, BLOCK_M, FIRST_KIND)
    q_i = load_block(q, stride_qm, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D)
    own = own_fields(query_document, query_rank, query_in_window, row, offs_m, queries)
    if BIAS == OFFSET_BIAS:
        shift = load_shift(query_position, zero, row, offs_m, queries)
    if contrast is not None:
        contrast_i, segment_i = tl.load(contrast + per_query), load_padded(query_segment, row, offs_m, queries)
    if columns is not None:
        multiplier, addend = _hash_rows(drop_ids, drop_key, drop_offset + head, row, offs_m, queries)

    # The maximum starts finite, so that a query that sees nothing meets no inf - inf.
    m_i = tl.full((BLOCK_M,), -1e30, tl.float32)
    l_i = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for kind in tl.static_range(FIRST_KIND, 2):
        for visit in range(tile_count(span, second, kind)):
            tile = nth_tile(span, second, visit, kind)
            start_n = tile * BLOCK_N
            offs_n = start_n + n
            k_j = load_block(k, stride_kn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D, kind)
            qk = dot(q_i, tl.trans(k_j))
            if BIAS == OFFSET_BIAS:
                qk = qk * scale + t5.load_bias(bias, head, shift, start_n, offsets, BLOCK_N)
            if BIAS == DENSE_BIAS:
                qk = qk * scale + tl.load(dense_tile(bias, row_and_head, start_m, start_n, m, n, queries, keys))
            if contrast is not None:
                segment_j = load_padded(key_segment, row, offs_n, keys)
                qk = add_where_equal(qk, contrast_i[:, None], segment_i[:, None], segment_j[None, :], PTX)
            if kind == MASKED:
                qk = mask(
                    qk, own, visible, other_fields, other_positions, radius, key_private,
                    row, block, tile, queries, keys, 1, PTX,
                )  # fmt: skip
            m_ij = tl.maximum(m_i, tl.max(qk, 1) * to_base_2)
            p = tl.exp2(qk * to_base_2 - m_ij[:, None])
            alpha = tl.exp2(m_i - m_ij)
            l_i = l_i * alpha + tl.sum(p, 1)
            m_i = m_ij
            if columns is not None:
                column = tl.load(columns + offs_n)
                p = drop(p, multiplier[:, None], addend[:, None], column[None, :], drop_threshold, PTX)
            v_j = load_block(v, stride_vn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D, kind)
            acc = dot(p, v_j, acc * alpha[:, None])

    factor = drop_scale / tl.where(l_i == 0, 1.0, l_i)
    store_block(out, heads * HEAD_DIM, start_m, queries, acc * factor[:, None], HEAD_DIM)
    tl.store(lse + per_query, m_i - tl.log2(factor))


@triton.jit
def _store_delta(
    out: T, dout: T, delta: T, drop_scale: T, row: T, head: T, start_m: T, queries: T, heads: T,
    HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
) -> tuple[T, T]:  # fmt: skip
    """Returns the block of `dout`, and each query's `delta`."""
    first = (row * queries * heads + head) * HEAD_DIM
    do = load_block(dout + first, heads * HEAD_DIM, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D)
    o = load_block(out + first, heads * HEAD_DIM, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D)
    delta_i = tl.sum(do.to(tl.float32) * o.to(tl.float32), 1) * (1 / drop_scale)
    tl.store(delta + (row * heads + head) * padded(queries) + start_m + tl.arange(0, BLOCK_M), delta_i)
    return do, delta_i


@triton.jit(do_not_specialize=UNSPECIALISED)
def prepare_backward(
    out: T, dout: T, delta: T, multipliers: T, addends: T, drop_ids: T, drop_key: T, drop_offset: T, drop_scale: T,
    queries: T, heads: T, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr,
) -> None:  # fmt: skip
    """What `backward_keys` needs of each query, where `backward_queries` does not run."""
    row, head, block = program(queries, heads, BLOCK_M)
    _store_delta(out, dout, delta, drop_scale, row, head, block * BLOCK_M, queries, heads, HEAD_DIM, BLOCK_D, BLOCK_M)
    if multipliers is not None:
        offs_m = block * BLOCK_M + tl.arange(0, BLOCK_M)
        per_query = (row * heads + head) * padded(queries) + offs_m
        multiplier, addend = _hash_rows(drop_ids, drop_key, drop_offset + head, row, offs_m, queries)
        tl.store(multipliers + per_query, multiplier)
        tl.store(addends + per_query, addend)


@triton.jit(do_not_specialize=[*UNSPECIALISED, "share_count", "dq_sums", "stride_dq_sums"])
def backward_queries(
    q: T, k: T, v: T, out: T, dout: T, lse: T, delta: T, dq: T, q_cos: T, q_sin: T, dq_sums: T, stride_dq_sums: T,
    dbias: T, dcontrast: T, scratch: T, residues: T, share_count: T,
    stride_qb: T, stride_qm: T, stride_kb: T, stride_kn: T, stride_vb: T, stride_vn: T, stride_dqb: T, stride_dqm: T,
    spans: T, second_spans: T, visible: T, other_fields: T, key_private: T,
    query_document: T, query_rank: T, other_positions: T, query_in_window: T, radius: T,
    bias: T, query_position: T, zero: T, offsets: T, contrast: T, query_segment: T, key_segment: T,
    columns: T, multipliers: T, addends: T, drop_ids: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T,
    scale: T, queries: T, keys: T, heads: T, GROUP: tl.constexpr, FIRST_KIND: tl.constexpr, PTX: tl.constexpr,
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
    per_query = row_and_head * padded(queries) + offs_m

    to_base_2 = _to_base_2(scale, BIAS)
    span = load_span(spans, row, block, queries, BLOCK_M, FIRST_KIND)
    second = None if second_spans is None else load_span(second_spans, row, block, queries, BLOCK_M, FIRST_KIND)
    q_i = load_block(q, stride_qm, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D)
    do, delta_i = _store_delta(
        out, dout, delta, drop_scale, row, head, start_m, queries, heads, HEAD_DIM, BLOCK_D, BLOCK_M
    )
    lse_i = tl.load(lse + per_query, offs_m < queries, float("inf"))
    own = own_fields(query_document, query_rank, query_in_window, row, offs_m, queries)
    if BIAS == OFFSET_BIAS:
        shift = load_shift(query_position, zero, row, offs_m, queries)
        scratch += (row_and_head * padded(queries) + start_m) * t5.scratch_width(offsets, BLOCK_N)
        dfirst, dlast = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    if contrast is not None:
        contrast_i, segment_i = tl.load(contrast + per_query), load_padded(query_segment, row, offs_m, queries)
        dcontrast_i = tl.zeros((BLOCK_M,), tl.float32)
    if columns is not None:
        multiplier, addend = _hash_rows(drop_ids, drop_key, drop_offset + head, row, offs_m, queries)
        tl.store(multipliers + per_query, multiplier)
        tl.store(addends + per_query, addend)

    acc = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for kind in tl.static_range(FIRST_KIND, 2):
        for visit in range(tile_count(span, second, kind)):
            tile = nth_tile(span, second, visit, kind)
            start_n = tile * BLOCK_N
            offs_n = start_n + n
            v_j = load_block(v, stride_vn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D, kind)
            dp = dot(do, tl.trans(v_j))
            if columns is not None:
                column = tl.load(columns + offs_n)
                dp = drop(dp, multiplier[:, None], addend[:, None], column[None, :], drop_threshold, PTX)
            k_j = load_block(k, stride_kn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D, kind)
            qk = dot(q_i, tl.trans(k_j))
            if BIAS == OFFSET_BIAS:
                qk = qk * scale + t5.load_bias(bias, head, shift, start_n, offsets, BLOCK_N)
            if BIAS == DENSE_BIAS:
                qk = qk * scale + tl.load(dense_tile(bias, row_and_head, start_m, start_n, m, n, queries, keys))
            if contrast is not None:
                segment_j = load_padded(key_segment, row, offs_n, keys)
                qk = add_where_equal(qk, contrast_i[:, None], segment_i[:, None], segment_j[None, :], PTX)
            qk = qk * to_base_2 - lse_i[:, None]
            if kind == MASKED:
                qk = mask(
                    qk, own, visible, other_fields, other_positions, radius, key_private,
                    row, block, tile, queries, keys, 1, PTX,
                )  # fmt: skip
            ds = tl.exp2(qk) * (dp - delta_i[:, None])
            acc = dot(ds, k_j, acc)
            if BIAS == OFFSET_BIAS:
                dfirst, dlast = t5.set_aside(scratch, ds, shift, start_n, offsets, dfirst, dlast, BLOCK_M, BLOCK_N)
            if BIAS == DENSE_BIAS:
                tl.store(dense_tile(dbias, row_and_head, start_m, start_n, m, n, queries, keys), ds)
            if contrast is not None:
                dcontrast_i += tl.sum(tl.where(segment_i[:, None] == segment_j[None, :], ds, 0.0), 1)

    _store_gradient(
        dq, stride_dqm, row, start_m, queries, acc * scale, q_cos, q_sin, dq_sums, stride_dq_sums, head, HEAD_DIM
    )
    if BIAS == OFFSET_BIAS:
        share = dbias + (head * share_count + row * tl.cdiv(queries, BLOCK_M) + block) * padded(offsets)
        t5.sum_by_residue(residues, scratch, shift, span, offsets, BLOCK_N)
        t5.sum_diagonals(share, residues, dfirst, dlast, offsets, BLOCK_N)
    if contrast is not None:
        tl.store(dcontrast + per_query, dcontrast_i)


@triton.jit(
    do_not_specialize=[
        *UNSPECIALISED, "share_count", "bucket_count", "dk_sums", "dv_sums", "stride_dk_sums", "stride_dv_sums",
    ]
)  # fmt: skip
def backward_keys(
    q: T, k: T, v: T, dout: T, lse: T, delta: T, dk: T, dv: T, dscores: T,
    k_cos: T, k_sin: T, dk_sums: T, stride_dk_sums: T, dv_sums: T, stride_dv_sums: T,
    dtable: T, dbias: T, buckets: T, share_count: T, bucket_count: T,
    stride_qb: T, stride_qm: T, stride_kb: T, stride_kn: T, stride_vb: T, stride_vn: T,
    stride_dkb: T, stride_dkn: T, stride_dvb: T, stride_dvn: T,
    spans: T, second_spans: T, visible: T, other_fields: T, key_private: T,
    key_document: T, key_rank: T, other_positions: T, key_in_window: T, radius: T,
    bias: T, padded_position: T, zero: T, offsets: T, contrast: T, query_segment: T, key_segment: T,
    columns: T, multipliers: T, addends: T, drop_threshold: T,
    scale: T, queries: T, keys: T, heads: T, GROUP: tl.constexpr, FIRST_KIND: tl.constexpr, PTX: tl.constexpr,
    BIAS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    TRANSPOSE_BY_PRODUCT: tl.constexpr,
) -> None:  # fmt: skip
    """`dk` and `dv`. Tiles are transposed, [keys, queries], so that no product needs to transpose its registers.

    A program has one key-value head, and visits each tile once for each query head of its group. One of `dk` and `dv`
    may be None, as the widest heads leave no registers for both. With `dk` comes `dscores`, if that is given: the
    gradient of a dense bias, which may overwrite the bias.
    TRANSPOSE_BY_PRODUCT multiplies a bias's tile by the identity. That is exact, and lets the tile go straight from
    memory to the tensor cores. A query's row of the tile must then be finite throughout, or hidden throughout.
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
    dout += (row * queries * heads + first_head) * HEAD_DIM

    to_base_2 = _to_base_2(scale, BIAS)
    span = load_span(spans, row, block, keys, BLOCK_N, FIRST_KIND)
    second = None if second_spans is None else load_span(second_spans, row, block, keys, BLOCK_N, FIRST_KIND)
    k_j = load_block(k, stride_kn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D)
    v_j = load_block(v, stride_vn, start_n, keys, BLOCK_N, HEAD_DIM, BLOCK_D)
    own = own_fields(key_document, key_rank, key_in_window, row, offs_n, keys)
    if contrast is not None:
        segment_j = load_padded(key_segment, row, offs_n, keys)
    if columns is not None:
        column = tl.load(columns + offs_n)
    identity = (n[:, None] == n[None, :]).to(k_j.dtype) if TRANSPOSE_BY_PRODUCT else None

    dk_acc = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    dv_acc = tl.zeros((BLOCK_N, BLOCK_D), tl.float32)
    for kind in tl.static_range(FIRST_KIND, 2):
        for visit in range(tile_count(span, second, kind) * GROUP):
            tile, member = nth_tile(span, second, visit // GROUP, kind), visit % GROUP
            head, row_and_head, to_head = first_head + member, row_and_first_head + member, member * HEAD_DIM
            start_m = tile * BLOCK_M
            offs_m = start_m + m
            per_query = row_and_head * padded(queries) + offs_m
            q_i = load_block(q + to_head, stride_qm, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D, kind)
            qk = dot(k_j, tl.trans(q_i))
            if BIAS == OFFSET_BIAS:
                shift = zero - load_padded(padded_position, row, offs_m, queries)
                by_query = t5.load_bias(bias, head, shift, start_n, offsets, BLOCK_N)
            if BIAS == DENSE_BIAS:
                by_query = tl.load(dense_tile(bias, row_and_head, start_m, start_n, m, n, queries, keys))
            if BIAS != NO_BIAS:
                qk = qk * scale + (tl.trans(by_query) if identity is None else dot(identity, tl.trans(by_query)))
            if contrast is not None:
                contrast_i = tl.load(contrast + per_query)
                segment_i = load_padded(query_segment, row, offs_m, queries)
                qk = add_where_equal(qk, contrast_i[None, :], segment_i[None, :], segment_j[:, None], PTX)
            qk = qk * to_base_2 - tl.load(lse + per_query)[None, :]
            if kind == MASKED:
                qk = mask(
                    qk, own, visible, other_fields, other_positions, radius, key_private,
                    row, block, tile, keys, queries, -1, PTX,
                )  # fmt: skip
            p = tl.exp2(qk)
            p_kept = p
            if columns is not None:
                multiplier, addend = tl.load(multipliers + per_query), tl.load(addends + per_query)
                p_kept = drop(p, multiplier[None, :], addend[None, :], column[:, None], drop_threshold, PTX)
            do = load_block(dout + to_head, heads * HEAD_DIM, start_m, queries, BLOCK_M, HEAD_DIM, BLOCK_D, kind)
            if dk is not None:
                dp = dot(v_j, tl.trans(do))
            if dv is not None:
                dv_acc = dot(p_kept, do, dv_acc)
            if dk is not None:
                delta_i = tl.load(delta + per_query)[None, :]
                ds = p * (dp - delta_i) if columns is None else p_kept * dp - p * delta_i
                dk_acc = dot(ds, q_i, dk_acc)
                if dscores is not None:
                    pointers = dense_tile(dscores, row_and_head, start_m, start_n, m, n, queries, keys)
                    tl.store(pointers, tl.trans(ds.to(q_i.dtype)))

    if dv is not None:
        dv += row * stride_dvb + kv_head * HEAD_DIM
        _store_gradient(
            dv, stride_dvn, row, start_n, keys, dv_acc, None, None, dv_sums, stride_dv_sums, kv_head, HEAD_DIM
        )
    if dk is not None:
        dk += row * stride_dkb + kv_head * HEAD_DIM
        _store_gradient(
            dk, stride_dkn, row, start_n, keys, dk_acc * scale, k_cos, k_sin, dk_sums, stride_dk_sums, kv_head, HEAD_DIM
        )
        if BIAS == OFFSET_BIAS and tl.program_id(0) < heads // GROUP:
            for nth in tl.static_range(GROUP):
                t5.sum_by_bucket(
                    dtable, dbias, buckets, tl.program_id(0) * GROUP + nth, heads, share_count, offsets, bucket_count
                )
