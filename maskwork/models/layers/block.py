"""The one transformer block. Norm placement, activation, positions, memory and cross-attention are settings."""

import operator

import torch
from torch import Tensor, nn

from maskwork.batch import PADDING
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Cost, Layer, Workload
from maskwork.models.layers.sublayers import Attention, BlockConfig, FeedForward, Sublayer
from maskwork.models.layers.token_meta import (
    Readout,
    States,
    StreamOf,
    TokenMeta,
    decoder_stream,
    input_stream,
    picked,
    two_streams,
)

__all__ = ["Block", "BlockConfig"]


class Block(Layer):
    def __init__(
        self,
        params: ParamStore,
        config: ModelConfig,
        style: BlockConfig,
        stream: StreamOf = input_stream,
        positions: nn.Module | None = None,
        only: Readout | None = None,
    ) -> None:
        """With `only`, as in a last layer, just the tokens that the head reads are computed."""
        super().__init__(params.prefix)
        self.first = _AttentionHalf(params, config, style, stream, positions, only)
        self.second = _FeedForwardHalf(params / "feed_forward", config, style, stream, only)
        self.decodes, self.encoder_only, self.memory_shapes = (
            self.first.decodes,
            self.first.encoder_only,
            self.first.memory_shapes,
        )

    def parts(self) -> list[Layer]:
        return [self.first, self.second]

    def entering(self, ctx: ForwardContext) -> TokenMeta:
        return self.first.entering(ctx)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        residual, x = self.first.attend(states, self.second.feed_forward, ctx)
        return self.second.replaced(states, self.second.feed(residual, x, ctx))

    def cost(self, work: Workload) -> Cost:
        first, second = self.first.cost(work), self.second.cost(work)
        return Cost(*map(operator.add, first._replace(output=0), second))


class _Half(Layer):
    def __init__(
        self, name: str, config: ModelConfig, style: BlockConfig, stream: StreamOf, only: Readout | None
    ) -> None:
        super().__init__(name)
        self.config, self.style, self.stream, self.only = config, style, stream, only
        self.decodes = stream is decoder_stream
        self.encoder_only = config.family == "t5" and not self.decodes

    def own(self, states: States) -> Tensor:
        return states[self.decodes]

    def replaced(self, states: States, own: Tensor) -> States:
        return (*states[: self.decodes], own, *states[self.decodes + 1 :])

    def _tokens(self, work: Workload) -> tuple[int, int, int]:
        """How many are keys, how many enter the block, and how many leave it."""
        content = work.targets if self.decodes else work.length
        entering = content + work.targets * (self.stream is two_streams)
        return content, entering, work.targets if self.only else entering

    def _output(self, work: Workload) -> int:
        other_side = work.length if self.decodes else work.targets * self.encoder_only
        return (self._tokens(work)[2] + other_side) * self.config.width


class _AttentionHalf(_Half):
    def __init__(
        self,
        params: ParamStore,
        config: ModelConfig,
        style: BlockConfig,
        stream: StreamOf,
        positions: nn.Module | None,
        only: Readout | None,
    ) -> None:
        super().__init__(params.prefix, config, style, stream, only)
        self.positions = positions
        self.attention = Attention(params / "attention", config, style)
        self.cross_attention = Attention(params / "cross_attention", config, style) if self.decodes else None
        if config.memory:
            self.memory_shapes[self.name] = (config.memory, config.width)

    def entering(self, ctx: ForwardContext) -> TokenMeta:
        return ctx.cached(self.stream)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        return self.replaced(states, self.attend(states, None, ctx)[0])

    def attend(self, states: States, following: Sublayer | None, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """The residual stream, and the input of the sublayer that follows."""
        stream = self.entering(ctx)
        group, own, cross = ctx.tp, self.attention, self.cross_attention
        residual = self.own(states)
        x = group.copy_to_tp_region(own.input_from(residual, ctx), stream.tokens)
        remembered = self.memory_shapes[self.name][0] if self.memory_shapes and ctx.memory else 0
        content = self._content(x, stream, remembered, ctx)
        if self.only:
            whole = group.gather(residual, stream.tokens)
            stream, kept = ctx.cached(picked, self.stream, self.only)
            x = x.index_select(0, kept)
            residual = group.scatter(whole.index_select(0, kept))
        q, k, v = own.project(x, content, stream.places.shape[0])
        document, rank, segment = ctx.cached(_key_fields, self.stream, remembered)
        keys: tuple[Tensor, ...] = (k, v, document, rank)
        if ctx.cache and not self.encoder_only:
            keys = ctx.cache.extend(self.name, *keys)
        terms = self.positions(stream, segment, remembered, ctx) if self.positions else None
        places = stream.local_places(ctx)
        residual, x = own.join(own(q, stream, keys, terms, ctx), residual, cross or following, places, ctx)
        if not cross:
            return residual, x
        q = cross.query(group.copy_to_tp_region(x, stream.tokens))
        update = cross(q, stream, self._encoder_keys(cross, states[0], ctx), None, ctx)
        return cross.join(update, residual, following, places, ctx)

    def _content(self, x: Tensor, stream: TokenMeta, remembered: int, ctx: ForwardContext) -> Tensor:
        """The tokens that are keys, after each row's memory."""
        if not remembered and stream.content == stream.places.shape[1]:
            return x
        content = x.view(*stream.places.shape, -1)[:, : stream.content]
        if not (remembered and ctx.memory):
            return content.flatten(0, 1)
        content = torch.cat((ctx.memory.recall(self.name, ctx.batch), content), 1).flatten(0, 1)
        ctx.memory.stage(self.name, ctx.batch, content.detach()[ctx.cached(_newest, remembered, stream.content)])
        return content

    def _encoder_keys(self, attention: Attention, encoded: Tensor, ctx: ForwardContext) -> tuple[Tensor, ...]:
        if ctx.cache and self.name in ctx.cache.encoded:
            return ctx.cache.encoded[self.name]
        source = ctx.cached(input_stream)
        k, v = attention.keys_and_values(encoded, source.places.shape[0])
        keys = (k, v, source.document, torch.zeros_like(source.rank))
        if ctx.cache:
            ctx.cache.encoded[self.name] = keys
        return keys

    def cost(self, work: Workload) -> Cost:
        width, inner = self.config.width, self.config.heads * self.config.size_of_head
        content, entering, queries = self._tokens(work)
        keys = content + (self.config.memory or 0)
        relative = self.config.family == "xlnet"
        crossed = work.length * self.decodes
        sublayers = 1 + self.decodes
        projected = 2 * (queries * sublayers + keys + crossed) + relative * (keys + content)
        pairs = queries * (keys * (0.5 if self.style.causal else 1) + crossed)
        return Cost(
            flops=2 * (projected * width + (2 + relative) * pairs) * inner,
            by_token=sublayers * queries * width,
            by_channel=projected * inner,
            gathered=(entering + (sublayers - 1) * queries + relative * keys) * width,
            output=self._output(work),
            exchanged=(entering + (2 * sublayers - 1) * queries) * width,
        )


class _FeedForwardHalf(_Half):
    def __init__(
        self, params: ParamStore, config: ModelConfig, style: BlockConfig, stream: StreamOf, only: Readout | None
    ) -> None:
        super().__init__(params.prefix, config, style, stream, only)
        self.feed_forward = FeedForward(params, config, style)

    def entering(self, ctx: ForwardContext) -> TokenMeta:
        return ctx.cached(picked, self.stream, self.only)[0] if self.only else ctx.cached(self.stream)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        residual = self.own(states)
        return self.replaced(states, self.feed(residual, self.feed_forward.input_from(residual, ctx), ctx))

    def feed(self, residual: Tensor, x: Tensor, ctx: ForwardContext) -> Tensor:
        stream = self.entering(ctx)
        update = self.feed_forward(ctx.tp.copy_to_tp_region(x, stream.tokens), stream, ctx)
        return self.feed_forward.join(update, residual, None, stream.local_places(ctx), ctx)[0]

    def cost(self, work: Workload) -> Cost:
        tokens = self._tokens(work)[2]
        outer, inner = tokens * self.config.width, (2 + self.style.gated) * tokens * self.config.ffn
        return Cost(
            flops=2 * inner * self.config.width,
            by_token=outer,
            by_channel=inner,
            gathered=outer,
            output=self._output(work),
            exchanged=2 * outer,
        )


def _key_fields(ctx: ForwardContext, stream_of: StreamOf, remembered: int) -> tuple[Tensor, Tensor, Tensor]:
    """Memory comes before everything, and is hidden where it predates the lane's last break."""
    stream = ctx.cached(stream_of)
    document, rank, segment = (x[:, : stream.content] for x in (stream.document, stream.rank, stream.segment))
    if not remembered:
        return document.contiguous(), rank.contiguous(), segment.contiguous()
    age = torch.arange(remembered, 0, -1, device=rank.device)
    past = torch.where(age <= ctx.batch.history[:, None], 0, PADDING).int()
    return (
        torch.cat((past, document), 1),
        torch.cat((torch.full_like(past, -1), rank), 1),
        torch.cat((torch.zeros_like(past), segment), 1),
    )


def _newest(ctx: ForwardContext, remembered: int, content: int) -> Tensor:
    """The matrix rows, among memory and content, that are the next step's memory."""
    device = ctx.batch.rows.device
    starts = torch.arange(len(ctx.batch), device=device) * (remembered + content) + ctx.batch.remember
    return starts[:, None] + torch.arange(remembered, device=device)
