"""Bias, activation, gate and dropout: the kernel and its launches."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from maskwork.ops.fused_activation import ActivationInputs
from maskwork.ops.main_grad import VectorGradients
from maskwork.ops.slices import side_by_side
from maskwork.ops.triton.hashing import column_words
from maskwork.ops.triton.launching import UNSPECIALISED
from maskwork.ops.triton.rows import (
    BLOCK_COLUMNS,
    apply_dropout,
    finish_sums,
    launch_over_rows,
    load_fp32,
    partial_sums,
)


@triton.jit
def _relu(z: T) -> tuple[T, T]:
    return tl.where(z < 0, 0.0, z), tl.where(z > 0, 1.0, 0.0)


@triton.jit
def _gelu(z: T) -> tuple[T, T]:
    cdf = 0.5 + 0.5 * tl.erf(z * 0.70710678)
    return z * cdf, cdf + z * tl.exp(-0.5 * z * z) * 0.39894228


@triton.jit
def _gelu_tanh(z: T) -> tuple[T, T]:
    # (1 + tanh(u)) / 2 is sigmoid(2u), where u = sqrt(2 / pi) * (z + 0.044715 z^3).
    cdf = tl.sigmoid(z * (1.5957691 + 0.0713548 * z * z))
    return z * cdf, cdf + z * cdf * (1 - cdf) * (1.5957691 + 0.2140644 * z * z)


@triton.jit
def _silu(z: T) -> tuple[T, T]:
    share = tl.sigmoid(z)
    return z * share, share + z * share * (1 - share)


ACTIVATIONS = {"relu": _relu, "gelu": _gelu, "gelu_tanh": _gelu_tanh, "silu": _silu}
"""Each gives the value and the slope."""


@triton.jit(do_not_specialize=UNSPECIALISED)
def activation(
    x: T, bias: T, gate: T, out: T, grad_out: T, grad_gate: T, sums: T,
    rows: T, channels: T, stride: T, out_stride: T,
    places: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T, KIND: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Forward; or, given `grad_out`, backward, with the gradient of x in `out` and the bias's in `sums`.

    The rows of `x` and `gate` are `stride` apart, and those of `out` and `grad_gate` `out_stride`.
    """
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < channels
    words = column_words(drop_key, drop_offset + column)
    shift = 0.0 if bias is None else load_fp32(bias, column, mask)
    grad_bias = tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        long_row = tl.cast(row, tl.int64)
        offsets, out_offsets = long_row * stride + column, long_row * out_stride + column
        value, slope = KIND(load_fp32(x, offsets, mask) + shift)
        result = value if grad_out is None else load_fp32(grad_out, long_row * channels + column, mask)
        result = apply_dropout(result, row, words, places, drop_key, drop_threshold, drop_scale)
        if grad_gate is not None:
            tl.store(grad_gate + out_offsets, result * value, mask)
        if gate is not None:
            result *= load_fp32(gate, offsets, mask)
        if grad_out is not None:
            result *= slope
            grad_bias += result
        tl.store(out + out_offsets, result, mask)
    if sums is not None:
        tl.store(sums + tl.program_id(0) * channels + column, grad_bias, mask)


class TritonActivation:
    """The `ActivationKernels` of this back end."""

    def activation_forward(self, inputs: ActivationInputs, out: Tensor) -> None:
        _launch(inputs, out, None, grad_out=None, sums=None)

    def activation_backward(
        self,
        inputs: ActivationInputs,
        grad_out: Tensor,
        grad_x: Tensor,
        grad_gate: Tensor | None,
        bias: VectorGradients,
    ) -> Tensor | None:
        sums = None if inputs.bias is None else partial_sums(grad_out, 1)
        _launch(inputs, grad_x, grad_gate, grad_out=grad_out, sums=sums)
        return None if sums is None else finish_sums(sums, bias)[0]


def _launch(inputs: ActivationInputs, out: Tensor, grad_gate: Tensor | None, **tensors: Tensor | None) -> None:
    arguments = dict(zip(("x", "gate", "stride"), _with_stride(inputs.x, inputs.gate), strict=True))
    arguments |= zip(("out", "grad_gate", "out_stride"), _with_stride(out, grad_gate), strict=True)
    arguments |= tensors | {"bias": inputs.bias}
    launch_over_rows(activation, inputs.x, inputs.drop, BLOCK_COLUMNS, KIND=ACTIVATIONS[inputs.kind], **arguments)


def _with_stride(x: Tensor, gate: Tensor | None) -> tuple[Any, ...]:
    """Where two matrices start, and the distance of their rows. The halves of one product are used in place."""
    pair = None if gate is None else side_by_side((x, gate), 1)
    if pair is None:
        return x, gate, x.shape[1]
    return pair, pair.view(-1)[x.shape[1] :], pair.shape[1]
