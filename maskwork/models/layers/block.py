"""The one transformer block. Norm placement, activation, positions, memory and cross-attention are settings."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.errors import UserError
from maskwork.model_parallel.linear import project_into_tp_region
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.cache import KeyValues
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.block_cost import attention_cost, feed_forward_cost, keys_seen, qk_norm_cost
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.heads import Head
from maskwork.models.layers.keys import key_meta, key_states
from maskwork.models.layers.stack import SINGLE_STACK, Stack, output_tokens
from maskwork.models.layers.sublayers import Attention, BlockConfig, FeedForward, Sublayer
from maskwork.models.layers.token_meta import OutputPositions, TokenMeta, input_tokens


class RelativePositions(nn.Module):
    """A position scheme that adds terms to the scores of self-attention. T5 and XLNet have one each."""

    terms = "none"
    """The kind of its terms, as `ops.OpShapes` names them."""

    def forward(
        self, queries: TokenMeta, key_segment: Tensor, memory_length: int, ctx: ForwardContext
    ) -> ops.PositionBias:
        raise NotImplementedError

    def cost(self, keys: int, memory_length: int, scores: float) -> Cost:
        """What it adds to attention's cost, with that many keys (memory included) and scores per head."""
        return Cost()


class Block(Layer):
    """Self-attention, cross-attention if it is in a decoder, and the feed-forward network.

    A last block may be given the head's `output_positions`. It then computes only those tokens.
    """

    def __init__(
        self,
        params: ParamStore,
        config: ModelConfig,
        block: BlockConfig,
        stack: Stack = SINGLE_STACK,
        positions: RelativePositions | None = None,
        output_positions: OutputPositions | None = None,
    ) -> None:
        super().__init__(params.prefix)
        self.first = _AttentionHalf(params, config, block, stack, output_positions, positions)
        self.second = _FeedForwardHalf(params / "feed_forward", config, block, stack, output_positions)
        self.stack, self.encoder_only, self.memory_shapes = stack, stack.encoder_only, self.first.memory_shapes

    def parts(self) -> list[Layer]:
        return [self.first, self.second]

    def reconfigure(self, config: ModelConfig) -> None:
        self.first.reconfigure(config)

    def incoming_tokens(self, ctx: ForwardContext) -> TokenMeta:
        return self.stack.tokens(ctx)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        residual, x = self.first.attend(states, self.second.feed_forward, ctx)
        return self.stack.write(states, self.second.feed(residual, x, ctx))

    def cost(self, work: Workload) -> Cost:
        return self.first.cost(work).then(self.second.cost(work))


def stack_of_blocks(params: ParamStore, config: ModelConfig, blocks: Sequence[BlockConfig], head: Head) -> list[Layer]:
    """A model's only stack. Its last block drops the tokens that the head does not read, if the head expects that."""
    gathers = {len(blocks) - 1: head.output_positions} if head.pre_gathered else {}
    return [
        Block(params / f"blocks.{index}", config, block, output_positions=gathers.get(index))
        for index, block in enumerate(blocks)
    ]


class _Half(Layer):
    """Half a block. It runs as a layer of its own only where a pipeline is split between the halves."""

    def __init__(
        self, name: str, config: ModelConfig, block: BlockConfig, stack: Stack, output_positions: OutputPositions | None
    ) -> None:
        super().__init__(name)
        self.config, self.block, self.stack, self.output_positions = config, block, stack, output_positions
        self.encoder_only = stack.encoder_only

    def _computed_length(self, work: Workload) -> int:
        """How many tokens of a typical row the block computes."""
        return work.targets if self.output_positions else self.stack.lengths(work).tokens

    def _output_size(self, work: Workload) -> int:
        return (self._computed_length(work) + self.stack.lengths(work).other_stack) * self.config.width


class _AttentionHalf(_Half):
    def __init__(
        self,
        params: ParamStore,
        config: ModelConfig,
        block: BlockConfig,
        stack: Stack,
        output_positions: OutputPositions | None,
        positions: RelativePositions | None,
    ) -> None:
        super().__init__(params.prefix, config, block, stack, output_positions)
        self.positions = positions
        self.attention = Attention(params / "attention", config, block)
        self.cross_attention = None
        if stack.cross_attends:
            self.cross_attention = Attention(params / "cross_attention", config, replace(block, qk_norm=False))
        self.memory_length = config.memory
        if self.memory_length and (block.rotary or block.reach is not None):
            raise UserError("model.memory keeps no positions, so it cannot go with rotary positions or a window.")
        if block.qk_norm and not block.rotary:
            raise UserError("A block's qk_norm is part of its rotation, so it needs rotary positions.")
        if block.rotary and not (block.rope_base or config.rope_base):
            raise UserError("Rotary positions need a base. Give the family the setting rope_base, with a default.")
        if self.memory_length:
            self.memory_shapes[self.name] = (self.memory_length, config.width)

    def reconfigure(self, config: ModelConfig) -> None:
        self.attention.reconfigure(config)

    def incoming_tokens(self, ctx: ForwardContext) -> TokenMeta:
        return self.stack.tokens(ctx)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        residual, _ = self.attend(states, None, ctx)
        return self.stack.write(states, residual)

    def attend(self, states: States, following: Sublayer | None, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """The residual after attention, and the input of the sublayer that follows."""
        attention, cross = self.attention, self.cross_attention
        tokens = self.stack.tokens(ctx)
        residual, x = attention.begin(self.stack.read(states), ctx)
        memory_length = self.memory_length if ctx.memory else 0
        key_document, key_rank, key_segment = ctx.cached(key_meta, self.stack, memory_length)

        has_query_stream = tokens.num_keys < tokens.shape[1]  # XLNet's: tokens that attend, but are no keys.
        if not (memory_length or self.output_positions or has_query_stream):
            q, k, v = attention.qkv(x, tokens, ctx)
        else:
            # Keys and values come from the lane's memory, if there is one, and from the row's own tokens.
            x = ctx.tp.copy_to_tp_region(x, tokens.count)
            k, v = attention.keys_and_values(key_states(self.name, x, tokens, memory_length, ctx), ctx)
            # A last block goes on with only the tokens that the head reads.
            if self.output_positions:
                residual = ctx.tp.gather(residual, tokens.count)
                tokens, kept = ctx.cached(output_tokens, self.stack, self.output_positions)
                x, residual = x.index_select(0, kept), ctx.tp.scatter(residual.index_select(0, kept))
            q = attention.q_proj(x)

        keys = KeyValues(k, v, key_document, key_rank, self.stack.positions(ctx))
        if self.block.rotary:
            q, keys = attention.rotate(q, self._query_positions(ctx), keys, ctx)
        # In decoding, the new keys and values follow the cached ones.
        if ctx.cache and not self.encoder_only:
            keys = ctx.cache.extend(self.name, keys)

        # Self-attention. With pre-norm, adding the residual also applies the next sublayer's norm.
        position_bias = self.positions(tokens, key_segment, memory_length, ctx) if self.positions else None
        window = None
        if self.block.reach is not None:
            window = ctx.cached(_window, self.block.reach, self._query_positions(ctx), keys.position)
        update = attention(q, tokens, keys, ctx, position_bias, window)
        residual, x = attention.add_residual(update, residual, tokens, cross or following, ctx)
        if not cross:
            return residual, x

        # Cross-attention to the encoder's output.
        (q,) = project_into_tp_region(x, tokens.count, ctx.tp, cross.q_proj)
        update = cross(q, tokens, self._encoder_keys(cross, states.hidden, ctx), ctx)
        return cross.add_residual(update, residual, tokens, following, ctx)

    def _query_positions(self, ctx: ForwardContext) -> Tensor:
        return ctx.cached(_positions_at, self.stack, self.output_positions)

    def _encoder_keys(self, attention: Attention, encoded: Tensor, ctx: ForwardContext) -> KeyValues:
        if ctx.cache and self.name in ctx.cache.cross_attention:
            return ctx.cache.cross_attention[self.name]
        k, v = attention.keys_and_values(encoded, ctx)
        keys = KeyValues(k, v, ctx.cached(input_tokens).document, ctx.cached(_source_ranks), ctx.batch.inputs.position)
        if ctx.cache:
            ctx.cache.cross_attention[self.name] = keys
        return keys

    def cost(self, work: Workload) -> Cost:
        lengths, queries = self.stack.lengths(work), self._computed_length(work)
        keys = lengths.keys + self.memory_length
        scores = queries * keys_seen(self.block, keys * work.visible_share)
        cost = attention_cost(self.config, lengths.tokens, queries, keys, scores)
        if self.block.qk_norm:
            cost = cost.then(qk_norm_cost(self.config, queries, keys))
        if self.positions:
            cost = cost.then(self.positions.cost(keys, self.memory_length, scores))
        if self.cross_attention:
            scores = queries * work.length * work.visible_share
            cost = cost.then(attention_cost(self.config, queries, queries, work.length, scores))
        return cost._replace(output=self._output_size(work))


class _FeedForwardHalf(_Half):
    def __init__(
        self,
        params: ParamStore,
        config: ModelConfig,
        block: BlockConfig,
        stack: Stack,
        output_positions: OutputPositions | None,
    ) -> None:
        super().__init__(params.prefix, config, block, stack, output_positions)
        self.feed_forward = FeedForward(params, config, block)

    def incoming_tokens(self, ctx: ForwardContext) -> TokenMeta:
        if not self.output_positions:
            return self.stack.tokens(ctx)
        tokens, _ = ctx.cached(output_tokens, self.stack, self.output_positions)
        return tokens

    def forward(self, states: States, ctx: ForwardContext) -> States:
        residual, x = self.feed_forward.begin(self.stack.read(states), ctx)
        return self.stack.write(states, self.feed(residual, x, ctx))

    def feed(self, residual: Tensor, x: Tensor, ctx: ForwardContext) -> Tensor:
        """The residual after the feed-forward network, whose input is `x`."""
        tokens = self.incoming_tokens(ctx)
        residual, _ = self.feed_forward.add_residual(self.feed_forward(x, tokens, ctx), residual, tokens, None, ctx)
        return residual

    def cost(self, work: Workload) -> Cost:
        cost = feed_forward_cost(self.config, self.block, self._computed_length(work))
        return cost._replace(output=self._output_size(work))


def _positions_at(ctx: ForwardContext, stack: Stack, columns: OutputPositions | None) -> Tensor:
    """The positions of a stack's tokens, or of those that the head reads."""
    return stack.positions(ctx).gather(1, columns(ctx)) if columns else stack.positions(ctx)


def _window(ctx: ForwardContext, reach: int, query_position: Tensor, key_position: Tensor) -> ops.Window:
    return ops.Window(reach, query_position, key_position)


def _source_ranks(ctx: ForwardContext) -> Tensor:
    """The lowest rank, with which cross-attention sees every token of the source."""
    return torch.zeros_like(ctx.cached(input_tokens).rank)
