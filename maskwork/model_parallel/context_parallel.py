"""The collectives of context parallelism, as in DeepSpeed-Ulysses, on activations [rows, tokens, channels].

Each rank holds a *share* of every row: a run of its tokens, with all channels. An all-to-all turns the shares into
whole rows with a part of the channels, which in attention is a part of the heads. A second one turns them back.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from maskwork.ops.slices import joined


@dataclass(frozen=True)
class ContextParallel:
    """A context-parallel group, as one of its ranks sees it. In a group of one, nothing is sent or copied.

    All shares are equally long, so the last may end in padding. `length` is always a whole row's, without that.
    Each backward pass sums what the ranks give it, so the step's loss is the sum of the ranks' losses.
    """

    rank: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None

    def share_length(self, length: int) -> int:
        return math.ceil(length / self.size)

    def columns(self, length: int) -> range:
        """The tokens of a row that are in this rank's share."""
        count = self.share_length(length)
        return range(length)[self.rank * count : (self.rank + 1) * count]

    def share(self, x: Tensor, padding: float = 0) -> Tensor:
        """This rank's share of whole rows [rows, length, ...]. It is a copy, so that the whole rows can be freed."""
        if self.size == 1:
            return x
        count = self.share_length(x.shape[1])
        own = x[:, self.rank * count : (self.rank + 1) * count]
        return _padded(own, count, padding) if own.shape[1] < count else _copied(own)

    def gather(self, x: Tensor, length: int) -> Tensor:
        """The whole rows on every rank: the inverse of `share`."""
        if self.size == 1:
            return x
        (whole,) = self.to_heads([x.reshape(*x.shape[:2], -1).repeat(1, 1, self.size)], length)
        return whole.view(len(x), length, *x.shape[2:])

    def to_heads(self, shares: Sequence[Tensor], length: int) -> Sequence[Tensor]:
        """Whole rows with this rank's part of each tensor's channels, in one all-to-all.

        The results lie side by side, as the outputs of one product do.
        """
        if self.size == 1:
            return shares
        whole: tuple[Tensor, ...] = _ToHeads.apply(self, length, *shares)
        return whole

    def to_share(self, x: Tensor) -> Tensor:
        """This rank's share of the rows with all ranks' channels: the inverse of `to_heads`."""
        if self.size == 1:
            return x
        share: Tensor = _ToShare.apply(self, x)
        return share

    def own_heads(self, parameter: Tensor, dim: int = 0) -> Tensor:
        """The part of a parameter that meets this rank's heads. A view would keep ZeRO-3 from freeing it."""
        return parameter if self.size == 1 else _copied(parameter.chunk(self.size, dim)[self.rank])

    def heads_and_group(self, heads: int, group: int) -> tuple[int, int]:
        """This rank's part of so many heads, and how many of those share a key-value head, if `group` do in all."""
        return heads // self.size, math.gcd(heads // self.size, group)

    def _whole_rows(self, shares: Sequence[Tensor], length: int) -> tuple[Tensor, ...]:
        by_rank = [x.unflatten(2, (self.size, -1)).movedim(2, 0) for x in shares]
        received = self._exchanged(joined(by_rank, 3))
        whole = received.transpose(0, 1).flatten(1, 2)[:, :length].contiguous()  # With one row, this copies nothing.
        return whole.split_with_sizes([x.shape[3] for x in by_rank], 2)

    def _shares(self, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        count, widths = self.share_length(parts[0].shape[1]), [x.shape[2] for x in parts]
        by_rank = _padded(joined(parts, 2), count * self.size).unflatten(1, (self.size, count)).transpose(0, 1)
        received = self._exchanged(by_rank).movedim(0, 2)
        room = received.new_empty(len(received), count, self.size * sum(widths))
        shares = room.split_with_sizes([self.size * width for width in widths], 2)
        for share, part in zip(shares, received.split(widths, 3), strict=True):
            share.view(part.shape).copy_(part)
        return shares

    def _exchanged(self, by_rank: Tensor) -> Tensor:
        sent = by_rank.contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self.group)
        return received


def _copied(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _padded(x: Tensor, length: int, value: float = 0) -> Tensor:
    extra = length - x.shape[1]
    return F.pad(x, (0, 0) * (x.dim() - 2) + (0, extra), value=value) if extra else x


class _ToHeads(torch.autograd.Function):
    """A tensor that needs no gradient can go along with the others, and nothing is sent back for it."""

    @staticmethod
    def forward(ctx: Any, cp: ContextParallel, length: int, *shares: Tensor) -> tuple[Tensor, ...]:
        ctx.cp, parts = cp, cp._whole_rows(shares, length)
        ctx.mark_non_differentiable(*(part for part, x in zip(parts, shares, strict=True) if not x.requires_grad))
        return parts

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        shares = iter(ctx.cp._shares([grad for grad, wanted in zip(grads, needed, strict=True) if wanted]))
        return None, None, *(next(shares) if wanted else None for wanted in needed)


class _ToShare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cp: ContextParallel, x: Tensor) -> Tensor:
        ctx.cp, ctx.length = cp, x.shape[1]
        return cp._shares([x])[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.cp._whole_rows([grad], ctx.length)
