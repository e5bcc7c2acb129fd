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

    encoder_only = False
    cross_attends = False

    def tokens(self, ctx: ForwardContext) -> TokenMeta:
        return ctx.cached(input_tokens)

    def positions(self, ctx: ForwardContext) -> Tensor:
        return ctx.batch.inputs.position

    def read(self, states: States) -> Tensor:
        return states.hidden

    def write(self, states: States, hidden: Tensor) -> States:
        return states._replace(hidden=hidden)

    def lengths(self, work: Workload) -> Lengths:
        return Lengths(work.length, work.length)


class _Encoder(Stack):
    encoder_only = True

    def lengths(self, work: Workload) -> Lengths:
        return Lengths(work.length, work.length, other_stack=work.targets)


class _Decoder(Stack):
    cross_attends = True

    def tokens(self, ctx: ForwardContext) -> TokenMeta:
        return ctx.cached(decoder_tokens)

    def positions(self, ctx: ForwardContext) -> Tensor:
        assert ctx.batch.decoder is not None
        return ctx.batch.decoder.position

    def read(self, states: States) -> Tensor:
        assert states.decoder is not None
        return states.decoder

    def write(self, states: States, hidden: Tensor) -> States:
        return states._replace(decoder=hidden)

    def lengths(self, work: Workload) -> Lengths:
        return Lengths(work.targets, work.targets, other_stack=work.length)


SINGLE_STACK, ENCODER, DECODER = Stack(), _Encoder(), _Decoder()


def output_tokens(ctx: ForwardContext, stack: Stack, positions: OutputPositions) -> tuple[TokenMeta, Tensor]:
    """The tokens that a head reads, and their rows in the stack's hidden states."""
    tokens, columns = stack.tokens(ctx), positions(ctx)
    return tokens.pick(columns), tokens.matrix_rows(columns)
