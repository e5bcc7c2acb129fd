"""Which scores of a masked tile are visible.

That follows from up to four comparisons of the two tokens' fields. All layers and heads ask the same, so the answers
may be tabulated once, a bit for each score, as `visible` [batch, own blocks, other blocks, words, own tokens]. Only the
tiles within the spans are written. Without that table, each kernel compares the fields itself.

A tile is [own tokens, other tokens]. SIGN is 1 if the owners are queries. For keys it is -1.
`key_private` is [batch, padded keys], or None.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from maskwork.ops.triton.attention.selects import hide
from maskwork.ops.triton.attention.tiles import (
    MASKED,
    load_other_fields,
    load_own_fields,
    load_padded,
    load_per_token,
    load_span,
    nth_tile,
    program,
    tile_count,
    within,
)

WORD = tl.constexpr(32)


@triton.jit
def own_fields(documents: T, ranks: T, in_window: T, row: T, index: T, length: T) -> tuple[T, T, T, T]:
    """The documents, ranks, positions and indices of a program's own block. Only a window needs the positions."""
    document, rank = load_own_fields(documents, ranks, row, index, length)
    return document, rank, rank if in_window is None else load_per_token(in_window, row, index, length), index


@triton.jit
def _seen(
    own: tl.tuple, other_fields: T, other_positions: T, radius: T, key_private: T,
    row: T, index: T, own_length: T, length: T, SIGN: tl.constexpr,
) -> T:  # fmt: skip
    own_document, own_rank, own_position, own_index = own
    document, rank = load_other_fields(other_fields, row, index, length)
    in_order = rank[None, :] <= own_rank[:, None] if SIGN == 1 else rank[None, :] >= own_rank[:, None]
    seen = (own_document[:, None] == document[None, :]) & in_order
    if radius is not None:
        position = load_padded(other_positions, row, index, length)
        seen &= within(position[None, :] - (own_position - radius)[:, None], 0, 2 * radius + 1)
    if key_private is not None:
        if SIGN == 1:
            private = load_padded(key_private, row, index, length)[None, :]
        else:
            private = load_padded(key_private, row, own_index, own_length)[:, None]
        seen &= (private == 0) | (rank[None, :] == own_rank[:, None])
    return seen


@triton.jit
def _words(visible: T, row: T, block: T, tile: T, own_length: T, length: T, OWN: tl.constexpr, STEP: tl.constexpr) -> T:
    """Each own token's first word for a tile. The second, if the tile is longer than a word, lies OWN further on."""
    tiles = (row * tl.cdiv(own_length, OWN) + block) * tl.cdiv(length, STEP)
    return visible + (tiles + tile) * ((STEP + WORD - 1) // WORD * OWN) + tl.arange(0, OWN)


@triton.jit
def mask(
    qk: T, own: tl.tuple, visible: T, other_fields: T, other_positions: T, radius: T, key_private: T,
    row: T, block: T, tile: T, own_length: T, length: T, SIGN: tl.constexpr, PTX: tl.constexpr,
) -> T:  # fmt: skip
    """The scores of a block and the other side's `tile`, with minus infinity for those that are hidden."""
    other = tl.arange(0, qk.shape[1])
    if visible is None:
        index = tile * qk.shape[1] + other
        seen = _seen(own, other_fields, other_positions, radius, key_private, row, index, own_length, length, SIGN)
        qk = tl.where(seen, qk, float("-inf"))
    else:
        words = _words(visible, row, block, tile, own_length, length, qk.shape[0], qk.shape[1])
        word = tl.load(words)[:, None]
        if qk.shape[1] > WORD:
            word = tl.where(other[None, :] < WORD, word, tl.load(words + qk.shape[0])[:, None])
        qk = hide(qk, word, 1 << (other[None, :] % WORD), PTX)
    return qk


@triton.jit(do_not_specialize=["own_length", "other_length", "radius"])
def tabulate_visible(
    visible: T, spans: T, second_spans: T, own_document: T, own_rank: T, own_in_window: T,
    other_fields: T, other_positions: T, radius: T, key_private: T,
    own_length: T, other_length: T, SIGN: tl.constexpr, BLOCK_OWN: tl.constexpr, BLOCK_OTHER: tl.constexpr,
) -> None:  # fmt: skip
    row, _, block = program(own_length, 1, BLOCK_OWN)
    index, other = block * BLOCK_OWN + tl.arange(0, BLOCK_OWN), tl.arange(0, BLOCK_OTHER)
    own = own_fields(own_document, own_rank, own_in_window, row, index, own_length)
    span = load_span(spans, row, block, own_length, BLOCK_OWN, MASKED)
    second = None if second_spans is None else load_span(second_spans, row, block, own_length, BLOCK_OWN, MASKED)
    for visit in range(tile_count(span, second, MASKED)):
        tile = nth_tile(span, second, visit, MASKED)
        others = tile * BLOCK_OTHER + other
        seen = _seen(
            own, other_fields, other_positions, radius, key_private, row, others, own_length, other_length, SIGN
        )
        bits = tl.where(seen, 1 << (other[None, :] % WORD), 0)
        words = _words(visible, row, block, tile, own_length, other_length, BLOCK_OWN, BLOCK_OTHER)
        for word in tl.static_range((BLOCK_OTHER + WORD - 1) // WORD):
            tl.store(words + word * BLOCK_OWN, tl.sum(tl.where(other[None, :] // WORD == word, bits, 0), 1))


@triton.jit
def _store_span(spans: T, first: T, first_full: T, end_full: T, end: T) -> None:
    part = tl.arange(0, 4)
    values = tl.where(part < 2, tl.where(part == 0, first, first_full), tl.where(part == 2, end_full, end))
    tl.store(spans + tl.program_id(0) * 4 + part, values)


@triton.jit(do_not_specialize=["own_length", "other_length", "radius"])
def narrow_spans(
    spans: T, second_spans: T, wide_spans: T, own_document: T, own_rank: T, own_in_window: T,
    other_fields: T, other_positions: T, radius: T, key_private: T,
    own_length: T, other_length: T, SIGN: tl.constexpr, BLOCK_OWN: tl.constexpr, BLOCK_OTHER: tl.constexpr,
) -> None:  # fmt: skip
    """What private keys leave of the `wide_spans`, which were found as if there were none.

    A block's lowest and highest ranks do not tell which of them it sees, so every score is looked at. What is left is
    parted into two spans at its first gap, such as that between two copies of a text.
    """
    row, _, block = program(own_length, 1, BLOCK_OWN)
    index, other = block * BLOCK_OWN + tl.arange(0, BLOCK_OWN), tl.arange(0, BLOCK_OTHER)
    own = own_fields(own_document, own_rank, own_in_window, row, index, own_length)
    low, _, _, high = load_span(wide_spans, row, block, own_length, BLOCK_OWN, MASKED)
    _store_span(spans, 0, 0, 0, 0)
    first, first_full, end_full, end, begun = 0, 0, 0, 0, 0
    for tile in range(low, high):
        others = tile * BLOCK_OTHER + other
        seen = _seen(
            own, other_fields, other_positions, radius, key_private, row, others, own_length, other_length, SIGN
        )
        count = tl.sum(seen.to(tl.int32))
        if count > 0:
            if (begun == 0) | ((begun == 1) & (tile > end)):
                _store_span(spans, first, first_full, end_full, end)
                first, first_full, end_full, begun = tile, tile, tile, begun + 1
            is_full = count == tl.minimum(own_length - block * BLOCK_OWN, BLOCK_OWN) * BLOCK_OTHER
            # Only a span's first run of full tiles is taken as full.
            if is_full & ((first_full == end_full) | (end_full == tile)):
                first_full, end_full = tl.where(first_full == end_full, tile, first_full), tile + 1
            end = tile + 1
    _store_span(second_spans, first, first_full, end_full, end)
