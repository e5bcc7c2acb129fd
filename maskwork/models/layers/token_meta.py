"""Which tokens the rows of a matrix of hidden states stand for."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from maskwork import ops
from maskwork.batch import PADDING, TokenBatch
from maskwork.models.forward_context import ForwardContext

OutputPositions = Callable[[ForwardContext], Tensor]
"""Gives the columns of each row that a head reads, [rows, count]."""


@dataclass(frozen=True)
class TokenMeta:
    """What attention and dropout need to know of each token. Every tensor is [rows, length]."""

    dropout_ids: Tensor
    """A number for each token that is the same on every layout. Its dropout masks are a function of that."""
    document: Tensor
    rank: Tensor
    """The token's turn in the order of visibility (see `batch.py`). It has nothing to do with processes."""
    segment: Tensor
    index: Tensor
    """Where the token stands among the keys."""
    num_keys: int
    """How many leading tokens of a row are keys as well as queries."""

    @property
    def shape(self) -> torch.Size:
        return self.dropout_ids.shape

    @property
    def count(self) -> int:
        return self.dropout_ids.numel()

    def tensors(self) -> tuple[Tensor, ...]:
        return self.dropout_ids, self.document, self.rank, self.segment, self.index

    def pick(self, columns: Tensor) -> "TokenMeta":
        """The tokens at these columns of each row, as queries."""
        dropout_ids, document, rank, segment, index = (x.gather(1, columns) for x in self.tensors())
        return TokenMeta(dropout_ids, document, rank, segment, index, num_keys=0)

    def share(self, ctx: ForwardContext) -> "TokenMeta":
        """Of whole rows, the tokens that this rank holds under context parallelism."""
        return self if ctx.cp.size == 1 else ctx.cached(_share, self)

    def matrix_rows(self, columns: Tensor) -> Tensor:
        """Where the tokens at these columns are in a matrix of hidden states."""
        rows, length = self.shape
        return (columns + torch.arange(0, rows * length, length, device=columns.device)[:, None]).flatten()

    def mean(self, x: Tensor) -> Tensor:
        """The mean of [rows, length, channels] over each row's tokens, without its padding."""
        real = self.document[:, :, None] >= 0
        return (x.float().where(real, 0).sum(1) / real.sum(1).clamp(min=1)).to(x.dtype)

    def local_dropout_ids(self, ctx: ForwardContext) -> Tensor:
        """The dropout ids of the tokens that this rank holds between tensor-parallel regions."""
        return ctx.tp.scatter(self.dropout_ids.flatten())


def _share(ctx: ForwardContext, whole: TokenMeta) -> TokenMeta:
    shares = (ctx.cp.share(x, PADDING if x is whole.document else 0) for x in whole.tensors())
    columns = ctx.cp.columns(whole.shape[1])
    dropout_ids, document, rank, segment, index = shares
    return TokenMeta(
        dropout_ids, document, rank, segment, index, len(columns[: max(0, whole.num_keys - columns.start)])
    )


def _describe(ctx: ForwardContext, tokens: TokenBatch, sequence: int, start: Tensor | None = None) -> TokenMeta:
    """`sequence` keeps the dropout ids of a row's sequences apart. The first index is `start`, or 0."""
    rows, length = tokens.ids.shape
    index = torch.arange(length, dtype=torch.int32, device=tokens.ids.device)
    index = (index if start is None else index + start).repeat(rows, 1)
    dropout_ids = ops.dropout_ids(ctx.batch.rows[:, None], index, sequence)
    return TokenMeta(dropout_ids, tokens.document, tokens.rank, tokens.segment, index, num_keys=length)


def input_tokens(ctx: ForwardContext) -> TokenMeta:
    return _describe(ctx, ctx.batch.inputs, sequence=0)


def decoder_tokens(ctx: ForwardContext) -> TokenMeta:
    assert ctx.batch.decoder is not None
    return _describe(ctx, ctx.batch.decoder, sequence=1, start=ctx.cache.start if ctx.cache else None)


def targets(ctx: ForwardContext) -> Tensor:
    """The usual output positions: those that the objective chose."""
    return ctx.batch.targets
