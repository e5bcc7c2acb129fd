"""Flash attention with visibility by rank, T5's bias and XLNet's relative terms.

Activations are contiguous [batch, length, heads, SIZE]. Names follow FlashAttention-2.
A term by offset is computed on the band of offsets that a tile needs, and then gathered into the tile.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from maskwork.ops.triton.hashing import column_words, kept_share, row_words
from maskwork.ops.triton.launching import UNSPECIALISED

NO_TERMS, OFFSET_BIAS, RELATIVE = map(tl.constexpr, range(3))
_FAR = tl.constexpr(1 << 30)
_SCAN = tl.constexpr(512)


@triton.jit
def _dot(a: T, b: T) -> T:
    # Three passes give fp32 its own precision on tensor cores. Other types ignore the setting.
    return tl.dot(a.to(b.dtype), b, input_precision="tf32x3")


@triton.jit
def _at(row: T, index: T, length: T, head: T, heads: T, SIZE: tl.constexpr, D: tl.constexpr) -> tuple[T, T]:
    """Offsets and mask of a tile [index, D] of one head."""
    channel = tl.arange(0, D)[None, :]
    inside = (index[:, None] >= 0) & (index[:, None] < length) & (channel < SIZE)
    return (row.to(tl.int64) * length * heads + head) * SIZE + index[:, None] * heads * SIZE + channel, inside


@triton.jit
def _tile(tensor: T, row: T, index: T, length: T, head: T, heads: T, SIZE: tl.constexpr, D: tl.constexpr) -> T:
    at, inside = _at(row, index, length, head, heads, SIZE, D)
    return tl.load(tensor + at, inside, 0.0)


@triton.jit
def _vector(vectors: T, which: tl.constexpr, head: T, heads: T, SIZE: tl.constexpr, D: tl.constexpr) -> T:
    """XLNet's vectors are [5, heads, SIZE]: u, v, w, and the keys of the same and of another segment."""
    channel = tl.arange(0, D)
    return tl.load(vectors + (which * heads + head) * SIZE + channel, channel < SIZE, 0.0).to(tl.float32)[None, :]


@triton.jit
def _field(values: T, row: T, index: T, length: T, otherwise: tl.constexpr) -> T:
    return tl.load(values + row * length + index, index < length, otherwise)


@triton.jit
def _partners(document: T, rank: T, documents: T, ranks: T, row: T, length: T, SIGN: tl.constexpr) -> tuple[T, T]:
    """The range of keys that these queries may see; or, with SIGN -1, of queries that may see these keys."""
    real = document >= 0
    low = tl.min(tl.where(real, document, _FAR))
    high = tl.max(document)
    limit = tl.max(tl.where(real, SIGN * rank, -_FAR))
    first, last = length, 0
    for start in range(0, length, _SCAN):
        index = start + tl.arange(0, _SCAN)
        other = _field(documents, row, index, length, -1)
        possible = (other >= low) & (other <= high) & (SIGN * _field(ranks, row, index, length, 0) <= limit)
        first = tl.minimum(first, tl.min(tl.where(possible, index, _FAR)))
        last = tl.maximum(last, tl.max(tl.where(possible, index + 1, 0)))
    return first, last


@triton.jit
def _queries(
    q: T, vectors: T, query_position: T, query_segment: T, zero: T, row: T, i: T, queries: T, head: T, heads: T,
    TERMS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr,
) -> tuple[T, T, T, T, T]:  # fmt: skip
    """What scores need of a tile of queries. Only the contrast between segments survives the softmax."""
    plain = _tile(q, row, i, queries, head, heads, SIZE, D)
    content, positional, shift, segment = plain, plain, i, i
    contrast = tl.zeros(i.shape, tl.float32)
    if TERMS != NO_TERMS:
        shift = zero - tl.load(query_position + row * queries + tl.minimum(i, queries - 1))
    if TERMS == RELATIVE:
        content = (plain + _vector(vectors, 0, head, heads, SIZE, D)).to(plain.dtype)
        positional = (plain + _vector(vectors, 1, head, heads, SIZE, D)).to(plain.dtype)
        difference = _vector(vectors, 3, head, heads, SIZE, D) - _vector(vectors, 4, head, heads, SIZE, D)
        contrast = tl.sum((plain + _vector(vectors, 2, head, heads, SIZE, D)) * difference, 1)
        segment = _field(query_segment, row, i, queries, 0)
    return content, positional, shift, segment, contrast


@triton.jit
def _scores(
    tile: tl.tuple,
    k: T,
    seen: T,
    start_n: T,
    table: T,
    table_of_row: T,
    key_segment: T,
    offsets: T,
    scale: T,
    row: T,
    keys: T,
    head: T,
    heads: T,
    TERMS: tl.constexpr,
    SIZE: tl.constexpr,
    D: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> T:
    content, positional, shift, segment, contrast = tile
    j = start_n + tl.arange(0, BLOCK_N)
    scores = _dot(content, tl.trans(k))
    if TERMS == RELATIVE:
        scores += tl.where(segment[:, None] == _field(key_segment, row, j, keys, 0)[None, :], contrast[:, None], 0.0)
        direction = tl.load(table_of_row + row)
        for band in range(start_n + tl.min(shift), start_n + BLOCK_N + tl.max(shift), BLOCK_N):
            by_offset = _dot(
                positional,
                tl.trans(_tile(table, direction, band + tl.arange(0, BLOCK_N), offsets, head, heads, SIZE, D)),
            )
            column = j[None, :] + shift[:, None] - band
            scores += tl.where((column >= 0) & (column < BLOCK_N), tl.gather(by_offset, column & (BLOCK_N - 1), 1), 0.0)
    scores *= scale
    if TERMS == OFFSET_BIAS:
        scores += tl.load(table + head * offsets + tl.minimum(tl.maximum(j[None, :] + shift[:, None], 0), offsets - 1))
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def _seen(document: T, rank: T, key_document: T, key_rank: T) -> T:
    return (
        (document[:, None] == key_document[None, :]) & (document[:, None] >= 0) & (key_rank[None, :] <= rank[:, None])
    )


@triton.jit(do_not_specialize=UNSPECIALISED)
def forward(
    q: T, k: T, v: T, out: T, lse: T,
    query_document: T, query_rank: T, key_document: T, key_rank: T,
    table: T, table_of_row: T, vectors: T, query_position: T, query_segment: T, key_segment: T, zero: T, offsets: T,
    places: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T,
    scale: T, queries: T, keys: T, heads: T,
    TERMS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) // heads
    head = tl.program_id(0) % heads
    i = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    document = _field(query_document, row, i, queries, -1)
    rank = _field(query_rank, row, i, queries, 0)
    tile = _queries(q, vectors, query_position, query_segment, zero, row, i, queries, head, heads, TERMS, SIZE, D)
    words = row_words(
        drop_key, tl.load(places + row * queries + i, (i < queries) & (drop_scale != 1), 0), drop_offset + head
    )
    m_i = tl.full((BLOCK_M,), -1e30, tl.float32)
    l_i = tl.zeros((BLOCK_M,), tl.float32)
    acc = tl.zeros((BLOCK_M, D), tl.float32)
    first, last = _partners(document, rank, key_document, key_rank, row, keys, 1)
    for start_n in range(first // BLOCK_N * BLOCK_N, last, BLOCK_N):
        j = start_n + tl.arange(0, BLOCK_N)
        seen = _seen(document, rank, _field(key_document, row, j, keys, -1), _field(key_rank, row, j, keys, 0))
        key = _tile(k, row, j, keys, head, heads, SIZE, D)
        qk = _scores(
            tile, key, seen, start_n, table, table_of_row, key_segment, offsets,
            scale, row, keys, head, heads, TERMS, SIZE, D, BLOCK_N,
        )  # fmt: skip
        m_ij = tl.maximum(m_i, tl.max(qk, 1))
        p = tl.exp(qk - m_ij[:, None])
        alpha = tl.exp(m_i - m_ij)
        m_i, l_i = m_ij, l_i * alpha + tl.sum(p, 1)
        if drop_scale != 1:
            p *= kept_share(words[:, None], column_words(drop_key, j)[None, :], drop_threshold, drop_scale)
        acc = acc * alpha[:, None] + _dot(p, _tile(v, row, j, keys, head, heads, SIZE, D))
    l_i = tl.where(l_i == 0, 1.0, l_i)
    at, inside = _at(row, i, queries, head, heads, SIZE, D)
    tl.store(out + at, acc / l_i[:, None], inside)
    tl.store(lse + tl.program_id(0) * queries + i, m_i + tl.log(l_i), i < queries)


@triton.jit(do_not_specialize=UNSPECIALISED)
def backward_queries(
    q: T, k: T, v: T, out: T, lse: T, dout: T, delta: T, dq: T, dtable: T, dvectors: T,
    query_document: T, query_rank: T, key_document: T, key_rank: T,
    table: T, table_of_row: T, vectors: T, query_position: T, query_segment: T, key_segment: T, zero: T, offsets: T,
    places: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T,
    scale: T, queries: T, keys: T, heads: T,
    TERMS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """Also the terms' gradients, and `delta`: each query's dot product of `out` and `dout`."""
    row = tl.program_id(0) // heads
    head = tl.program_id(0) % heads
    i = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    document = _field(query_document, row, i, queries, -1)
    rank = _field(query_rank, row, i, queries, 0)
    tile = _queries(q, vectors, query_position, query_segment, zero, row, i, queries, head, heads, TERMS, SIZE, D)
    _, positional, shift, segment, _ = tile
    words = row_words(
        drop_key, tl.load(places + row * queries + i, (i < queries) & (drop_scale != 1), 0), drop_offset + head
    )
    do = _tile(dout, row, i, queries, head, heads, SIZE, D)
    lse_i = _field(lse, tl.program_id(0), i, queries, 0.0)
    delta_i = tl.sum(do.to(tl.float32) * _tile(out, row, i, queries, head, heads, SIZE, D), 1)
    tl.store(delta + tl.program_id(0) * queries + i, delta_i, i < queries)
    dq_content = tl.zeros((BLOCK_M, D), tl.float32)
    dq_position = tl.zeros((BLOCK_M, D), tl.float32)
    dcontrast = tl.zeros((BLOCK_M,), tl.float32)
    first, last = _partners(document, rank, key_document, key_rank, row, keys, 1)
    for start_n in range(first // BLOCK_N * BLOCK_N, last, BLOCK_N):
        j = start_n + tl.arange(0, BLOCK_N)
        seen = _seen(document, rank, _field(key_document, row, j, keys, -1), _field(key_rank, row, j, keys, 0))
        key = _tile(k, row, j, keys, head, heads, SIZE, D)
        qk = _scores(
            tile, key, seen, start_n, table, table_of_row, key_segment, offsets,
            scale, row, keys, head, heads, TERMS, SIZE, D, BLOCK_N,
        )  # fmt: skip
        dp = _dot(do, tl.trans(_tile(v, row, j, keys, head, heads, SIZE, D)))
        if drop_scale != 1:
            dp *= kept_share(words[:, None], column_words(drop_key, j)[None, :], drop_threshold, drop_scale)
        ds = tl.exp(qk - lse_i[:, None]) * (dp - delta_i[:, None])
        dq_content += _dot(ds, key)
        if TERMS == RELATIVE:
            dcontrast += tl.sum(tl.where(segment[:, None] == _field(key_segment, row, j, keys, 0)[None, :], ds, 0.0), 1)
        if TERMS != NO_TERMS:
            for band in range(start_n + tl.min(shift), start_n + BLOCK_N + tl.max(shift), BLOCK_N):
                offset = band + tl.arange(0, BLOCK_N)
                column = offset[None, :] - shift[:, None] - start_n
                by_offset = tl.where((column >= 0) & (column < BLOCK_N), tl.gather(ds, column & (BLOCK_N - 1), 1), 0.0)
                if TERMS == OFFSET_BIAS:
                    entry = head * offsets + tl.minimum(tl.maximum(offset, 0), offsets - 1)
                    tl.atomic_add(dtable + row * heads * offsets + entry, tl.sum(by_offset, 0), sem="relaxed")
                else:
                    entries, listed = _at(tl.load(table_of_row + row), offset, offsets, head, heads, SIZE, D)
                    dq_position += _dot(by_offset, tl.load(table + entries, listed, 0.0))
                    tl.atomic_add(
                        dtable + entries, _dot(tl.trans(by_offset), positional) * scale, listed, sem="relaxed"
                    )
    acc = dq_content * scale
    if TERMS == RELATIVE:
        difference = _vector(vectors, 3, head, heads, SIZE, D) - _vector(vectors, 4, head, heads, SIZE, D)
        biased = _tile(q, row, i, queries, head, heads, SIZE, D) + _vector(vectors, 2, head, heads, SIZE, D)
        dq_segment = dcontrast[:, None] * difference * scale
        channel = tl.arange(0, D)
        to = (
            dvectors
            + (((row * tl.num_programs(1) + tl.program_id(1)) * 4).to(tl.int64) * heads + head) * SIZE
            + channel
        )
        tl.store(to, tl.sum(acc, 0), channel < SIZE)
        tl.store(to + heads * SIZE, tl.sum(dq_position, 0) * scale, channel < SIZE)
        tl.store(to + 2 * heads * SIZE, tl.sum(dq_segment, 0), channel < SIZE)
        tl.store(to + 3 * heads * SIZE, tl.sum(dcontrast[:, None] * biased, 0) * scale, channel < SIZE)
        acc += dq_position * scale + dq_segment
    at, inside = _at(row, i, queries, head, heads, SIZE, D)
    tl.store(dq + at, acc, inside)


@triton.jit(do_not_specialize=UNSPECIALISED)
def backward_keys(
    q: T, k: T, v: T, lse: T, dout: T, delta: T, dk: T, dv: T,
    query_document: T, query_rank: T, key_document: T, key_rank: T,
    table: T, table_of_row: T, vectors: T, query_position: T, query_segment: T, key_segment: T, zero: T, offsets: T,
    places: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T,
    scale: T, queries: T, keys: T, heads: T,
    TERMS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) // heads
    head = tl.program_id(0) % heads
    start_n = tl.program_id(1) * BLOCK_N
    j = start_n + tl.arange(0, BLOCK_N)
    document = _field(key_document, row, j, keys, -1)
    rank = _field(key_rank, row, j, keys, 0)
    words = column_words(drop_key, j)
    key = _tile(k, row, j, keys, head, heads, SIZE, D)
    value = _tile(v, row, j, keys, head, heads, SIZE, D)
    dk_acc = tl.zeros((BLOCK_N, D), tl.float32)
    dv_acc = tl.zeros((BLOCK_N, D), tl.float32)
    first, last = _partners(document, rank, query_document, query_rank, row, queries, -1)
    for start_m in range(first // BLOCK_M * BLOCK_M, last, BLOCK_M):
        i = start_m + tl.arange(0, BLOCK_M)
        seen = _seen(
            _field(query_document, row, i, queries, -1), _field(query_rank, row, i, queries, 0), document, rank
        )
        tile = _queries(q, vectors, query_position, query_segment, zero, row, i, queries, head, heads, TERMS, SIZE, D)
        qk = _scores(
            tile, key, seen, start_n, table, table_of_row, key_segment, offsets,
            scale, row, keys, head, heads, TERMS, SIZE, D, BLOCK_N,
        )  # fmt: skip
        p = tl.exp(qk - _field(lse, tl.program_id(0), i, queries, 0.0)[:, None])
        p_dropped = p
        if drop_scale != 1:
            own = row_words(drop_key, _field(places, row, i, queries, 0), drop_offset + head)
            p_dropped *= kept_share(own[:, None], words[None, :], drop_threshold, drop_scale)
        do = _tile(dout, row, i, queries, head, heads, SIZE, D)
        ds = p_dropped * _dot(do, tl.trans(value)) - p * _field(delta, tl.program_id(0), i, queries, 0.0)[:, None]
        dv_acc += _dot(tl.trans(p_dropped), do)
        dk_acc += _dot(tl.trans(ds), tile[0])
    at, inside = _at(row, j, keys, head, heads, SIZE, D)
    tl.store(dk + at, dk_acc * scale, inside)
    tl.store(dv + at, dv_acc, inside)
