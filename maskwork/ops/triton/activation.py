"""Bias, activation, gate and dropout: the kernel and its launches."""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from maskwork.ops.fused.activation import ActivationInputs
from maskwork.ops.main_grad import VectorGradients
from maskwork.ops.slices import side_by_side
from maskwork.ops.triton.fp8_casts import store_casts
from maskwork.ops.triton.hashing import column_words
from maskwork.ops.triton.launching import UNSPECIALISED
from maskwork.ops.triton.rows import apply_dropout, finish_sums, launch_with_dropout, load_fp32, partial_sums


@triton.jit
def _relu(z: T) -> tuple[T, T]:
    return tl.where(z < 0, 0.0, z), tl.where(z > 0, 1.0, 0.0)


@triton.jit
def _gelu(z: T) -> tuple[T, T]:
    cdf = 0.5 + 0.5 * tl.erf(z * 0.70710678)
    return z * cdf, cdf + z * tl.exp(-0.5 * z * z) * 0.39894228


@triton.jit
def _sigmoid_base_2(t: T) -> T:
    """1 / (1 + 2^-t). The square of a reciprocal root takes fewer instructions than a division."""
    root = tl.rsqrt(1 + tl.exp2(-t))
    return root * root


@triton.jit
def _gelu_for_16_bits(z: T) -> tuple[T, T]:
    """The exact GELU to within 3e-5, and its slope to within 1.2e-4. With `erf`, arithmetic would bound the kernel."""
    # A minimax fit of the normal distribution's log-odds. Beyond 6, where it would turn, it goes on as a line.
    zz = tl.minimum(z * z, 36.0)
    cdf = _sigmoid_base_2(z * (2.3011203 + zz * (0.10677687 - 0.0010145001 * zz)))
    return z * cdf, cdf + z * cdf * (1 - cdf) * (1.5950150 + zz * (0.22203626 - 0.0035159895 * zz))


@triton.jit
def _gelu_tanh(z: T) -> tuple[T, T]:
    # (1 + tanh(u)) / 2 is sigmoid(2u), where u = sqrt(2 / pi) * (z + 0.044715 z^3).
    cdf = _sigmoid_base_2(z * (2.3022082 + 0.10294324 * z * z))
    return z * cdf, cdf + z * cdf * (1 - cdf) * (1.5957691 + 0.2140644 * z * z)


@triton.jit
def _silu(z: T) -> tuple[T, T]:
    share = _sigmoid_base_2(1.442695 * z)
    return z * share, share + z * share * (1 - share)


ACTIVATIONS = {"relu": _relu, "gelu": _gelu, "gelu_tanh": _gelu_tanh, "silu": _silu}
"""Each gives the value and the slope."""
_TILE = 2048
"""The elements that a program takes at once."""
_NO_CASTS = dict.fromkeys(("by_token", "token_scales", "by_channel", "channel_scales"))
_SUMMING_PROGRAMS = 256
"""The most programs that share a block of columns, where each keeps a sum for the bias."""


@triton.jit(do_not_specialize=UNSPECIALISED)
def activation(
    x: T, bias: T, gate: T, out: T, grad_out: T, grad_gate: T, sums: T,
    rows: T, channels: T, stride: T, out_stride: T,
    drop_ids: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T,
    by_token: T, token_scales: T, by_channel: T, channel_scales: T,
    KIND: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Forward; or, given `grad_out`, backward, with the gradient of x in `out` and the bias's in `sums`.

    The rows of `x` and `gate` are `stride` apart, and those of `out` and `grad_gate` `out_stride`. With `by_token`,
    BLOCK is 128, and it also writes the FP8 casts of `out`, or of `out` and `grad_gate` side by side.
    """
    # Programs that run together lie side by side in memory.
    blocks = tl.cdiv(channels, BLOCK)
    program, programs = tl.program_id(0) // blocks, tl.num_programs(0) // blocks
    first_column = tl.program_id(0) % blocks * BLOCK
    column = first_column + tl.arange(0, BLOCK)[None, :]
    shift = 0.0 if bias is None else load_fp32(bias, column, column < channels)
    key = tl.load(drop_key)
    words = column_words(key, drop_offset + column)
    grad_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    band: tl.constexpr = ROWS if by_token is None else 128
    for top in range(program * band, rows, programs * band):
        for first in range(top, top + band, ROWS):
            row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
            mask = (row < rows) & (column < channels)
            offsets, out_offsets = row * stride + column, row * out_stride + column
            # All loads come before the first store, so that they are under way together.
            z = load_fp32(x, offsets, mask)
            factor = 1.0 if gate is None else load_fp32(gate, offsets, mask)
            upstream = 1.0 if grad_out is None else load_fp32(grad_out, row * channels + column, mask)
            value, slope = KIND(z + shift)
            result = value if grad_out is None else upstream
            result = apply_dropout(result, tl.minimum(row, rows - 1), words, drop_ids, key, drop_threshold, drop_scale)
            if grad_gate is not None:
                tl.store(grad_gate + out_offsets, result * value, mask)
            result *= factor
            if grad_out is not None:
                result *= slope
                grad_bias += result
            tl.store(out + out_offsets, result, mask)
        if by_token is not None:
            # The registers cannot hold a whole tile's inputs, so its results are read back from the cache.
            tl.debug_barrier()
            for half in range(1 if grad_gate is None else 2):
                store_casts(
                    out, top, half * channels + first_column, rows, out_stride, out_stride,
                    by_token, token_scales, by_channel, channel_scales,
                )  # fmt: skip
    if sums is not None:
        tl.store(sums + program * channels + column, tl.sum(grad_bias, 0)[None, :], column < channels)


class TritonActivation:
    """The `ActivationKernels` of this back end. `room_for_casts` gives, for a result, the tensors for its FP8 casts."""

    def __init__(self, room_for_casts: Callable[[Tensor], dict[str, Tensor]] | None = None) -> None:
        self.room_for_casts = room_for_casts

    def activation_forward(self, inputs: ActivationInputs, out: Tensor) -> None:
        _launch(inputs, out, None, self._casts(out, None), grad_out=None, sums=None)

    def activation_backward(
        self,
        inputs: ActivationInputs,
        grad_out: Tensor,
        grad_x: Tensor,
        grad_gate: Tensor | None,
        bias: VectorGradients,
    ) -> Tensor | None:
        casts, sums = self._casts(grad_x, grad_gate), None
        if inputs.bias is not None:
            sums = partial_sums(grad_out[:: 128 if casts else _tile(grad_out)[0]][:_SUMMING_PROGRAMS], 1)
        _launch(inputs, grad_x, grad_gate, casts, grad_out=grad_out, sums=sums)
        return None if sums is None else finish_sums(sums, bias)[0]

    def _casts(self, out: Tensor, grad_gate: Tensor | None) -> dict[str, Tensor]:
        if not self.room_for_casts or out.shape[1] % 128:
            return {}
        result = out if grad_gate is None else side_by_side((out, grad_gate), 1)
        return {} if result is None else self.room_for_casts(result)


def _tile(like: Tensor) -> tuple[int, int]:
    """Rows and columns. The columns divide the width where they can, so that no lane is idle."""
    channels = like.shape[1]
    columns = min(max(channels & -channels, 64), 256)
    return _TILE // columns, columns


def _launch(
    inputs: ActivationInputs, out: Tensor, grad_gate: Tensor | None, casts: dict[str, Tensor], **tensors: Tensor | None
) -> None:
    (rows, channels), (tile_rows, block) = out.shape, (32, 128) if casts else _tile(out)
    arguments = dict(zip(("x", "gate", "stride"), _with_stride(inputs.x, inputs.gate), strict=True))
    arguments |= zip(("out", "grad_gate", "out_stride"), _with_stride(out, grad_gate), strict=True)
    arguments |= tensors | {"bias": inputs.bias} | (casts or _NO_CASTS)
    programs = -(-rows // (128 if casts else tile_rows)) if tensors["sums"] is None else len(tensors["sums"])
    kind = _gelu_for_16_bits if inputs.kind == "gelu" and out.itemsize == 2 else ACTIVATIONS[inputs.kind]
    launch_with_dropout(
        activation, (programs * -(-channels // block),), out, inputs.drop,
        KIND=kind, ROWS=tile_rows, BLOCK=block, num_warps=8 if casts else 4, **arguments,
    )  # fmt: skip


def _with_stride(x: Tensor, gate: Tensor | None) -> tuple[Any, ...]:
    """Where two matrices start, and the distance of their rows. The halves of one product are used in place."""
    pair = None if gate is None else side_by_side((x, gate), 1)
    if pair is None:
        return x, gate, x.shape[1]
    return pair, pair.view(-1)[x.shape[1] :], pair.shape[1]
