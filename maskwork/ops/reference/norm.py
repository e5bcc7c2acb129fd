"""Dropout, the residual sum and norms, on [N, C]."""

import torch
from torch import Tensor

from maskwork.ops.randomness import Dropout
from maskwork.ops.reference.precision import add_bias, widen


def dropout(x: Tensor, drop: Dropout | None) -> Tensor:
    """Zero the elements that `drop` picks, and scale the others by 1 / (1 - p)."""
    if drop is None:
        return x
    return torch.where(drop.keep_channels(x.shape[-1]), widen(x) * drop.scale, 0).to(x.dtype)


def dropout_add(x: Tensor, bias: Tensor | None, residual: Tensor, drop: Dropout | None) -> Tensor:
    """`residual + dropout(x + bias)`."""
    return (residual + dropout(add_bias(x, bias), drop)).to(x.dtype)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, *, rms: bool) -> Tensor:
    """LayerNorm, or RMSNorm, which leaves the mean in."""
    wide = widen(x)
    centred = wide if rms else wide - wide.mean(-1, keepdim=True)
    x_hat = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    return add_bias(x_hat * weight, bias).to(x.dtype)


def dropout_add_norm(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    drop: Dropout | None,
    weight: Tensor,
    norm_bias: Tensor | None,
    eps: float,
    *,
    rms: bool,
    post_norm: bool = False,
) -> tuple[Tensor, Tensor]:
    """The next residual, `residual + dropout(x + bias)`; and its norm, which is the next sublayer's input.

    Without a residual, the first is x, with no bias or dropout. With `post_norm`, the next residual is the norm too.
    A caller that uses each result for its own purpose lets a back end add their gradients in its kernel.
    """
    total = x if residual is None else dropout_add(x, bias, residual, drop)
    normed = norm(total, weight, norm_bias, eps, rms=rms)
    return normed if post_norm else total, normed
