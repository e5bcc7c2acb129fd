"""What the attention kernels share: where a tile lies in memory, and which tiles are skipped, full or masked.

A program owns one block of queries and walks over blocks of keys; for the keys' gradients it is the other way round.
Its *span* is four block numbers, `first <= first_full <= end_full <= end`. Outside [first, end) nothing is visible, so
those tiles are skipped. Inside [first_full, end_full) everything is visible, so those tiles need no mask.
With private keys a block also has a `second` span, which lies after the first. Either may be empty.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

FULL, MASKED = map(tl.constexpr, range(2))
PADDING = tl.constexpr(128)
"""The kernels' own buffers are padded to a multiple of this, which every block size divides."""
_FAR = tl.constexpr(2**31 - 1)
_BLOCKS_PER_SCAN = tl.constexpr(16)


@triton.jit
def dot(a: T, b: T, acc: T | None = None) -> T:
    # Three passes give fp32 its own precision on tensor cores. Other types ignore the setting.
    return tl.dot(a.to(b.dtype), b, acc, input_precision="tf32x3")


@triton.jit
def padded(length: T) -> T:
    return tl.cdiv(length, PADDING) * PADDING


@triton.jit
def within(index: T, low: T, high: T) -> T:
    """Whether low <= index < high, in one comparison: below `low`, the difference wraps round to a huge number."""
    return (index - low).to(tl.uint32) < tl.cast(high - low, tl.uint32)


@triton.jit
def program(length: T, heads: T, BLOCK: tl.constexpr) -> tuple[T, T, T]:
    """This program's row, head and block. A head's blocks start together, so they share its tensors in L2."""
    blocks = tl.cdiv(length, BLOCK)
    row_and_head = tl.program_id(0) // blocks
    return (row_and_head // heads).to(tl.int64), row_and_head % heads, tl.program_id(0) % blocks


@triton.jit
def _pointers(head: T, stride: T, start: T, BLOCK: tl.constexpr, BLOCK_D: tl.constexpr) -> T:
    within = tl.arange(0, BLOCK)[:, None] * stride + tl.arange(0, BLOCK_D)[None, :]
    return head + tl.cast(start, tl.int64) * stride + within


@triton.jit
def inside(start: T, length: T, BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr) -> T:
    """Which elements of a block [BLOCK, BLOCK_D] exist."""
    return (tl.arange(0, BLOCK)[:, None] < length - start) & (tl.arange(0, BLOCK_D)[None, :] < HEAD_DIM)


@triton.jit
def load_block(
    head: T, stride: T, start: T, length: T, BLOCK: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    KIND: tl.constexpr = MASKED,
) -> T:  # fmt: skip
    """One head's tokens from `start` on, padded with zeros to [BLOCK, BLOCK_D]. A full tile has all its tokens."""
    pointers = _pointers(head, stride, start, BLOCK, BLOCK_D)
    if KIND == FULL and HEAD_DIM == BLOCK_D:
        block = tl.load(pointers)
    else:
        block = tl.load(pointers, inside(start, length, BLOCK, HEAD_DIM, BLOCK_D), 0.0)
    return block


@triton.jit
def store_block(head: T, stride: T, start: T, length: T, block: T, HEAD_DIM: tl.constexpr) -> None:
    pointers = _pointers(head, stride, start, block.shape[0], block.shape[1])
    tl.store(pointers, block, inside(start, length, block.shape[0], HEAD_DIM, block.shape[1]))


@triton.jit
def dense_tile(matrices: T, row_and_head: T, start_m: T, start_n: T, m: T, n: T, queries: T, keys: T) -> T:
    """Pointers [m, n] into a padded [batch, heads, queries, keys]. `m` and `n` count within the tile."""
    corner = matrices + (row_and_head * padded(queries) + start_m) * padded(keys) + start_n
    return corner + (m[:, None] * padded(keys) + n[None, :])


@triton.jit
def load_span(
    spans: T, row: T, block: T, length: T, BLOCK: tl.constexpr, FIRST_KIND: tl.constexpr = FULL
) -> tuple[T, T, T, T]:
    """If FIRST_KIND is MASKED, the full tiles count as masked too."""
    span = spans + (row * tl.cdiv(length, BLOCK) + block) * 4
    first, end = tl.load(span), tl.load(span + 3)
    first_full, end_full = end, end
    if FIRST_KIND == FULL:
        first_full, end_full = tl.load(span + 1), tl.load(span + 2)
    return first, first_full, end_full, end


@triton.jit
def _count_in(span: tl.tuple, KIND: tl.constexpr) -> T:
    first, first_full, end_full, end = span
    count = end_full - first_full
    if KIND == MASKED:
        count = end - first - count
    return count


@triton.jit
def _nth_in(span: tl.tuple, n: T, KIND: tl.constexpr) -> T:
    """The block number of a span's n-th tile of one kind. The masked ones lie on both sides of the full ones."""
    first, first_full, end_full, _ = span
    block = first_full + n
    if KIND == MASKED:
        block = tl.where(first + n < first_full, first + n, first + n + end_full - first_full)
    return block


@triton.jit
def tile_count(span: tl.tuple, second: tl.tuple | None, KIND: tl.constexpr) -> T:
    count = _count_in(span, KIND)
    if second is not None:
        count += _count_in(second, KIND)
    return count


@triton.jit
def nth_tile(span: tl.tuple, second: tl.tuple | None, n: T, KIND: tl.constexpr) -> T:
    """The same through both spans, so that one loop serves them."""
    block = _nth_in(span, n, KIND)
    if second is not None:
        beyond = n - _count_in(span, KIND)
        block = tl.where(beyond < 0, block, _nth_in(second, beyond, KIND))
    return block


@triton.jit
def _load_fields(documents: T, ranks: T, row: T, index: T, length: T) -> tuple[T, T]:
    """Some tokens' documents and ranks. Past the row's end they are padding."""
    at = row * length + index
    return tl.load(documents + at, index < length, -1), tl.load(ranks + at, index < length, 0)


@triton.jit
def load_own_fields(documents: T, ranks: T, row: T, index: T, length: T) -> tuple[T, T]:
    """The fields of a program's own block. Padding gets a document that nothing else has, so no comparison matches."""
    document, rank = _load_fields(documents, ranks, row, index, length)
    return tl.where(document < 0, -_FAR, document), rank


@triton.jit
def load_other_fields(other_fields: T, row: T, index: T, length: T) -> tuple[T, T]:
    """The fields of a block that a program walks over, from the padded copy that `find_spans` made."""
    documents = other_fields + 2 * row * padded(length)
    return tl.load(documents + index), tl.load(documents + padded(length) + index)


@triton.jit
def load_per_token(values: T, row: T, index: T, length: T) -> T:
    """Some tokens' entries of [batch, length], and zeros past the row's end."""
    return tl.load(values + row * length + index, index < length, 0)


@triton.jit
def load_shift(query_position: T, zero: T, row: T, offs_m: T, queries: T) -> T:
    """What each query adds to a key's index to get their entry in a table by offset."""
    return zero - tl.load(query_position + row * queries + tl.minimum(offs_m, queries - 1))


@triton.jit
def load_padded(values: T, row: T, index: T, length: T) -> T:
    """Some tokens' entries of [batch, padded length]. Inside a loop, a mask would cost more than the load."""
    return tl.load(values + row * padded(length) + index)


@triton.jit(do_not_specialize=["own_length", "other_length", "radius"])
def find_spans(
    spans: T, other_fields: T, own_document: T, own_rank: T, other_document: T, other_rank: T,
    other_positions: T, own_in_window: T, other_in_window: T, radius: T,
    own_length: T, other_length: T, SIGN: tl.constexpr, BLOCK_OWN: tl.constexpr, BLOCK_OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """The span of each block, and the other side's documents and ranks as [batch, 2, padded length].

    With a sliding window, the other side's positions are padded too; without one, its four arguments are None.
    SIGN is 1 if the owners are queries. For keys it is -1, which turns the order of ranks round.
    """
    row, _, block = program(own_length, 1, BLOCK_OWN)
    index = block * BLOCK_OWN + tl.arange(0, BLOCK_OWN)
    document, rank = _load_fields(own_document, own_rank, row, index, own_length)
    real = document >= 0
    lowest_document = tl.min(tl.where(real, document, _FAR))
    highest_document = tl.max(document)
    lowest_rank = tl.min(tl.where(real, SIGN * rank, _FAR))
    highest_rank = tl.max(tl.where(real, SIGN * rank, -_FAR))
    has_padding = tl.min(tl.where(index < own_length, document, 0)) < 0
    one_document = (lowest_document == highest_document) & ~has_padding
    if radius is not None:
        # The window cuts off the start of the block's lowest document and the end of its highest.
        position = load_per_token(own_in_window, row, index, own_length)
        earliest = tl.min(tl.where(document == lowest_document, position, _FAR))
        latest = tl.max(tl.where(document == highest_document, position, -_FAR))

    first, first_full, end_full, end = _FAR, _FAR, _FAR, 0
    for scanned in range(0, tl.cdiv(other_length, BLOCK_OTHER), _BLOCKS_PER_SCAN):
        blocks = scanned + tl.arange(0, _BLOCKS_PER_SCAN)
        others = blocks[:, None] * BLOCK_OTHER + tl.arange(0, BLOCK_OTHER)[None, :]
        documents, ranks = _load_fields(other_document, other_rank, row, others, other_length)
        if block == 0:
            copy = other_fields + 2 * row * padded(other_length) + others
            tl.store(copy, documents, others < padded(other_length))
            tl.store(copy + padded(other_length), ranks, others < padded(other_length))
        near = (documents >= lowest_document) & (documents <= highest_document)
        near_some, near_all = near, near
        if radius is not None:
            positions = load_per_token(other_in_window, row, others, other_length)
            if block == 0:
                padded_copy = other_positions + row * padded(other_length) + others
                tl.store(padded_copy, positions, others < padded(other_length))
            near_some &= (documents > lowest_document) | (positions + radius >= earliest)
            near_some &= (documents < highest_document) | (positions - radius <= latest)
            near_all &= (positions + radius >= latest) & (positions - radius <= earliest)
        needed = tl.max((near_some & (SIGN * ranks <= highest_rank)).to(tl.int32), 1) > 0
        full = tl.min((near_all & (SIGN * ranks <= lowest_rank) & one_document).to(tl.int32), 1) > 0
        first = tl.minimum(first, tl.min(tl.where(needed, blocks, _FAR)))
        end = tl.maximum(end, tl.max(tl.where(needed, blocks + 1, 0)))
        # Only the first run of full tiles is taken as full; a later one is merely masked in vain.
        first_full = tl.minimum(first_full, tl.min(tl.where(full, blocks, _FAR)))
        end_full = tl.minimum(end_full, tl.min(tl.where(~full & (blocks > first_full), blocks, _FAR)))

    span = spans + tl.program_id(0) * 4
    tl.store(span, tl.minimum(first, end))
    tl.store(span + 1, tl.minimum(first_full, end))
    tl.store(span + 2, tl.minimum(end_full, end))
    tl.store(span + 3, end)
