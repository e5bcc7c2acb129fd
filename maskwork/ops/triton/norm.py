"""Bias, dropout, residual and norm: the kernels and their launches. A block holds a whole row."""

from itertools import compress

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from maskwork.ops.fused.norm import NormBackward, NormForward
from maskwork.ops.main_grad import VectorGradients
from maskwork.ops.randomness import Dropout
from maskwork.ops.triton.hashing import column_words
from maskwork.ops.triton.launching import UNSPECIALISED
from maskwork.ops.triton.rows import apply_dropout, finish_sums, launch_over_rows, load_fp32, partial_sums


@triton.jit(do_not_specialize=UNSPECIALISED)
def add_norm_forward(
    x: T, bias: T, residual: T, weight: T, norm_bias: T, total: T, normed: T, moments: T, eps: T, rows: T, channels: T,
    drop_ids: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T, RMS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    mask = column < channels
    key = tl.load(drop_key)
    words = column_words(key, drop_offset + column)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * channels + column
        value = load_fp32(x, offsets, mask)
        if total is not None:
            if bias is not None:
                value += load_fp32(bias, column, mask)
            value = apply_dropout(value, row, words, drop_ids, key, drop_threshold, drop_scale)
            if residual is not None:
                value += load_fp32(residual, offsets, mask)
            tl.store(total + offsets, value, mask)
            value = value.to(total.dtype.element_ty).to(tl.float32)  # The norm is of what is stored.
        if weight is not None:
            mean = 0.0 if RMS else tl.sum(value) / channels
            centred = tl.where(mask, value - mean, 0.0)
            rstd = 1 / tl.sqrt(tl.sum(centred * centred) / channels + eps)
            y = centred * rstd * load_fp32(weight, column, mask)
            if norm_bias is not None:
                y += load_fp32(norm_bias, column, mask)
            tl.store(normed + offsets, y, mask)
            tl.store(moments + 2 * row, mean)
            tl.store(moments + 2 * row + 1, rstd)


@triton.jit(do_not_specialize=UNSPECIALISED)
def add_norm_backward(
    grad_total: T, grad_normed: T, grad_twin: T, total: T, moments: T, weight: T, grad_x: T, grad_residual: T,
    sums: T, rows: T, channels: T,
    drop_ids: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T, RMS: tl.constexpr, BLOCK: tl.constexpr,
    OF_BIAS: tl.constexpr, OF_WEIGHT: tl.constexpr, OF_NORM_BIAS: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` is [programs, kinds, channels], for those of the bias, the weight and the norm's bias whose flag is 1."""
    column = tl.arange(0, BLOCK)
    mask = column < channels
    key = tl.load(drop_key)
    words = column_words(key, drop_offset + column)
    grad_bias = tl.zeros((BLOCK,), tl.float32)
    grad_weight = tl.zeros((BLOCK,), tl.float32)
    grad_norm_bias = tl.zeros((BLOCK,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        offsets = tl.cast(row, tl.int64) * channels + column
        grad = tl.zeros((BLOCK,), tl.float32)
        if grad_normed is not None:
            dy = load_fp32(grad_normed, offsets, mask)
            if grad_twin is not None:
                dy += load_fp32(grad_twin, offsets, mask)
            mean = tl.load(moments + 2 * row)
            rstd = tl.load(moments + 2 * row + 1)
            x_hat = tl.where(mask, (load_fp32(total, offsets, mask) - mean) * rstd, 0.0)
            grad_weight += dy * x_hat
            grad_norm_bias += dy
            wdy = load_fp32(weight, column, mask) * dy
            sum_wdy = 0.0 if RMS else tl.sum(wdy)
            grad = (wdy - (sum_wdy + x_hat * tl.sum(wdy * x_hat)) / channels) * rstd
        if grad_total is not None:
            grad += load_fp32(grad_total, offsets, mask)
        # Continue from what is stored, as a separate pass would at a pipeline's cut or under recomputation.
        grad = grad.to(grad_x.dtype.element_ty).to(tl.float32)
        if grad_residual is not None:
            tl.store(grad_residual + offsets, grad, mask)
        grad = apply_dropout(grad, row, words, drop_ids, key, drop_threshold, drop_scale)
        tl.store(grad_x + offsets, grad, mask)
        grad_bias += grad
    # A sum that is not stored is not computed, and so leaves its registers free.
    own_sums = sums + tl.program_id(0) * (OF_BIAS + OF_WEIGHT + OF_NORM_BIAS) * channels + column
    if OF_BIAS:
        tl.store(own_sums, grad_bias, mask)
    if OF_WEIGHT:
        tl.store(own_sums + OF_BIAS * channels, grad_weight, mask)
    if OF_NORM_BIAS:
        tl.store(own_sums + (OF_BIAS + OF_WEIGHT) * channels, grad_norm_bias, mask)


class TritonNorm:
    """The `NormKernels` of this back end."""

    def add_norm_forward(self, tensors: NormForward, drop: Dropout | None, eps: float, rms: bool) -> None:
        launch_over_rows(add_norm_forward, tensors.x, drop, eps=eps, RMS=rms, **tensors._asdict())

    def add_norm_backward(
        self, tensors: NormBackward, drop: Dropout | None, rms: bool, vectors: VectorGradients
    ) -> list[Tensor | None]:
        totals = list(compress(vectors.totals, vectors.wanted))
        flags = dict(zip(("OF_BIAS", "OF_WEIGHT", "OF_NORM_BIAS"), map(int, vectors.wanted), strict=True))
        sums = partial_sums(tensors.grad_x, max(1, len(totals)))
        launch_over_rows(add_norm_backward, tensors.grad_x, drop, sums=sums, RMS=rms, **flags, **tensors._asdict())
        left = iter(finish_sums(sums, VectorGradients([True] * len(totals), totals)))
        return [next(left) if wanted else None for wanted in vectors.wanted]
