"""Linear layers whose three products round both factors to FP8 (E4M3), with a scale for each block.

A block runs along the dimension that the product sums over: 128 values of an activation or a gradient, or 128 by 128
of a weight. Scales are powers of two. So a value's rounding depends on its block only where it is below about 2^-14 of
the block's largest, and a run hardly depends on how a layout cuts its matrices.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 128
E4M3 = torch.float8_e4m3fn
SMALLEST_SCALE = 2.0**-100
"""That of a block of zeros."""


def quantized(x: Tensor, block_rows: int) -> tuple[Tensor, Tensor]:
    """A matrix in FP8, padded with zeros to multiples of 128, and the fp32 scale of each `block_rows` by 128 of it."""
    padded = F.pad(x.float(), (0, -x.shape[1] % BLOCK, 0, -x.shape[0] % BLOCK))
    blocks = padded.reshape(-1, block_rows, padded.shape[1] // BLOCK, BLOCK)
    # The least power of two by which the largest value fits in E4M3, whose range ends at 448 = 0.875 * 2^9.
    mantissa, exponent = torch.frexp(blocks.abs().amax((1, 3), keepdim=True).clamp(min=448 * SMALLEST_SCALE))
    scales = torch.ldexp(torch.ones_like(mantissa), exponent - 9 + (mantissa > 0.875))
    # The cast would saturate infinity, and hide an overflow from the optimizer.
    scaled = (blocks / scales).nan_to_num(torch.nan, torch.nan, torch.nan)
    return scaled.to(E4M3).view(padded.shape), scales[:, 0, :, 0]


def dequantized(values: Tensor, scales: Tensor) -> Tensor:
    """The inverse of `quantized`, in fp32 and with the padding."""
    return (values.float().view(len(scales), -1, scales.shape[1], BLOCK) * scales[:, None, :, None]).view(values.shape)


def _rounded(x: Tensor, block_rows: int = 1) -> Tensor:
    return dequantized(*quantized(x, block_rows))[: x.shape[0], : x.shape[1]]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return (_rounded(x) @ _rounded(weight, BLOCK).T).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return (_rounded(grad) @ _rounded(weight, BLOCK)).to(x.dtype), (_rounded(grad.T) @ _rounded(x.T).T).to(x.dtype)


def fp8_linears(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """As `linears`. The layers share one product, and biases are added in the input's type."""
    product: Tensor = _Product.apply(x.flatten(0, -2), torch.cat(list(weights)))
    outputs = product.unflatten(0, x.shape[:-1]).split([len(weight) for weight in weights], -1)
    return tuple(out if bias is None else out + bias for out, bias in zip(outputs, biases, strict=True))
