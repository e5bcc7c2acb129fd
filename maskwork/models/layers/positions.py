"""Position schemes that act inside attention."""

import functools
import math

import torch
from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Linear
from maskwork.models.layers.token_meta import TokenMeta


def buckets_of(offsets: Tensor, count: int, max_distance: int, both_ways: bool) -> Tensor:
    """T5's bucket of each key-minus-query offset: exact when near, logarithmic when far."""
    count = count // 2 if both_ways else count
    distance = offsets.abs() if both_ways else (-offsets).clamp(min=0)
    exact = count // 2
    far = (
        exact
        + (torch.log(distance.clamp(min=1).float() / exact) / math.log(max_distance / exact) * (count - exact)).long()
    )
    return torch.where(distance < exact, distance, far.clamp(max=count - 1)) + count * (both_ways & (offsets > 0))


class BucketBias(nn.Module):
    """T5. The layers of a stack share one table."""

    buckets: Tensor

    def __init__(self, params: ParamStore, config: ModelConfig, both_ways: bool) -> None:
        super().__init__()
        self.table = params.random("position_bias", config.buckets, config.heads, std=config.width**-0.5, split=1)
        self.reach = config.max_distance
        offsets = torch.arange(-self.reach, self.reach + 1)
        self.register_buffer("buckets", buckets_of(offsets, config.buckets, self.reach, both_ways), persistent=False)

    def forward(
        self, queries: TokenMeta, key_segment: Tensor, remembered: int, ctx: ForwardContext
    ) -> ops.T5RelativeBias:
        return ops.T5RelativeBias(nn.functional.embedding(self.buckets, self.table).T, self.reach, queries.index)


class RelativePositions(nn.Module):
    """XLNet's relative position and segment terms."""

    def __init__(self, params: ParamStore, config: ModelConfig, std: float) -> None:
        super().__init__()
        self.width, self.clamp = config.width, config.clamp_distance
        per_head = (config.heads, config.size_of_head)
        self.project = Linear(params / "position", config.width, config.width, std, bias=False, split=0)
        self.content_bias, self.position_bias, self.segment_bias = (
            params.random(f"{term}_bias", *per_head, std=std, split=0) for term in ("content", "position", "segment")
        )
        self.segment_keys = params.random("segment_keys", 2, *per_head, std=std, split=1)

    def forward(
        self, queries: TokenMeta, key_segment: Tensor, remembered: int, ctx: ForwardContext
    ) -> ops.XLNetRelativeBias:
        keys = key_segment.shape[1]
        vectors, table_of_row = ctx.cached(
            _sinusoids, keys, keys - remembered, self.width, self.clamp, self.content_bias.dtype
        )
        return ops.XLNetRelativeBias(
            self.content_bias,
            self.position_bias,
            self.project(vectors).unflatten(2, self.content_bias.shape),
            table_of_row,
            keys - 1,
            queries.index + remembered,
            self.segment_bias,
            self.segment_keys,
            queries.segment,
            key_segment,
        )


def _sinusoids(
    ctx: ForwardContext, keys: int, length: int, width: int, clamp: int | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A table per reading direction in the batch, from the furthest key behind to the furthest ahead."""
    present = tuple(sorted(set(ctx.batch.directions)))
    vectors, places = _plain_sinusoids(present, keys, length, width, clamp, dtype, ctx.batch.rows.device)
    dropped = ops.dropout(vectors, ctx.drop("positions", places))
    return dropped.view(len(present), -1, width), ctx.batch.backward.int() * (len(present) - 1)


@functools.lru_cache(3)
def _plain_sinusoids(
    directions: tuple[bool, ...],
    keys: int,
    length: int,
    width: int,
    clamp: int | None,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """The tables' rows, and their places for dropout. Micro-batches share them."""
    backward = torch.arange(int(directions[0]), directions[-1] + 1, device=device)[:, None]
    distance = torch.arange(keys - 1, -length, -1, device=device)
    signed = (1 - 2 * backward) * (distance.clamp(-clamp, clamp) if clamp else distance)
    angles = signed[:, :, None] * (1 / 10000 ** (torch.arange(0, width, 2, device=device) / width))
    vectors = torch.cat((angles.sin(), angles.cos()), 2).to(dtype)
    return vectors.flatten(0, 1), ops.places(backward, distance).flatten()
