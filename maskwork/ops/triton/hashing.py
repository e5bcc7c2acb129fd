"""The dropout hash that `ops/randomness.py` defines."""

import triton
import triton.language as tl


@triton.jit
def _word(key: tl.tensor, counter: tl.tensor) -> tl.tensor:
    z = counter.to(tl.int64).to(tl.uint64) * 0x9E3779B97F4A7C15 + key.to(tl.uint64)
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def row_words(key: tl.tensor, place: tl.tensor, head: tl.tensor) -> tl.tensor:
    return _word(key, place * 4096 + head)


@triton.jit
def column_words(key: tl.tensor, column: tl.tensor) -> tl.tensor:
    return _word(key, -1 - column).to(tl.uint32)


@triton.jit
def kept_share(row: tl.tensor, column: tl.tensor, threshold: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """What dropout multiplies an element by. The two kinds of word broadcast."""
    mixed = (row.to(tl.uint32) | 1) * column + (row >> 32).to(tl.uint32)
    return tl.where(mixed.to(tl.int32, bitcast=True) >= threshold, scale, 0.0)
