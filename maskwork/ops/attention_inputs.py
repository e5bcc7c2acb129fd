"""Who sees what in attention, and its position schemes: terms that add to the scores, and rotary positions."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from maskwork.batch import BIAS_BY_INDEX, Pattern
from maskwork.errors import UserError

NARROW_RADIUS = 64
"""A window up to this radius leaves a GPU's block one full tile, which costs less to mask than to give a loop."""
MOST_KEYS_TABULATED = 8192
"""Up to this many keys a GPU keeps a bit for each query and key: 2 KiB a token for all layers, at most."""


@dataclass(frozen=True)
class Window:
    """A sliding window: a query sees only keys whose position is at most `radius` away from its own, on either side.

    So a causal query sees `radius + 1` keys, and a bidirectional one `2 * radius + 1`.
    """

    radius: int
    query_position: Tensor  # int32 [B, Lq]
    key_position: Tensor  # int32 [B, Lk]

    def __post_init__(self) -> None:
        if not 0 <= self.radius < 2**30:  # Kernels add it to positions in 32 bits.
            raise ValueError(f"A window's radius must be from 0 to 2**30 - 1, not {self.radius}.")


@dataclass(frozen=True)
class Visibility:
    """A query sees a key of its own document whose rank is not above its own, and that is in the window, if any.

    Fields are int32, [B, Lq] and [B, Lk]. A negative document is padding; ranks may be negative.
    """

    query_document: Tensor
    query_rank: Tensor
    key_document: Tensor
    key_rank: Tensor
    pattern: Pattern | None = None
    """May be set if the queries are the keys."""
    window: Window | None = None
    key_private: Tensor | None = None
    """Not zero for a key that only queries of exactly its rank see. There is then no `pattern`."""

    @cached_property
    def derived(self) -> dict[Any, Any]:
        """What a back end has worked out from the fields, so that layers with one visibility share the work."""
        return {}

    def tensors(self) -> dict[str, Tensor]:
        """All its tensors, under the kernels' names."""
        named = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        if self.window:
            named |= {"query_in_window": self.window.query_position, "key_in_window": self.window.key_position}
        return named

    def check_suits(self, terms: "PositionBias") -> None:
        if terms is not None and self.key_private is not None:
            raise UserError(f"This model's attention takes no private tokens: {BIAS_BY_INDEX}.")

    def dense(self) -> Tensor:
        """The rule written out as a boolean [B, Lq, Lk]."""
        document = self.query_document[:, :, None]
        ordered = self.key_rank[:, None, :] <= self.query_rank[:, :, None]
        seen = (document == self.key_document[:, None, :]) & (document >= 0) & ordered
        if self.key_private is not None:
            seen &= (self.key_private[:, None, :] == 0) | (self.key_rank[:, None, :] == self.query_rank[:, :, None])
        if self.window is None:
            return seen
        distance = self.window.query_position[:, :, None] - self.window.key_position[:, None, :]
        return seen & (distance.abs() <= self.window.radius)


@dataclass(frozen=True)
class T5RelativeBias:
    """T5's bias, added after scaling: `table[buckets[clamp(j - query_position[b, i] + zero, 0, n - 1)], h]`.

    The op looks the buckets up itself, so that the layers of a stack can share that work but not their graphs.
    """

    table: Tensor  # [count, H]
    buckets: Tensor  # int64 [n], always the same for one table
    zero: int
    query_position: Tensor  # int32 [B, Lq]

    def learned(self) -> dict[str, Tensor]:
        """The fields that receive gradients."""
        return {"table": self.table}


@dataclass(frozen=True)
class XLNetRelativeBias:
    """XLNet's score: `scale * ((q+u).k_j + (q+v).position_keys[t, index] + (q+w).segment_keys[differs])`.

    `t` is `table_of_row[b]`, and `index = j - query_position[b, i] + zero` lies within [0, n).
    """

    content_bias: Tensor  # u, [H, D]
    position_bias: Tensor  # v, [H, D]
    position_keys: Tensor  # [T, n, H, D]: a table per reading direction
    table_of_row: Tensor  # int32 [B]
    zero: int
    query_position: Tensor  # int32 [B, Lq]
    segment_bias: Tensor | None = None  # w, [H, D]
    segment_keys: Tensor | None = None  # [2, H, D]: same segment, different segment
    query_segment: Tensor | None = None  # int32 [B, Lq]
    key_segment: Tensor | None = None  # int32 [B, Lk]

    def learned(self) -> dict[str, Tensor]:
        """The fields that receive gradients."""
        names = ("content_bias", "position_bias", "position_keys", "segment_bias", "segment_keys")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


PositionBias = T5RelativeBias | XLNetRelativeBias | None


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
