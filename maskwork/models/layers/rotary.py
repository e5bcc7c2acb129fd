"""Rotary positions: how fast each pair of a head's channels turns from one position to the next."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from maskwork import ops
from maskwork.batch import to_device
from maskwork.config.model import ModelSettings, RopeScaling
from maskwork.errors import UserError
from maskwork.models.forward_context import ForwardContext


@dataclass(frozen=True)
class Rotary:
    """Pair i of a head of size d turns by `base ** (-2 * i / d)` radians a position."""

    base: float
    scaling: RopeScaling | None = None

    def frequencies(self, head_size: int) -> Tensor:
        """In fp32 on the host, so that they are the same on every device and in every precision."""
        pairs = torch.arange(0, head_size, 2, dtype=torch.float32, device="cpu")
        frequencies: Tensor = 1 / self.base ** (pairs / head_size)
        if not (scaling := self.scaling):
            return frequencies
        turns = frequencies * scaling.original_length / (2 * math.pi)
        # From 0 for a pair that is slowed by the whole factor, to 1 for one that is left alone.
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        return torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))


def rotation_at(ctx: ForwardContext, position: Tensor, rotary: Rotary, head_size: int) -> ops.Rotation:
    """For `ctx.cached`: one object for all layers with this base, as it keeps the sines and cosines."""
    return ops.Rotation(position, _frequencies_on(position.device, rotary, head_size))


@functools.lru_cache(maxsize=16)
def _frequencies_on(device: torch.device, rotary: Rotary, head_size: int) -> Tensor:
    """Not a module's buffer, which DeepSpeed would round to 16 bits."""
    return to_device(rotary.frequencies(head_size).numpy(), device)


def check_rotary(settings: ModelSettings) -> None:
    if (size := settings.head_size or settings.width // settings.heads) % 2:
        raise UserError(
            f"model: Rotary positions turn pairs of channels, so a head's size must be even, not {size}. "
            "Change model.width or model.heads."
        )
