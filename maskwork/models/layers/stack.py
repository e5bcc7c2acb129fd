"""The kinds of stack that a block can be part of: a model's only one, an encoder, or a decoder."""

from typing import NamedTuple

import torch
from torch import Tensor

from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import States
from maskwork.models.layers.cost import Workload
from maskwork.models.layers.token_meta import OutputPositions, TokenMeta, decoder_tokens, input_tokens


class Lengths(NamedTuple):
    """The tokens of a typical row, as one stack sees them."""

    tokens: int
    keys: int
    """Those of `tokens` that can be attended to."""
    other_stack: int = 0
    """Tokens whose states pass through unchanged."""


class Stack:
    """Says which tokens, and which of the states, a run of blocks works on. This one is a model's only stack."""

    field = "hidden"
    """The field of `States` that holds its tokens."""
    encoder_only = False
    cross_attends = False

    def whole_rows(self, ctx: ForwardContext) -> TokenMeta:
        """All its tokens, as attention and a head see them."""
        return ctx.cached(input_tokens)

    def tokens(self, ctx: ForwardContext) -> TokenMeta:
        """The tokens of its hidden states: under context parallelism, this rank's share of each row."""
        return self.whole_rows(ctx).share(ctx)

    def positions(self, ctx: ForwardContext) -> Tensor:
        """Of the whole rows."""
        return ctx.batch.inputs.position

    def read(self, states: States) -> Tensor:
        return self.residual(states.settled())

    def residual(self, states: States) -> Tensor:
        """Its hidden states, less a pending update."""
        hidden: Tensor = getattr(states, self.field)
        return hidden

    def write(self, states: States, hidden: Tensor) -> States:
        """The states with these in place of its own, and so with nothing pending."""
        return states.having(self.field, hidden)

    def gather(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """The states of its `whole_rows`, [rows, length, width], from those of its `tokens`."""
        return ctx.cp.gather(x.unflatten(0, self.tokens(ctx).shape), self.whole_rows(ctx).shape[1])

    def select(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """Its tokens' states, from those of the stack that it is a part of."""
        return x

    def pick(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """`select` for whole rows, [rows, length, channels]."""
        return x

    def only(self, columns: OutputPositions | None) -> "Stack":
        """The tokens that a head reads, which are all that a last block need compute."""
        return _Selection(self, columns) if columns else self

    def lengths(self, work: Workload) -> Lengths:
        return Lengths(work.length, work.length)


class _Encoder(Stack):
    encoder_only = True

    def lengths(self, work: Workload) -> Lengths:
        return Lengths(work.length, work.length, other_stack=work.targets)


class _Decoder(Stack):
    field = "decoder"
    cross_attends = True

    def whole_rows(self, ctx: ForwardContext) -> TokenMeta:
        return ctx.cached(decoder_tokens)

    def positions(self, ctx: ForwardContext) -> Tensor:
        assert ctx.batch.decoder is not None
        return ctx.batch.decoder.position

    def lengths(self, work: Workload) -> Lengths:
        return Lengths(work.targets, work.targets, other_stack=work.length)


class _Selection(Stack):
    def __init__(self, whole: Stack, columns: OutputPositions) -> None:
        self.whole, self.columns = whole, columns
        self.field, self.encoder_only = whole.field, whole.encoder_only

    def whole_rows(self, ctx: ForwardContext) -> TokenMeta:
        tokens, _ = ctx.cached(_output_tokens, self.whole, self.columns)
        return tokens

    def positions(self, ctx: ForwardContext) -> Tensor:
        return ctx.cached(_positions_at, self.whole, self.columns)

    def select(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        # Another context peer may hold a token. With whole rows of some channels, the host need not know which.
        (rows,) = ctx.cp.to_heads([x.unflatten(0, (len(ctx.batch), -1))], self.whole.whole_rows(ctx).shape[1])
        return ctx.cp.to_share(self.pick(rows, ctx)).flatten(0, 1)

    def pick(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        tokens, rows = ctx.cached(_output_tokens, self.whole, self.columns)
        return torch.unflatten(x.flatten(0, 1).index_select(0, rows), 0, tokens.shape)

    def lengths(self, work: Workload) -> Lengths:
        return self.whole.lengths(work)._replace(tokens=work.targets)


SINGLE_STACK, ENCODER, DECODER = Stack(), _Encoder(), _Decoder()


def _output_tokens(ctx: ForwardContext, stack: Stack, positions: OutputPositions) -> tuple[TokenMeta, Tensor]:
    """The tokens that a head reads, and their rows in the stack's hidden states."""
    tokens, columns = stack.whole_rows(ctx), positions(ctx)
    return tokens.pick(columns), tokens.matrix_rows(columns)


def _positions_at(ctx: ForwardContext, stack: Stack, columns: OutputPositions) -> Tensor:
    return stack.positions(ctx).gather(1, columns(ctx))
