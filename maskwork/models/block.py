"""The one transformer block. Norm placement, activation, positions, memory and cross-attention are settings."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from maskwork import ops
from maskwork.batch import PADDING
from maskwork.config import ModelConfig
from maskwork.model_parallel.parameters import Parameters
from maskwork.models.forward_pass import Pass
from maskwork.models.layers import Cost, Layer, Linear, Norm, Workload
from maskwork.models.streams import Readout, States, Stream, StreamOf, decoder_stream, input_stream, picked, two_streams


@dataclass(frozen=True)
class Style:
    pre_norm: bool = False
    rms_norm: bool = False
    attention_bias: bool = True
    feed_forward_bias: bool = True
    scaled: bool = True
    """Divide scores by the root of the head's size."""
    gated: bool = False
    inner_dropout: bool = False
    causal: bool = False
    """Only for counting useful work; the objective decides who sees what."""
    stds: dict[str, float] = field(default_factory=dict)
    """Initial standard deviations of query, key, value, output, expand and contract, where not `init_std`."""

    def linear(
        self, make: Parameters, config: ModelConfig, name: str, inputs: int, outputs: int, bias: bool, split: int
    ) -> Linear:
        return Linear(make / name, inputs, outputs, self.stds.get(name, config.init_std), bias, split)


class Attention(nn.Module):
    def __init__(self, make: Parameters, config: ModelConfig, style: Style) -> None:
        super().__init__()
        self.name, self.size = make.prefix, config.size_of_head
        self.scale = self.size**-0.5 if style.scaled else 1.0
        inner = config.heads * self.size
        self.query, self.key, self.value = (
            style.linear(make, config, name, config.width, inner, style.attention_bias, split=0)
            for name in ("query", "key", "value")
        )
        self.output = style.linear(make, config, "output", inner, config.width, style.attention_bias, split=1)
        self.norm = Norm(make / "norm", config, style.rms_norm)

    def keys_and_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.key(x).unflatten(2, (-1, self.size)), self.value(x).unflatten(2, (-1, self.size))

    def forward(self, x: Tensor, queries: Stream, keys: tuple[Tensor, ...], terms: ops.Terms, run: Pass) -> Tensor:
        """This rank's part of the output, without its bias. In decoding, several beams may share a row of keys."""
        k, v, key_document, key_rank = keys
        rows, heads = len(k), k.shape[2]
        document = queries.document.reshape(rows, -1)
        rank = queries.rank.reshape(rows, -1)
        plain = terms is None and not run.cache and not run.batch.decoder and queries.content == k.shape[1]
        visibility = ops.Visibility(document, rank, key_document, key_rank, run.batch.inputs.pattern if plain else None)
        drop = run.drop(f"{self.name}.scores", queries.places, run.tensor.index * heads)
        q = self.query(x).view(rows, -1, heads, self.size)
        mixed = ops.attention(q, k, v, visibility, scale=self.scale, terms=terms, drop=drop)
        return self.output.product(mixed.view(len(x), -1))


class FeedForward(nn.Module):
    def __init__(self, make: Parameters, config: ModelConfig, style: Style) -> None:
        super().__init__()
        self.name = make.prefix
        self.activation = str(config.activation)
        self.inner_dropout = style.inner_dropout
        self.expand = style.linear(make, config, "expand", config.width, config.ffn, style.feed_forward_bias, split=0)
        self.gate = (
            Linear(make / "gate", config.width, config.ffn, style.stds["expand"], False, split=0)
            if style.gated
            else None
        )
        self.output = style.linear(make, config, "contract", config.ffn, config.width, style.feed_forward_bias, split=1)
        self.norm = Norm(make / "norm", config, style.rms_norm)

    def forward(self, x: Tensor, stream: Stream, run: Pass) -> Tensor:
        inner = self.expand.product(x)
        drop = (
            run.drop(f"{self.name}.inner", stream.places.flatten(), run.tensor.index * inner.shape[1])
            if self.inner_dropout
            else None
        )
        gate = self.gate(x) if self.gate else None
        return self.output.product(ops.activation(inner, self.expand.bias, self.activation, gate=gate, drop=drop))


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
        self.config, self.style, self.stream = config, style, stream
        self.positions, self.only = positions, only
        self.decodes = stream is decoder_stream
        self.encoder_only = config.family == "t5" and not self.decodes
        self.attention = Attention(make / "attention", config, style)
        self.cross_attention = Attention(make / "cross_attention", config, style) if self.decodes else None
        self.feed_forward = FeedForward(make / "feed_forward", config, style)
        if config.memory:
            self.remembers[self.name] = (config.memory, config.width)

    def forward(self, states: States, run: Pass) -> States:
        slot = int(self.decodes)
        stream = run.once(self.stream)
        group = run.tensor
        residual = states[slot]
        x = group.enter(self.attention.norm(residual, run) if self.style.pre_norm else residual, stream.tokens)
        keys, key_segment, remembered = self._own_keys(x, stream, run)
        if self.only:
            whole = group.gather(residual, stream.tokens)
            stream, kept = run.once(picked, self.stream, self.only)
            x = x.index_select(0, kept)
            residual = group.scatter(whole.index_select(0, kept))
        terms = self.positions(stream, key_segment, remembered, run) if self.positions else None
        update = self.attention(x, stream, keys, terms, run)
        latest = self.attention
        places = stream.local_places(run)
        if self.cross_attention:
            residual, x = self._add(update, latest, self.cross_attention, residual, places, run)
            keys = self._encoder_keys(self.cross_attention, states[0], run)
            update = self.cross_attention(group.enter(x, stream.tokens), stream, keys, None, run)
            latest = self.cross_attention
        residual, x = self._add(update, latest, self.feed_forward, residual, places, run)
        update = self.feed_forward(group.enter(x, stream.tokens), stream, run)
        return (
            *states[:slot],
            self._add(update, self.feed_forward, None, residual, places, run)[0],
            *states[slot + 1 :],
        )

    def _add(
        self,
        update: Tensor,
        made_by: Attention | FeedForward,
        following: Attention | FeedForward | None,
        residual: Tensor,
        places: Tensor,
        run: Pass,
    ) -> tuple[Tensor, Tensor]:
        """The residual stream after a sublayer, and the next sublayer's input."""
        update = run.tensor.leave(update)
        drop = run.drop(made_by.name, places)
        bias = None if made_by.output.bias is None else run.tensor.replicated(made_by.output.bias)
        if not self.style.pre_norm:
            _, normed = made_by.norm.of_sum(update, bias, residual, drop, run)
            return normed, normed
        if following:
            return following.norm.of_sum(update, bias, residual, drop, run)
        total = ops.dropout_add(update, bias, residual, drop)
        return total, total

    def _own_keys(self, x: Tensor, stream: Stream, run: Pass) -> tuple[tuple[Tensor, ...], Tensor, int]:
        """Keys, values, documents and ranks; the keys' segments; and how many of them are memory."""
        content = x.view(*stream.places.shape, -1)[:, : stream.content]
        remembered = self.remembers[self.name][0] if self.remembers and run.memory else 0
        if remembered and run.memory:
            content = torch.cat((run.memory.recall(self.name, run.batch), content), 1)
            run.memory.stage(
                self.name, run.batch, content.detach().flatten(0, 1)[run.once(_newest, remembered, stream.content)]
            )
        document, rank, segment = run.once(_key_fields, self.stream, remembered)
        keys = (*self.attention.keys_and_values(content), document, rank)
        return (
            run.cache.extend(self.name, *keys) if run.cache and not self.encoder_only else keys,
            segment,
            remembered,
        )

    def _encoder_keys(self, attention: Attention, encoded: Tensor, run: Pass) -> tuple[Tensor, ...]:
        if run.cache and self.name in run.cache.encoded:
            return run.cache.encoded[self.name]
        source = run.once(input_stream)
        states = encoded.view(*source.places.shape, -1)
        keys = (*attention.keys_and_values(states), source.document, torch.zeros_like(source.rank))
        if run.cache:
            run.cache.encoded[self.name] = keys
        return keys

    def cost(self, work: Workload) -> Cost:
        width, ffn = self.config.width, self.config.ffn
        inner = self.config.heads * self.config.size_of_head
        content = work.targets if self.decodes else work.length
        entering = content + work.targets * (self.stream is two_streams)
        queries = work.targets if self.only else entering
        keys = content + (self.config.memory or 0)
        relative = self.config.family == "xlnet"
        crossed = work.length * self.decodes
        gates = int(self.style.gated)
        projected = 2 * (queries * (1 + self.decodes) + keys + crossed) + relative * (keys + content)
        pairs = queries * (keys * (0.5 if self.style.causal else 1) + crossed)
        sublayers = 2 + self.decodes
        return Cost(
            flops=2
            * (projected * width * inner + (2 + relative) * pairs * inner + (2 + gates) * queries * width * ffn),
            by_token=sublayers * queries * width,
            by_channel=projected * inner + (2 + gates) * queries * ffn,
            gathered=(entering + (sublayers - 1) * queries + relative * keys) * width,
            output=(queries + (work.length if self.decodes else work.targets * self.encoder_only)) * width,
            exchanged=(entering + (2 * sublayers - 1) * queries) * width,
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
