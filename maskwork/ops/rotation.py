"""Rotary positions: by how much each pair of a head's channels is turned."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rotation:
    """Channels i and i + D/2 of a token's heads are a point in a plane, turned by `position * frequencies[i]`."""

    position: Tensor  # int32 [B, L]
    frequencies: Tensor  # fp32 [D / 2]

    @cached_property
    def cos_sin(self) -> tuple[Tensor, Tensor]:
        """Each fp32 [B, L, D / 2], for the fast kernels. Layers with one rotation share the work."""
        angles = self.position.contiguous()[:, :, None] * self.frequencies.to(torch.float32)
        return angles.cos(), angles.sin()
