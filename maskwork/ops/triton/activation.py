"""Bias, activation, gate and dropout: the kernel and its launches."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from maskwork.ops.fused_activation import ActivationInputs
from maskwork.ops.triton.hashing import column_words
from maskwork.ops.triton.launching import UNSPECIALISED
from maskwork.ops.triton.rows import BLOCK_COLUMNS, apply_dropout, launch_over_rows, load_fp32, partial_sums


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


ACTIVATIONS = {"relu": _relu, "gelu": _gelu, "gelu_tanh": _gelu_tanh}
"""Each gives the value and the slope."""


@triton.jit(do_not_specialize=UNSPECIALISED)
def activation(
    x: T, bias: T, gate: T, out: T, grad_out: T, grad_gate: T, sums: T, rows: T, channels: T,
    places: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T, KIND: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Forward; or, given `grad_out`, backward, with the gradient of x in `out` and the bias's in `sums`."""
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = column < channels
    words = column_words(drop_key, drop_offset + column)
    shift = 0.0 if bias is None else load_fp32(bias, column, mask)
    grad_bias = tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * channels + column
        value, slope = KIND(load_fp32(x, offsets, mask) + shift)
        result = value if grad_out is None else load_fp32(grad_out, offsets, mask)
        result = apply_dropout(result, row, words, places, drop_key, drop_threshold, drop_scale)
        if grad_gate is not None:
            tl.store(grad_gate + offsets, result * value, mask)
        if gate is not None:
            result *= load_fp32(gate, offsets, mask)
        if grad_out is not None:
            result *= slope
            grad_bias += result
        tl.store(out + offsets, result, mask)
    if sums is not None:
        tl.store(sums + tl.program_id(0) * channels + column, grad_bias, mask)


class TritonActivation:
    """The `ActivationKernels` of this back end."""

    def activation_forward(self, inputs: ActivationInputs, out: Tensor) -> None:
        _launch(inputs, out=out, grad_out=None, grad_gate=None, sums=None)

    def activation_backward(
        self, inputs: ActivationInputs, grad_out: Tensor, grad_x: Tensor, grad_gate: Tensor | None
    ) -> Tensor | None:
        sums = None if inputs.bias is None else partial_sums(grad_out, 1)
        _launch(inputs, out=grad_x, grad_out=grad_out, grad_gate=grad_gate, sums=sums)
        return None if sums is None else sums.sum((0, 1))


def _launch(inputs: ActivationInputs, **tensors: Tensor | None) -> None:
    tensors |= {"x": inputs.x, "bias": inputs.bias, "gate": inputs.gate}
    launch_over_rows(activation, inputs.x, inputs.drop, BLOCK_COLUMNS, KIND=ACTIVATIONS[inputs.kind], **tensors)
