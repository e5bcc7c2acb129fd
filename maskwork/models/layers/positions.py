"""How attention learns where tokens stand: the interface of a position scheme, and rotary positions."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskwork import ops
from maskwork.batch import to_device
from maskwork.config import ModelConfig
from maskwork.distributed.cuda_graphs import device_cache
from maskwork.errors import UserError
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.cache import KeyValues
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.cost import Cost
from maskwork.models.layers.stack import Stack
from maskwork.models.settings import RopeScaling


class Operands(NamedTuple):
    """What one attention scores: whole rows, and under context parallelism this rank's part of the heads."""

    q: Tensor
    """[rows, queries, heads, size]."""
    queries: Stack
    """Their tokens."""
    keys: KeyValues
    key_segment: Tensor
    memory_length: int = 0
    """How many of the keys come before the row's own."""
    terms: ops.PositionBias = None
    """What is added to the scores."""
    sharpness: float = 1.0
    """Multiplies the scores."""
    rotations: tuple[ops.Rotation, ops.Rotation] | None = None
    """By which attention's own op is to turn the queries and the keys."""


class PositionScheme(nn.Module):
    """Tells attention the positions: by turning its queries and keys, or by adding terms to its scores."""

    terms = "none"
    """The kind of its terms, as `ops.OpShapes` names them."""

    def forward(self, operands: Operands, ctx: ForwardContext) -> Operands:
        """In decoding it is given only the new tokens' keys."""
        raise NotImplementedError

    def cost(self, queries: int, keys: int, memory_length: int, scores: float) -> Cost:
        """What it adds to attention's cost, with that many keys (memory included) and scores per head."""
        return Cost()

    def op_shapes(self, shapes: ops.OpShapes) -> ops.OpShapes:
        return shapes

    def reconfigure(self, config: ModelConfig) -> None:
        """Take up the settings that a phase of a run may change."""


class Rotary(PositionScheme):
    """Rotary positions, by `model.rope_base` and `model.rope_scaling`; or if `local`, by their `local_` namesakes.

    With `qk_norm`, each head's queries and keys pass an RMSNorm first, in the same op. `centred` is as in `Norm`.
    """

    def __init__(
        self, params: ParamStore, config: ModelConfig, local: bool = False, qk_norm: bool = False, centred: bool = False
    ) -> None:
        super().__init__()
        self.prefix, self.centred = "local_" if local else "", centred
        if not config.has(f"{self.prefix}rope_base"):
            raise UserError(f"Rotary positions need a base. Give the family the setting {self.prefix}rope_base.")
        self.head_size, self.norm_eps = config.head_dim, config.norm_eps
        self.heads, self.kv_heads = config.heads, config.kv_head_count
        self.q_norm, self.k_norm = (
            params.constant(f"{name}_norm.weight", self.head_size, value=0 if centred else 1) if qk_norm else None
            for name in ("query", "key")
        )
        self.reconfigure(config)

    def reconfigure(self, config: ModelConfig) -> None:
        base, scaling = (config.get(self.prefix + key) for key in ("rope_base", "rope_scaling"))
        self.frequencies = Frequencies(self.head_size, base, scaling)

    def forward(self, operands: Operands, ctx: ForwardContext) -> Operands:
        keys, operands = operands.keys, operands._replace(sharpness=self.frequencies.magnitude**2)
        of_queries, of_keys = (
            ctx.cached(_rotation_at, position, self.frequencies)
            for position in (operands.queries.positions(ctx), keys.position)
        )
        if self.q_norm is None and not ctx.cache:
            return operands._replace(rotations=(of_queries, of_keys))
        q_weight, k_weight = (self._gain(weight, ctx) for weight in (self.q_norm, self.k_norm))
        q, k, v = ops.rotary(
            operands.q, keys.k, keys.v, of_queries, of_keys, q_weight=q_weight, k_weight=k_weight, eps=self.norm_eps
        )
        return operands._replace(q=q, keys=keys._replace(k=k, v=v))

    def _gain(self, weight: Tensor | None, ctx: ForwardContext) -> Tensor | None:
        if weight is None:
            return None
        return 1 + ctx.tp.sync_grad(weight) if self.centred else ctx.tp.sync_grad(weight)

    def cost(self, queries: int, keys: int, memory_length: int, scores: float) -> Cost:
        if self.q_norm is None:
            return Cost()
        # The norm keeps its input, which shares a buffer with the values.
        return Cost(by_channel=(queries * self.heads + 2 * keys * self.kv_heads) * self.head_size)

    def op_shapes(self, shapes: ops.OpShapes) -> ops.OpShapes:
        return replace(shapes, rotary=True, qk_norm=self.q_norm is not None)


@dataclass(frozen=True)
class Frequencies:
    """Pair i of a head's channels turns by `base ** (-2 * i / head_size)` radians a position."""

    head_size: int
    base: float
    scaling: RopeScaling | None = None

    def values(self) -> Tensor:
        """In fp32 on the host, so that they are the same on every device and in every precision."""
        pairs = torch.arange(0, self.head_size, 2, dtype=torch.float32, device="cpu")
        frequencies: Tensor = 1 / self.base ** (pairs / self.head_size)
        if not (scaling := self.scaling):
            return frequencies
        return torch.lerp(frequencies / scaling.factor, frequencies, self._unscaled_share(frequencies, scaling))

    def _unscaled_share(self, frequencies: Tensor, scaling: RopeScaling) -> Tensor:
        """From 0 for a pair that is slowed by the whole factor, to 1 for one that is left alone."""
        if scaling.type == "linear":
            return torch.zeros_like(frequencies)
        if scaling.type == "llama3":
            turns = frequencies * scaling.original_length / (2 * math.pi)
            return ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(
                0, 1
            )
        # YaRN's ramp is straight over the pairs, between those that make so many turns in the original length.
        fast, slow = (
            self.head_size / 2 * math.log(scaling.original_length / (2 * math.pi * turns), self.base)
            for turns in (scaling.beta_fast, scaling.beta_slow)
        )
        if scaling.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, self.head_size - 1)
        return 1 - ((torch.arange(len(frequencies), device="cpu") - fast) / (slow - fast or 1e-3)).clamp(0, 1)

    @property
    def magnitude(self) -> float:
        """What YaRN multiplies queries and keys by."""
        if not self.scaling or self.scaling.type != "yarn":
            return 1.0
        return self.scaling.attention_factor or 1 + 0.1 * math.log(self.scaling.factor)


def _rotation_at(ctx: ForwardContext, position: Tensor, frequencies: Frequencies) -> ops.Rotation:
    """One object for all layers with these frequencies, as it keeps the sines and cosines."""
    return ops.Rotation(position, _frequencies_on(position.device, frequencies))


@device_cache(16)
def _frequencies_on(device: torch.device, frequencies: Frequencies) -> Tensor:
    """Not a module's buffer, which DeepSpeed would round to 16 bits."""
    return to_device(frequencies.values().numpy(), device)
