"""What happens to queries and keys between their projections and attention."""

import torch
from torch import Tensor

from maskwork.ops.attention_inputs import Rotation
from maskwork.ops.reference.norm import norm
from maskwork.ops.reference.precision import widen


def rotary(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_rotation: Rotation,
    key_rotation: Rotation,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """q [B, Lq, H, D] and k [B, Lk, G, D], rotated. With weights [D], each head first goes through an RMSNorm.

    v comes back with the same values. It passes through so that a back end can keep the three, and their gradients,
    in one buffer.
    """
    return _rotated(q, query_rotation, q_weight, eps), _rotated(k, key_rotation, k_weight, eps), v


def _rotated(x: Tensor, rotation: Rotation, weight: Tensor | None, eps: float) -> Tensor:
    wide = widen(x) if weight is None else norm(widen(x), weight, None, eps, rms=True)
    angles = rotation.position[:, :, None, None] * widen(rotation.frequencies)
    cos, sin = angles.cos(), angles.sin()
    first, second = wide.chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(x.dtype)
