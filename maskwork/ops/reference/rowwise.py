"""Dropout, norms and activations on [N, C]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.ops.randomness import Dropout
from maskwork.ops.reference.precision import widen
from maskwork.ops.rowwise import check_activation


def dropout(x: Tensor, drop: Dropout | None) -> Tensor:
    """Zero the elements that `drop` picks, and scale the others by 1 / (1 - p)."""
    if drop is None:
        return x
    return torch.where(drop.keep_channels(x.shape[-1]), widen(x) * drop.scale, 0).to(x.dtype)


def dropout_add(x: Tensor, bias: Tensor | None, residual: Tensor, drop: Dropout | None) -> Tensor:
    """`residual + dropout(x + bias)`."""
    return (residual + dropout(_biased(x, bias), drop)).to(x.dtype)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, *, rms: bool) -> Tensor:
    """LayerNorm, or RMSNorm, which leaves the mean in."""
    wide = widen(x)
    centred = wide if rms else wide - wide.mean(-1, keepdim=True)
    unit = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    return _biased(unit * weight, bias).to(x.dtype)


def dropout_add_norm(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    drop: Dropout | None,
    weight: Tensor,
    norm_bias: Tensor | None,
    eps: float,
    *,
    rms: bool,
) -> tuple[Tensor, Tensor]:
    """`residual + dropout(x + bias)`, and its norm."""
    total = dropout_add(x, bias, residual, drop)
    return total, norm(total, weight, norm_bias, eps, rms=rms)


def activation(
    x: Tensor, bias: Tensor | None, kind: str, *, gate: Tensor | None = None, drop: Dropout | None = None
) -> Tensor:
    """`dropout(act(x + bias) * gate)`; `kind` is "relu", "gelu" (by erf) or "gelu_tanh"."""
    check_activation(kind)
    z = _biased(x, bias)
    active = F.relu(z) if kind == "relu" else F.gelu(z, approximate="none" if kind == "gelu" else "tanh")
    return dropout(active if gate is None else active * gate, drop).to(x.dtype)


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return widen(x) if bias is None else widen(x) + bias
