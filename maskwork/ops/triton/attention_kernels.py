"""Flash attention with visibility by rank, T5's bias and XLNet's relative terms.

Activations are contiguous [batch, length, heads, SIZE]. `TERMS` is 0 for none, 1 for T5 and 2 for XLNet.
A term by offset is computed on the band of offsets that a tile needs, and then gathered into the tile.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from maskwork.ops.triton.hashing import column_words, kept_share, row_words
from maskwork.ops.triton.launching import UNSPECIALISED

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
    first, last = length + 0, length * 0
    for start in range(0, length, _SCAN):
        index = start + tl.arange(0, _SCAN)
        other = _field(documents, row, index, length, -1)
        possible = (other >= low) & (other <= high) & (SIGN * _field(ranks, row, index, length, 0) <= limit)
        first = tl.minimum(first, tl.min(tl.where(possible, index, _FAR)))
        last = tl.maximum(last, tl.max(tl.where(possible, index + 1, 0)))
    return first, last


@triton.jit
def _queries(
    q: T,
    vectors: T,
    query_position: T,
    query_segment: T,
    zero: T,
    row: T,
    i: T,
    queries: T,
    head: T,
    heads: T,
    TERMS: tl.constexpr,
    SIZE: tl.constexpr,
    D: tl.constexpr,
) -> tuple[T, T, T, T, T]:
    """What scores need of a tile of queries. Only the contrast between segments survives the softmax."""
    plain = _tile(q, row, i, queries, head, heads, SIZE, D)
    content, positional, shift, segment = plain, plain, i, i
    contrast = tl.zeros(i.shape, tl.float32)
    if TERMS > 0:
        shift = zero - tl.load(query_position + row * queries + tl.minimum(i, queries - 1))
    if TERMS == 2:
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
    start: T,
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
    N: tl.constexpr,
) -> T:
    content, positional, shift, segment, contrast = tile
    j = start + tl.arange(0, N)
    scores = _dot(content, tl.trans(k))
    if TERMS == 2:
        scores += tl.where(segment[:, None] == _field(key_segment, row, j, keys, 0)[None, :], contrast[:, None], 0.0)
        direction = tl.load(table_of_row + row)
        for band in range(start + tl.min(shift), start + N + tl.max(shift), N):
            by_offset = _dot(
                positional, tl.trans(_tile(table, direction, band + tl.arange(0, N), offsets, head, heads, SIZE, D))
            )
            column = j[None, :] + shift[:, None] - band
            scores += tl.where((column >= 0) & (column < N), tl.gather(by_offset, column & (N - 1), 1), 0.0)
    scores *= scale
    if TERMS == 1:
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
    TERMS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) // heads
    head = tl.program_id(0) % heads
    i = tl.program_id(1) * M + tl.arange(0, M)
    document = _field(query_document, row, i, queries, -1)
    rank = _field(query_rank, row, i, queries, 0)
    tile = _queries(q, vectors, query_position, query_segment, zero, row, i, queries, head, heads, TERMS, SIZE, D)
    words = row_words(
        drop_key, tl.load(places + row * queries + i, (i < queries) & (drop_scale != 1), 0), drop_offset + head
    )
    peak = tl.full((M,), -1e30, tl.float32)
    total = tl.zeros((M,), tl.float32)
    mixed = tl.zeros((M, D), tl.float32)
    first, last = _partners(document, rank, key_document, key_rank, row, keys, 1)
    for start in range(first // N * N, last, N):
        j = start + tl.arange(0, N)
        seen = _seen(document, rank, _field(key_document, row, j, keys, -1), _field(key_rank, row, j, keys, 0))
        key = _tile(k, row, j, keys, head, heads, SIZE, D)
        scores = _scores(
            tile, key, seen, start, table, table_of_row, key_segment, offsets,
            scale, row, keys, head, heads, TERMS, SIZE, D, N,
        )  # fmt: skip
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - higher[:, None])
        fading = tl.exp(peak - higher)
        peak, total = higher, total * fading + tl.sum(weights, 1)
        if drop_scale != 1:
            weights *= kept_share(words[:, None], column_words(drop_key, j)[None, :], drop_threshold, drop_scale)
        mixed = mixed * fading[:, None] + _dot(weights, _tile(v, row, j, keys, head, heads, SIZE, D))
    total = tl.where(total == 0, 1.0, total)
    at, inside = _at(row, i, queries, head, heads, SIZE, D)
    tl.store(out + at, mixed / total[:, None], inside)
    tl.store(lse + tl.program_id(0) * queries + i, peak + tl.log(total), i < queries)


@triton.jit(do_not_specialize=UNSPECIALISED)
def backward_queries(
    q: T, k: T, v: T, out: T, lse: T, upstream: T, expected: T, grad_q: T, grad_table: T, grad_vectors: T,
    query_document: T, query_rank: T, key_document: T, key_rank: T,
    table: T, table_of_row: T, vectors: T, query_position: T, query_segment: T, key_segment: T, zero: T, offsets: T,
    places: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T,
    scale: T, queries: T, keys: T, heads: T,
    TERMS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Also the terms' gradients, and `expected`: the mean gradient of each query's probabilities."""
    row = tl.program_id(0) // heads
    head = tl.program_id(0) % heads
    i = tl.program_id(1) * M + tl.arange(0, M)
    document = _field(query_document, row, i, queries, -1)
    rank = _field(query_rank, row, i, queries, 0)
    tile = _queries(q, vectors, query_position, query_segment, zero, row, i, queries, head, heads, TERMS, SIZE, D)
    _, positional, shift, segment, _ = tile
    words = row_words(
        drop_key, tl.load(places + row * queries + i, (i < queries) & (drop_scale != 1), 0), drop_offset + head
    )
    above = _tile(upstream, row, i, queries, head, heads, SIZE, D)
    normaliser = _field(lse, tl.program_id(0), i, queries, 0.0)
    mean = tl.sum(above.to(tl.float32) * _tile(out, row, i, queries, head, heads, SIZE, D), 1)
    tl.store(expected + tl.program_id(0) * queries + i, mean, i < queries)
    by_content = tl.zeros((M, D), tl.float32)
    by_position = tl.zeros((M, D), tl.float32)
    same = tl.zeros((M,), tl.float32)
    first, last = _partners(document, rank, key_document, key_rank, row, keys, 1)
    for start in range(first // N * N, last, N):
        j = start + tl.arange(0, N)
        seen = _seen(document, rank, _field(key_document, row, j, keys, -1), _field(key_rank, row, j, keys, 0))
        key = _tile(k, row, j, keys, head, heads, SIZE, D)
        scores = _scores(
            tile, key, seen, start, table, table_of_row, key_segment, offsets,
            scale, row, keys, head, heads, TERMS, SIZE, D, N,
        )  # fmt: skip
        slope = _dot(above, tl.trans(_tile(v, row, j, keys, head, heads, SIZE, D)))
        if drop_scale != 1:
            slope *= kept_share(words[:, None], column_words(drop_key, j)[None, :], drop_threshold, drop_scale)
        gradient = tl.exp(scores - normaliser[:, None]) * (slope - mean[:, None])
        by_content += _dot(gradient, key)
        if TERMS == 2:
            same += tl.sum(
                tl.where(segment[:, None] == _field(key_segment, row, j, keys, 0)[None, :], gradient, 0.0), 1
            )
        if TERMS > 0:
            for band in range(start + tl.min(shift), start + N + tl.max(shift), N):
                offset = band + tl.arange(0, N)
                column = offset[None, :] - shift[:, None] - start
                by_offset = tl.where((column >= 0) & (column < N), tl.gather(gradient, column & (N - 1), 1), 0.0)
                if TERMS == 1:
                    entry = head * offsets + tl.minimum(tl.maximum(offset, 0), offsets - 1)
                    tl.atomic_add(grad_table + row * heads * offsets + entry, tl.sum(by_offset, 0), sem="relaxed")
                else:
                    entries, listed = _at(tl.load(table_of_row + row), offset, offsets, head, heads, SIZE, D)
                    by_position += _dot(by_offset, tl.load(table + entries, listed, 0.0))
                    tl.atomic_add(
                        grad_table + entries, _dot(tl.trans(by_offset), positional) * scale, listed, sem="relaxed"
                    )
    total = by_content * scale
    if TERMS == 2:
        difference = _vector(vectors, 3, head, heads, SIZE, D) - _vector(vectors, 4, head, heads, SIZE, D)
        biased = _tile(q, row, i, queries, head, heads, SIZE, D) + _vector(vectors, 2, head, heads, SIZE, D)
        by_segment = same[:, None] * difference * scale
        channel = tl.arange(0, D)
        to = (
            grad_vectors
            + (((row * tl.num_programs(1) + tl.program_id(1)) * 4).to(tl.int64) * heads + head) * SIZE
            + channel
        )
        tl.store(to, tl.sum(total, 0), channel < SIZE)
        tl.store(to + heads * SIZE, tl.sum(by_position, 0) * scale, channel < SIZE)
        tl.store(to + 2 * heads * SIZE, tl.sum(by_segment, 0), channel < SIZE)
        tl.store(to + 3 * heads * SIZE, tl.sum(same[:, None] * biased, 0) * scale, channel < SIZE)
        total += by_position * scale + by_segment
    at, inside = _at(row, i, queries, head, heads, SIZE, D)
    tl.store(grad_q + at, total, inside)


@triton.jit(do_not_specialize=UNSPECIALISED)
def backward_keys(
    q: T, k: T, v: T, lse: T, upstream: T, expected: T, grad_k: T, grad_v: T,
    query_document: T, query_rank: T, key_document: T, key_rank: T,
    table: T, table_of_row: T, vectors: T, query_position: T, query_segment: T, key_segment: T, zero: T, offsets: T,
    places: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T,
    scale: T, queries: T, keys: T, heads: T,
    TERMS: tl.constexpr, SIZE: tl.constexpr, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0) // heads
    head = tl.program_id(0) % heads
    start = tl.program_id(1) * N
    j = start + tl.arange(0, N)
    document = _field(key_document, row, j, keys, -1)
    rank = _field(key_rank, row, j, keys, 0)
    words = column_words(drop_key, j)
    key = _tile(k, row, j, keys, head, heads, SIZE, D)
    value = _tile(v, row, j, keys, head, heads, SIZE, D)
    to_key = tl.zeros((N, D), tl.float32)
    to_value = tl.zeros((N, D), tl.float32)
    first, last = _partners(document, rank, query_document, query_rank, row, queries, -1)
    for begin in range(first // M * M, last, M):
        i = begin + tl.arange(0, M)
        seen = _seen(
            _field(query_document, row, i, queries, -1), _field(query_rank, row, i, queries, 0), document, rank
        )
        tile = _queries(q, vectors, query_position, query_segment, zero, row, i, queries, head, heads, TERMS, SIZE, D)
        scores = _scores(
            tile, key, seen, start, table, table_of_row, key_segment, offsets,
            scale, row, keys, head, heads, TERMS, SIZE, D, N,
        )  # fmt: skip
        probability = tl.exp(scores - _field(lse, tl.program_id(0), i, queries, 0.0)[:, None])
        kept = probability
        if drop_scale != 1:
            own = row_words(drop_key, _field(places, row, i, queries, 0), drop_offset + head)
            kept *= kept_share(own[:, None], words[None, :], drop_threshold, drop_scale)
        above = _tile(upstream, row, i, queries, head, heads, SIZE, D)
        gradient = (
            kept * _dot(above, tl.trans(value))
            - probability * _field(expected, tl.program_id(0), i, queries, 0.0)[:, None]
        )
        to_value += _dot(tl.trans(kept), above)
        to_key += _dot(tl.trans(gradient), tile[0])
    at, inside = _at(row, j, keys, head, heads, SIZE, D)
    tl.store(grad_k + at, to_key * scale, inside)
    tl.store(grad_v + at, to_value, inside)
