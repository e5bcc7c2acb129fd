"""The kinds of stack that a block can be part of: a model's only one, an encoder, or a decoder."""

from typing import NamedTuple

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

    def tokens(self, ctx: ForwardContext) -> TokenMeta:
        return ctx.cached(input_tokens)

    def positions(self, ctx: ForwardContext) -> Tensor:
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

    def select(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """Its tokens' rows of a matrix that has all of the row's."""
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

    def tokens(self, ctx: ForwardContext) -> TokenMeta:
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

    def tokens(self, ctx: ForwardContext) -> TokenMeta:
        tokens, _ = ctx.cached(output_tokens, self.whole, self.columns)
        return tokens

    def positions(self, ctx: ForwardContext) -> Tensor:
        return ctx.cached(_positions_at, self.whole, self.columns)

    def select(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        _, rows = ctx.cached(output_tokens, self.whole, self.columns)
        return x.index_select(0, rows)

    def lengths(self, work: Workload) -> Lengths:
        return self.whole.lengths(work)._replace(tokens=work.targets)


SINGLE_STACK, ENCODER, DECODER = Stack(), _Encoder(), _Decoder()


def output_tokens(ctx: ForwardContext, stack: Stack, positions: OutputPositions) -> tuple[TokenMeta, Tensor]:
    """The tokens that a head reads, and their rows in the stack's hidden states."""
    tokens, columns = stack.tokens(ctx), positions(ctx)
    return tokens.pick(columns), tokens.matrix_rows(columns)


def _positions_at(ctx: ForwardContext, stack: Stack, columns: OutputPositions) -> Tensor:
    return stack.positions(ctx).gather(1, columns(ctx))
