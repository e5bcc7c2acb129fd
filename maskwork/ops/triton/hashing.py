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
def row_words(key: tl.tensor, dropout_id: tl.tensor, head: tl.tensor) -> tl.tensor:
    return _word(key, dropout_id * 4096 + head)


@triton.jit
def column_words(key: tl.tensor, column: tl.tensor) -> tl.tensor:
    return _word(key, -1 - column).to(tl.uint32)


@triton.jit(do_not_specialize=["drop_key"])
def tabulate_columns(table: tl.tensor, drop_key: tl.tensor, block: tl.constexpr) -> None:
    """Writes the columns' words to an int32 table whose length is a multiple of `block`."""
    column = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(table + column, column_words(tl.load(drop_key), column).to(tl.int32, bitcast=True))


@triton.jit
def halves(row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The multiplier and the addend that a row's word stands for, as int32."""
    return row.to(tl.int32) | 1, (row >> 32).to(tl.int32)


@triton.jit
def is_kept(multiplier: tl.tensor, addend: tl.tensor, column: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Whether dropout keeps an element. The row's halves and the column's word broadcast."""
    mixed = multiplier.to(tl.uint32) * column.to(tl.uint32) + addend.to(tl.uint32)
    return mixed.to(tl.int32, bitcast=True) >= threshold


@triton.jit
def kept_share(row: tl.tensor, column: tl.tensor, threshold: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """What dropout multiplies an element by. The two kinds of word broadcast."""
    multiplier, addend = halves(row)
    return tl.where(is_kept(multiplier, addend, column, threshold), scale, 0.0)
