"""The casts of FP8 products. One pass gives a matrix both ways round, and the activation's own pass gives its results.

A norm's pass cannot: it holds whole rows, and the weight's gradient needs blocks of 128 tokens.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from maskwork.ops.fp8 import Casts, Factor, Fp8Matmul
from maskwork.ops.fused.activation import FusedActivation
from maskwork.ops.reference.fp8 import BLOCK
from maskwork.ops.triton import launching
from maskwork.ops.triton.activation import TritonActivation
from maskwork.ops.triton.fp8_casts import e4m3, load_tile, scale_of, store_casts


@triton.jit
def _own_tile(channels: T) -> tuple[T, T]:
    """The program's place among the tiles. Programs that run together lie side by side in memory."""
    return tl.program_id(0) // tl.cdiv(channels, 128), tl.program_id(0) % tl.cdiv(channels, 128)


@triton.jit(do_not_specialize=["rows"])
def cast_both_ways(
    x: T, rows: T, channels: T, stride: T, by_token: T, token_scales: T, by_channel: T, channel_scales: T
) -> None:
    down, along = _own_tile(channels)
    store_casts(x, down * 128, along * 128, rows, channels, stride, by_token, token_scales, by_channel, channel_scales)


@triton.jit
def cast_weight(
    x: T, rows: T, channels: T, stride: T, values: T, scales: T, depth: T, scale_stride: T, TRANSPOSED: tl.constexpr
) -> None:
    down, along = _own_tile(channels)
    tile = load_tile(x, down * 128, along * 128, rows, channels, stride)
    scale, inverse = scale_of(tl.max(tl.abs(tile)))
    row, column = down * 128 + tl.arange(0, 128)[:, None], along * 128 + tl.arange(0, 128)[None, :]
    if TRANSPOSED:
        tl.store(scales + along * scale_stride + down, scale)
        tl.store(values + column.to(tl.int64) * depth + row, e4m3(tile * inverse))
    else:
        tl.store(scales + down * scale_stride + along, scale)
        tl.store(values + row.to(tl.int64) * depth + column, e4m3(tile * inverse))


class TritonFp8Matmul(Fp8Matmul):
    def __init__(self) -> None:
        super().__init__()
        self.activation = FusedActivation(TritonActivation(self._room_for_casts)).activation

    def cast(self, x: Tensor) -> Casts:
        casts = Casts.empty(x)
        _launch(cast_both_ways, x, **_pointers(casts))
        return casts

    def cast_weight(self, weight: Tensor, transposed: bool) -> Factor:
        rows, depth = weight.shape[::-1] if transposed else weight.shape
        values, scales = factor = Factor.empty(weight, rows, depth, is_weight=True)
        _launch(
            cast_weight, weight, values=values.view(torch.uint8), scales=scales,
            depth=values.shape[1], scale_stride=scales.stride(0), TRANSPOSED=transposed,
        )  # fmt: skip
        return factor

    def _room_for_casts(self, result: Tensor) -> dict[str, Tensor]:
        casts = Casts.empty(result)
        self.offer(result, casts)
        return _pointers(casts)


def _pointers(casts: Casts) -> dict[str, Tensor]:
    by_token, by_channel = casts
    return {
        "by_token": by_token.values.view(torch.uint8),
        "token_scales": by_token.scales.T,
        "by_channel": by_channel.values.view(torch.uint8),
        "channel_scales": by_channel.scales.T,
    }


def _launch(kernel: Any, x: Tensor, **arguments: Any) -> None:
    x = x if x.stride(1) == 1 else x.contiguous()
    rows, channels = x.shape
    tiles = -(-rows // BLOCK) * -(-channels // BLOCK)
    launching.launch(kernel, (tiles,), x=x, rows=rows, channels=channels, stride=x.stride(0), num_warps=8, **arguments)
