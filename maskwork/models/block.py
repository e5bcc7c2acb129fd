"""The one transformer block. Norm placement, activation, positions, memory and cross-attention are settings."""

import operator

import torch
from torch import Tensor, nn

from maskwork.batch import PADDING
from maskwork.config import ModelConfig
from maskwork.model_parallel.parameters import Parameters
from maskwork.models.forward_pass import Pass
from maskwork.models.layers import Cost, Layer, Workload
from maskwork.models.streams import Readout, States, Stream, StreamOf, decoder_stream, input_stream, picked, two_streams
from maskwork.models.sublayers import Attention, FeedForward, Style, Sublayer

__all__ = ["Block", "Style"]


class Block(Layer):
    def __init__(
        self,
        make: Parameters,
        config: ModelConfig,
        style: Style,
        stream: StreamOf = input_stream,
        positions: nn.Module | None = None,
        only: Readout | None = None,
    ) -> None:
        """With `only`, as in a last layer, just the tokens that the head reads are computed."""
        super().__init__(make.prefix)
        self.first = _AttentionHalf(make, config, style, stream, positions, only)
        self.second = _FeedForwardHalf(make / "feed_forward", config, style, stream, only)
        self.decodes, self.encoder_only, self.remembers = (
            self.first.decodes,
            self.first.encoder_only,
            self.first.remembers,
        )

    def parts(self) -> list[Layer]:
        return [self.first, self.second]

    def entering(self, run: Pass) -> Stream:
        return self.first.entering(run)

    def forward(self, states: States, run: Pass) -> States:
        residual, x = self.first.attend(states, self.second.feed_forward, run)
        return self.second.replaced(states, self.second.feed(residual, x, run))

    def cost(self, work: Workload) -> Cost:
        first, second = self.first.cost(work), self.second.cost(work)
        return Cost(*map(operator.add, first._replace(output=0), second))


class _Half(Layer):
    def __init__(self, name: str, config: ModelConfig, style: Style, stream: StreamOf, only: Readout | None) -> None:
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
        make: Parameters,
        config: ModelConfig,
        style: Style,
        stream: StreamOf,
        positions: nn.Module | None,
        only: Readout | None,
    ) -> None:
        super().__init__(make.prefix, config, style, stream, only)
        self.positions = positions
        self.attention = Attention(make / "attention", config, style)
        self.cross_attention = Attention(make / "cross_attention", config, style) if self.decodes else None
        if config.memory:
            self.remembers[self.name] = (config.memory, config.width)

    def entering(self, run: Pass) -> Stream:
        return run.once(self.stream)

    def forward(self, states: States, run: Pass) -> States:
        return self.replaced(states, self.attend(states, None, run)[0])

    def attend(self, states: States, following: Sublayer | None, run: Pass) -> tuple[Tensor, Tensor]:
        """The residual stream, and the input of the sublayer that follows."""
        stream = self.entering(run)
        group, own, cross = run.tensor, self.attention, self.cross_attention
        residual = self.own(states)
        x = group.enter(own.input_from(residual, run), stream.tokens)
        remembered = self.remembers[self.name][0] if self.remembers and run.memory else 0
        content = self._content(x, stream, remembered, run)
        if self.only:
            whole = group.gather(residual, stream.tokens)
            stream, kept = run.once(picked, self.stream, self.only)
            x = x.index_select(0, kept)
            residual = group.scatter(whole.index_select(0, kept))
        q, k, v = own.project(x, content, stream.places.shape[0])
        document, rank, segment = run.once(_key_fields, self.stream, remembered)
        keys: tuple[Tensor, ...] = (k, v, document, rank)
        if run.cache and not self.encoder_only:
            keys = run.cache.extend(self.name, *keys)
        terms = self.positions(stream, segment, remembered, run) if self.positions else None
        places = stream.local_places(run)
        residual, x = own.join(own(q, stream, keys, terms, run), residual, cross or following, places, run)
        if not cross:
            return residual, x
        q = cross.query(group.enter(x, stream.tokens))
        update = cross(q, stream, self._encoder_keys(cross, states[0], run), None, run)
        return cross.join(update, residual, following, places, run)

    def _content(self, x: Tensor, stream: Stream, remembered: int, run: Pass) -> Tensor:
        """The tokens that are keys, after each row's memory."""
        if not remembered and stream.content == stream.places.shape[1]:
            return x
        content = x.view(*stream.places.shape, -1)[:, : stream.content]
        if not (remembered and run.memory):
            return content.flatten(0, 1)
        content = torch.cat((run.memory.recall(self.name, run.batch), content), 1).flatten(0, 1)
        run.memory.stage(self.name, run.batch, content.detach()[run.once(_newest, remembered, stream.content)])
        return content

    def _encoder_keys(self, attention: Attention, encoded: Tensor, run: Pass) -> tuple[Tensor, ...]:
        if run.cache and self.name in run.cache.encoded:
            return run.cache.encoded[self.name]
        source = run.once(input_stream)
        k, v = attention.keys_and_values(encoded, source.places.shape[0])
        keys = (k, v, source.document, torch.zeros_like(source.rank))
        if run.cache:
            run.cache.encoded[self.name] = keys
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
        self, make: Parameters, config: ModelConfig, style: Style, stream: StreamOf, only: Readout | None
    ) -> None:
        super().__init__(make.prefix, config, style, stream, only)
        self.feed_forward = FeedForward(make, config, style)

    def entering(self, run: Pass) -> Stream:
        return run.once(picked, self.stream, self.only)[0] if self.only else run.once(self.stream)

    def forward(self, states: States, run: Pass) -> States:
        residual = self.own(states)
        return self.replaced(states, self.feed(residual, self.feed_forward.input_from(residual, run), run))

    def feed(self, residual: Tensor, x: Tensor, run: Pass) -> Tensor:
        stream = self.entering(run)
        update = self.feed_forward(run.tensor.enter(x, stream.tokens), stream, run)
        return self.feed_forward.join(update, residual, None, stream.local_places(run), run)[0]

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


def _key_fields(run: Pass, stream_of: StreamOf, remembered: int) -> tuple[Tensor, Tensor, Tensor]:
    """Memory comes before everything, and is hidden where it predates the lane's last break."""
    stream = run.once(stream_of)
    document, rank, segment = (x[:, : stream.content] for x in (stream.document, stream.rank, stream.segment))
    if not remembered:
        return document.contiguous(), rank.contiguous(), segment.contiguous()
    age = torch.arange(remembered, 0, -1, device=rank.device)
    past = torch.where(age <= run.batch.history[:, None], 0, PADDING).int()
    return (
        torch.cat((past, document), 1),
        torch.cat((torch.full_like(past, -1), rank), 1),
        torch.cat((torch.zeros_like(past), segment), 1),
    )


def _newest(run: Pass, remembered: int, content: int) -> Tensor:
    """The matrix rows, among memory and content, that are the next step's memory."""
    device = run.batch.rows.device
    starts = torch.arange(len(run.batch), device=device) * (remembered + content) + run.batch.remember
    return starts[:, None] + torch.arange(remembered, device=device)
