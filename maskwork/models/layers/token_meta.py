"""What the rows of a matrix of hidden states stand for."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from maskwork import ops
from maskwork.batch import TokenBatch
from maskwork.models.forward_context import ForwardContext

States = tuple[Tensor, ...]
"""What passes from layer to layer: matrices [rows * length, width]. T5 has the encoder's and the decoder's."""


@dataclass(frozen=True)
class TokenMeta:
    """Each tensor is [rows, length]."""

    places: Tensor
    document: Tensor
    rank: Tensor
    segment: Tensor
    index: Tensor
    """Where the token stands among the keys."""
    content: int
    """How many leading tokens of a row are keys too. XLNet's query stream follows them."""

    @property
    def tokens(self) -> int:
        return self.places.numel()

    def tensors(self) -> tuple[Tensor, ...]:
        return self.places, self.document, self.rank, self.segment, self.index

    def pick(self, columns: Tensor) -> "TokenMeta":
        places, document, rank, segment, index = (x.gather(1, columns) for x in self.tensors())
        return TokenMeta(places, document, rank, segment, index, 0)

    def flat(self, columns: Tensor) -> Tensor:
        """The matrix rows of the tokens at these columns."""
        rows, length = self.places.shape
        return (columns + length * torch.arange(rows, device=columns.device)[:, None]).flatten()

    def local_places(self, ctx: ForwardContext) -> Tensor:
        return ctx.tp.scatter(self.places.flatten())


StreamOf = Callable[[ForwardContext], TokenMeta]
Readout = Callable[[ForwardContext], Tensor]
"""The columns that a head reads, [rows, count]."""


def _stream(ctx: ForwardContext, tokens: TokenBatch, number: int, start: int) -> TokenMeta:
    rows, length = tokens.ids.shape
    index = torch.arange(start, start + length, dtype=torch.int32, device=tokens.ids.device).repeat(rows, 1)
    return TokenMeta(
        ops.places(ctx.batch.rows[:, None], index, number), tokens.document, tokens.rank, tokens.segment, index, length
    )


def input_stream(ctx: ForwardContext) -> TokenMeta:
    return _stream(ctx, ctx.batch.inputs, 0, 0)


def decoder_stream(ctx: ForwardContext) -> TokenMeta:
    assert ctx.batch.decoder is not None
    return _stream(ctx, ctx.batch.decoder, 1, ctx.cache.length if ctx.cache else 0)


def two_streams(ctx: ForwardContext) -> TokenMeta:
    """XLNet: the content, then a query per target, which sees only what comes earlier in the order."""
    content = ctx.cached(input_stream)
    query = content.pick(ctx.batch.targets)
    query = TokenMeta(
        ops.places(ctx.batch.rows[:, None], query.index, 2),
        query.document,
        query.rank - 1,
        query.segment,
        query.index,
        0,
    )
    places, document, rank, segment, index = (
        torch.cat(pair, 1) for pair in zip(content.tensors(), query.tensors(), strict=True)
    )
    return TokenMeta(places, document, rank, segment, index, content.content)


def targets(ctx: ForwardContext) -> Tensor:
    return ctx.batch.targets


def first_and_targets(ctx: ForwardContext) -> Tensor:
    return torch.nn.functional.pad(ctx.batch.targets, (1, 0))


def query_columns(ctx: ForwardContext) -> Tensor:
    rows, count = ctx.batch.targets.shape
    length = ctx.batch.inputs.ids.shape[1]
    return torch.arange(length, length + count, device=ctx.batch.targets.device).repeat(rows, 1)


def picked(ctx: ForwardContext, stream: StreamOf, readout: Readout) -> tuple[TokenMeta, Tensor]:
    """The tokens that a head reads, and their matrix rows."""
    whole, columns = ctx.cached(stream), readout(ctx)
    return whole.pick(columns), whole.flat(columns)
