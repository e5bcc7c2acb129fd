"""Bias, dropout, residual, norm, activation and the loss's two passes. A missing tensor is None.

A program takes every `num_programs`-th row, so it hashes its columns once and sums gradients in registers.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from maskwork.ops.triton.hashing import column_words, kept_share, row_words
from maskwork.ops.triton.launching import UNSPECIALISED


@triton.jit
def _read(tensor: T, at: T, inside: T) -> T:
    return tl.load(tensor + at, inside, 0.0).to(tl.float32)


@triton.jit
def _dropped(x: T, row: T, words: T, places: T, key: T, threshold: T, scale: T) -> T:
    if scale != 1:
        x *= kept_share(row_words(key, tl.load(places + row), 0), words, threshold, scale)
    return x


@triton.jit(do_not_specialize=UNSPECIALISED)
def add_norm_forward(
    x: T, bias: T, residual: T, weight: T, norm_bias: T, total: T, normed: T, moments: T, eps: T, rows: T, channels: T,
    places: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T, RMS: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, C)
    inside = column < channels
    words = column_words(drop_key, drop_offset + column)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * channels + column
        value = _read(x, at, inside)
        if total is not None:
            if bias is not None:
                value += _read(bias, column, inside)
            value = _dropped(value, row, words, places, drop_key, drop_threshold, drop_scale)
            if residual is not None:
                value += _read(residual, at, inside)
            tl.store(total + at, value, inside)
            value = value.to(total.dtype.element_ty).to(tl.float32)  # The norm is of what is stored.
        if weight is not None:
            mean = tl.sum(value) * (0.0 if RMS else 1.0) / channels
            centred = tl.where(inside, value - mean, 0.0)
            inverse = 1 / tl.sqrt(tl.sum(centred * centred) / channels + eps)
            scaled = centred * inverse * _read(weight, column, inside)
            if norm_bias is not None:
                scaled += _read(norm_bias, column, inside)
            tl.store(normed + at, scaled, inside)
            tl.store(moments + 2 * row, mean)
            tl.store(moments + 2 * row + 1, inverse)


@triton.jit(do_not_specialize=UNSPECIALISED)
def add_norm_backward(
    grad_total: T, grad_normed: T, total: T, moments: T, weight: T, grad_x: T, grad_residual: T, sums: T,
    rows: T, channels: T,
    places: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T, RMS: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` is [programs, 3, channels], for the bias, the weight and the norm's bias."""
    column = tl.arange(0, C)
    inside = column < channels
    words = column_words(drop_key, drop_offset + column)
    to_bias = tl.zeros((C,), tl.float32)
    to_weight = tl.zeros((C,), tl.float32)
    to_norm_bias = tl.zeros((C,), tl.float32)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * channels + column
        gradient = tl.zeros((C,), tl.float32)
        if grad_normed is not None:
            above = _read(grad_normed, at, inside)
            inverse = tl.load(moments + 2 * row + 1)
            unit = tl.where(inside, (_read(total, at, inside) - tl.load(moments + 2 * row)) * inverse, 0.0)
            to_weight, to_norm_bias = to_weight + above * unit, to_norm_bias + above
            above *= _read(weight, column, inside)
            gradient = (
                above - (tl.sum(above) * (0.0 if RMS else 1.0) + unit * tl.sum(above * unit)) / channels
            ) * inverse
        if grad_total is not None:
            gradient += _read(grad_total, at, inside)
        if grad_residual is not None:
            tl.store(grad_residual + at, gradient, inside)
        gradient = _dropped(gradient, row, words, places, drop_key, drop_threshold, drop_scale)
        tl.store(grad_x + at, gradient, inside)
        to_bias += gradient
    own = sums + tl.program_id(0) * 3 * channels + column
    tl.store(own, to_bias, inside)
    tl.store(own + channels, to_weight, inside)
    tl.store(own + 2 * channels, to_norm_bias, inside)


@triton.jit
def _activated(z: T, KIND: tl.constexpr) -> tuple[T, T]:
    """The value and the slope, of ReLU (0), GELU (1) or its tanh form (2)."""
    if KIND == 0:
        value = tl.where(z < 0, 0.0, z)
        slope = tl.where(z > 0, 1.0, 0.0)
    elif KIND == 1:
        share = 0.5 + 0.5 * tl.erf(z * 0.70710678)
        value = z * share
        slope = share + z * tl.exp(-0.5 * z * z) * 0.39894228
    else:
        share = tl.sigmoid(z * (1.5957691 + 0.0713548 * z * z))
        value, slope = z * share, share + z * share * (1 - share) * (1.5957691 + 0.2140644 * z * z)
    return value, slope


@triton.jit(do_not_specialize=UNSPECIALISED)
def activation(
    x: T, bias: T, gate: T, out: T, upstream: T, grad_gate: T, sums: T, rows: T, channels: T,
    places: T, drop_key: T, drop_offset: T, drop_threshold: T, drop_scale: T, KIND: tl.constexpr, C: tl.constexpr,
) -> None:  # fmt: skip
    """Forward; or, given `upstream`, backward, with the gradient of x in `out` and the bias's in `sums`."""
    column = tl.program_id(1) * C + tl.arange(0, C)
    inside = column < channels
    words = column_words(drop_key, drop_offset + column)
    shift = tl.zeros((C,), tl.float32)
    to_bias = tl.zeros((C,), tl.float32)
    if bias is not None:
        shift = _read(bias, column, inside)
    for row in range(tl.program_id(0), rows, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * channels + column
        value, slope = _activated(_read(x, at, inside) + shift, KIND)
        result = value if upstream is None else _read(upstream, at, inside)
        result = _dropped(result, row, words, places, drop_key, drop_threshold, drop_scale)
        if grad_gate is not None:
            tl.store(grad_gate + at, result * value, inside)
        if gate is not None:
            result *= _read(gate, at, inside)
        if upstream is not None:
            result *= slope
            to_bias += result
        tl.store(out + at, result, inside)
    if sums is not None:
        tl.store(sums + tl.program_id(0) * channels + column, to_bias, inside)


@triton.jit(do_not_specialize=UNSPECIALISED)
def loss_statistics(logits: T, labels: T, out: T, rows: T, columns: T, C: tl.constexpr) -> None:
    row = tl.program_id(0)
    own = logits + row.to(tl.int64) * columns
    label = tl.load(labels + row)
    peak = tl.full((C,), -1e30, tl.float32)
    mass = tl.zeros((C,), tl.float32)
    total = tl.zeros((C,), tl.float32)
    for start in range(0, columns, C):
        column = start + tl.arange(0, C)
        logit = _read(own, column, column < columns)
        total += logit
        logit = tl.where(column < columns, logit, float("-inf"))
        higher = tl.maximum(peak, logit)
        peak, mass = higher, mass * tl.exp(peak - higher) + tl.exp(logit - higher)
    top = tl.max(peak)
    tl.store(out + row, top + tl.log(tl.sum(mass * tl.exp(peak - top))))
    tl.store(out + rows + row, _read(own, label, (label >= 0) & (label < columns)))
    tl.store(out + 2 * rows + row, tl.sum(total))


@triton.jit(do_not_specialize=UNSPECIALISED)
def loss_gradient(logits: T, labels: T, factors: T, rows: T, columns: T, C: tl.constexpr) -> None:
    row = tl.program_id(0)
    column = tl.program_id(1) * C + tl.arange(0, C)
    at = row.to(tl.int64) * columns + column
    own = factors + row
    soft = tl.exp(_read(logits, at, column < columns) - tl.load(own)) * tl.load(own + rows)
    hard = tl.where(column == tl.load(labels + row), tl.load(own + 2 * rows), 0.0)
    tl.store(logits + at, soft - hard - tl.load(own + 3 * rows), column < columns)
