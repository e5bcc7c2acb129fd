"""Query-key norms and rotary positions: the kernel and its launches. Each pass is one launch over q, k and v.

The op only copies the values. In the forward pass that frees the product of which the three were slices. In the
backward pass it puts their gradients in one buffer, wherever attention left them.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from maskwork.ops.attention_inputs import Rotation
from maskwork.ops.fused.rotary import Turning
from maskwork.ops.main_grad import VectorGradients
from maskwork.ops.slices import room_side_by_side
from maskwork.ops.triton import launching
from maskwork.ops.triton.rows import finish_sums, load_fp32

PROGRAMS = 4096
"""The most programs of a launch. Each has one head, and takes every so many blocks of its tokens."""
_PAIRS = 1024
"""The pairs of channels that a program takes at once: on four warps, 16 bytes of each half for a thread."""


@triton.jit
def _load_pair(heads: T, offsets: T, mask: T, HALF: tl.constexpr) -> tuple[T, T]:
    return load_fp32(heads, offsets, mask), load_fp32(heads + HALF, offsets, mask)


@triton.jit
def _normalised(first: T, second: T, eps: T, HALF: tl.constexpr) -> tuple[T, T, T]:
    """Both halves over their root mean square, and its inverse. Tokens past the end may be all zeros."""
    rstd = tl.rsqrt(tl.maximum(tl.sum(first * first + second * second, 1) / (2 * HALF) + eps, 1e-37))[:, None]
    return first * rstd, second * rstd, rstd


@triton.jit
def _one_head(
    x: T, stride: T, out: T, out_stride: T, cos: T, sin: T, weight: T, saved: T, saved_stride: T, sums: T, eps: T,
    head: T, tokens: T,
    SIDE: tl.constexpr, BACKWARD: tl.constexpr, HALF: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    """This program's tokens of one head. Without `cos` they are copied, and without `weight` there is no norm."""
    channel = tl.arange(0, BLOCK_H)[None, :]
    column = head * (2 * HALF) + channel
    if weight is not None:
        weight_1, weight_2 = _load_pair(weight, channel, channel < HALF, HALF)
    dweight_1, dweight_2 = tl.zeros((BLOCK_T, BLOCK_H), tl.float32), tl.zeros((BLOCK_T, BLOCK_H), tl.float32)
    for start in range(tl.program_id(1) * BLOCK_T, tokens, tl.num_programs(1) * BLOCK_T):
        token = (start + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
        mask = (token < tokens) & (channel < HALF)
        first, second = _load_pair(x, token * stride + column, mask, HALF)
        if weight is not None and not BACKWARD:
            first, second, _ = _normalised(first, second, eps, HALF)
            first, second = first * weight_1, second * weight_2
        if cos is not None:
            c, s = load_fp32(cos, token * HALF + channel, mask), load_fp32(sin, token * HALF + channel, mask)
            if BACKWARD:
                s = -s
            first, second = first * c - second * s, second * c + first * s
        if weight is not None and BACKWARD:
            x_1, x_2 = _load_pair(saved, token * saved_stride + column, mask, HALF)
            x_1, x_2, rstd = _normalised(x_1, x_2, eps, HALF)
            dweight_1 += first * x_1
            dweight_2 += second * x_2
            first, second = first * weight_1, second * weight_2
            along_x = tl.sum(first * x_1 + second * x_2, 1)[:, None] / (2 * HALF)
            first, second = (first - x_1 * along_x) * rstd, (second - x_2 * along_x) * rstd
        tl.store(out + (token * out_stride + column), first, mask)
        tl.store(out + HALF + (token * out_stride + column), second, mask)
    if sums is not None:
        side = tl.arange(0, 2)[:, None]
        own = sums + ((tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * 2 + side) * (2 * HALF) + channel
        tl.store(own, tl.where(side == SIDE, tl.sum(dweight_1, 0)[None, :], 0.0), channel < HALF)
        tl.store(own + HALF, tl.where(side == SIDE, tl.sum(dweight_2, 0)[None, :], 0.0), channel < HALF)


@triton.jit(do_not_specialize=[*launching.UNSPECIALISED, "kv_heads"])
def rotary(
    q: T, q_stride: T, q_out: T, q_out_stride: T, q_cos: T, q_sin: T, q_weight: T, q_saved: T, q_saved_stride: T,
    k: T, k_stride: T, k_out: T, k_out_stride: T, k_cos: T, k_sin: T, k_weight: T, k_saved: T, k_saved_stride: T,
    v: T, v_stride: T, v_out: T, v_out_stride: T, sums: T, eps: T, queries: T, keys: T, heads: T, kv_heads: T,
    BACKWARD: tl.constexpr, HALF: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:  # fmt: skip
    """Forward; or backward, where q, k and v are gradients, and a norm's input is `saved`. Strides are by token.

    `queries` and `keys` count the tokens of all rows. `sums` is [programs of q and k, 2, size]: each program's share of
    the gradients of the two weights.
    """
    head = tl.program_id(0)
    if head < heads:
        _one_head(
            q, q_stride, q_out, q_out_stride, q_cos, q_sin, q_weight, q_saved, q_saved_stride, sums, eps,
            head, queries, 0, BACKWARD, HALF, BLOCK_T, BLOCK_H,
        )  # fmt: skip
    elif head < heads + kv_heads:
        _one_head(
            k, k_stride, k_out, k_out_stride, k_cos, k_sin, k_weight, k_saved, k_saved_stride, sums, eps,
            head - heads, keys, 1, BACKWARD, HALF, BLOCK_T, BLOCK_H,
        )  # fmt: skip
    else:
        _one_head(
            v, v_stride, v_out, v_out_stride, None, None, None, None, None, None, eps,
            head - heads - kv_heads, keys, 2, BACKWARD, HALF, BLOCK_T, BLOCK_H,
        )  # fmt: skip


class TritonRotary:
    """The `RotaryKernels` of this back end."""

    def rotary_forward(self, q: Tensor, k: Tensor, v: Tensor, turning: Turning) -> Sequence[Tensor]:
        return _launch((q, k, v), (None, None), turning, backward=False)[0]

    def rotary_backward(
        self, grads: Sequence[Tensor], inputs: Sequence[Tensor | None], turning: Turning, weights: VectorGradients
    ) -> Sequence[Tensor | None]:
        of_inputs, sums = _launch(grads, inputs, turning, backward=True)
        return *of_inputs, *((None, None) if sums is None else finish_sums(sums, weights))


def rotate_in_place(q: Tensor, k: Tensor, v: Tensor, rotations: tuple[Rotation, Rotation]) -> bool:
    """For attention, which turns the gradients back itself. It does nothing, and says so, if it would have to copy."""
    turning = Turning(rotations, (None, None), 0.0)
    turning.check_shapes(q, k, v)
    if None in map(_token_stride, (q, k, v)):
        return False
    _launch((q, k, v), (None, None), turning, backward=False, in_place=True)
    return True


def _launch(
    given: Sequence[Tensor], saved: Sequence[Tensor | None], turning: Turning, *, backward: bool, in_place: bool = False
) -> tuple[Sequence[Tensor], Tensor | None]:
    """The three results, and the partial sums if there are any."""
    q, k, v = given
    (rows, length, heads, size), (key_rows, key_length, kv_heads, _) = q.shape, k.shape
    if in_place:
        outputs = tuple(given)
    elif turning.rotations[0] is turning.rotations[1]:
        outputs = room_side_by_side(q, k, v)
    else:  # The queries are other tokens than the keys, and so come from another product.
        outputs = (q.new_empty(q.shape), *room_side_by_side(k, v))

    call: dict[str, Any] = {"queries": rows * length, "keys": key_rows * key_length}
    for name, x, out in zip("qkv", given, outputs, strict=True):
        call |= _by_token(name, x) | _by_token(f"{name}_out", out)
    for name, rotation, weight, kept in zip("qk", turning.rotations, turning.weights, saved, strict=True):
        call[f"{name}_cos"], call[f"{name}_sin"] = rotation.cos_sin
        call[f"{name}_weight"] = None if weight is None else weight.contiguous()
        call |= _by_token(f"{name}_saved", kept)

    block_h = launching.power_of_two(size // 2)
    block_t, all_heads = max(1, _PAIRS // block_h), heads + (1 if in_place else 2) * kv_heads
    blocks = (max(call["queries"], call["keys"]) + block_t - 1) // block_t
    programs = min(blocks, max(1, PROGRAMS // all_heads))
    sums = None
    if any(x is not None for x in saved):
        sums = q.new_empty((heads + kv_heads) * programs, 2, size, dtype=torch.float32)
    launching.launch(
        rotary, (all_heads, programs), **call, sums=sums, eps=turning.eps, heads=heads, kv_heads=kv_heads,
        BACKWARD=backward, HALF=size // 2, BLOCK_T=block_t, BLOCK_H=block_h, num_warps=4,
    )  # fmt: skip
    return outputs, sums


def _by_token(name: str, x: Tensor | None) -> dict[str, Any]:
    """An activation, and the distance of its tokens. It is copied only if no one distance describes it."""
    if x is None:
        return {name: None, f"{name}_stride": None}
    stride = _token_stride(x)
    if stride is None:
        x, stride = x.contiguous(), x.shape[2] * x.shape[3]
    return {name: x, f"{name}_stride": stride}


def _token_stride(x: Tensor) -> int | None:
    (rows, length, heads, size), (by_row, by_token, by_head, by_channel) = x.shape, x.stride()
    # torch may give a dimension of one element any stride.
    stride = by_token if length > 1 else by_row
    if by_channel != 1 or (heads > 1 and by_head != size) or (rows > 1 and by_row != length * stride):
        return None
    return stride
