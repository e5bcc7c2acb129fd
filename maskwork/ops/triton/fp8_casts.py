"""Casting a tile of 128 by 128 to FP8, for any kernel. `reference/fp8.py` defines the rounding."""

import triton
import triton.language as tl
from triton.language import tensor as T

from maskwork.ops.triton.rows import load_fp32


@triton.jit
def scale_of(largest: T) -> tuple[T, T]:
    """The least power of two by which a magnitude is at most 448 = 1.75 * 2^8, and its inverse."""
    exponent = ((largest.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8
    exponent = tl.minimum(tl.maximum(exponent, 27), 253)
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def e4m3(x: T) -> T:
    """The bits of the nearest value, ties to even. Triton's own cast is missing on sm_80."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = tl.minimum(bits & 0x7FFFFFFF, 0x43F00000)  # 480 and all above it become NaN.
    normal = ((magnitude + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20) - (120 << 3)
    # Below 2^-6 the values are 2^-9 apart, as fp32's are above 2^14.
    subnormal = (tl.abs(x) + 16384.0).to(tl.int32, bitcast=True) - 0x46800000
    return (tl.where(magnitude < 0x3C800000, subnormal, normal) | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def load_tile(matrix: T, first_row: T, first_column: T, rows: T, columns: T, stride: T) -> T:
    row, column = tl.arange(0, 128)[:, None], first_column + tl.arange(0, 128)[None, :]
    mask = (first_row + row < rows) & (column < columns)
    return load_fp32(matrix + tl.cast(first_row, tl.int64) * stride, row * stride + column, mask)


@triton.jit
def store_casts(
    matrix: T, first_row: T, first_column: T, rows: T, columns: T, stride: T,
    by_token: T, token_scales: T, by_channel: T, channel_scales: T,
) -> None:  # fmt: skip
    """Writes a tile's part of the `Casts` of a matrix."""
    index = tl.arange(0, 128)
    x = load_tile(matrix, first_row, first_column, rows, columns, stride)
    rows, columns = tl.cdiv(rows, 128) * 128, tl.cdiv(columns, 128) * 128
    scale, inverse = scale_of(tl.max(tl.abs(x), 1))
    tl.store(token_scales + first_column // 128 * rows + first_row + index, scale)
    corner = by_token + tl.cast(first_row, tl.int64) * columns + first_column
    tl.store(corner + index[:, None] * columns + index[None, :], e4m3(x * inverse[:, None]))
    scale, inverse = scale_of(tl.max(tl.abs(x), 0))
    tl.store(channel_scales + first_row // 128 * columns + first_column + index, scale)
    corner = by_channel + tl.cast(first_column, tl.int64) * rows + first_row
    tl.store(corner + index[None, :] * rows + index[:, None], e4m3(x * inverse[None, :]))
