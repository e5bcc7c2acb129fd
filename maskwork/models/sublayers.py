"""Attention and the feed-forward network, and how their results join the residual stream."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.parameters import Parameters
from maskwork.models.forward_pass import Pass
from maskwork.models.layers import Linear, Norm, project
from maskwork.models.streams import Stream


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


class Sublayer(nn.Module):
    output: Linear
    norm: Norm

    def __init__(self, name: str, style: Style) -> None:
        super().__init__()
        self.name, self.pre_norm = name, style.pre_norm

    def input_from(self, residual: Tensor, run: Pass) -> Tensor:
        return self.norm(residual, run) if self.pre_norm else residual

    def join(
        self, update: Tensor, residual: Tensor, following: "Sublayer | None", places: Tensor, run: Pass
    ) -> tuple[Tensor, Tensor]:
        """The residual stream with this sublayer's result, and the input of the one that follows."""
        update = run.tensor.leave(update)
        drop = run.drop(self.name, places)
        bias = None if self.output.bias is None else run.tensor.replicated(self.output.bias)
        if not self.pre_norm:
            _, normed = self.norm.of_sum(update, bias, residual, drop, run)
            return normed, normed
        if following:
            return following.norm.of_sum(update, bias, residual, drop, run)
        total = ops.dropout_add(update, bias, residual, drop)
        return total, total


class Attention(Sublayer):
    def __init__(self, make: Parameters, config: ModelConfig, style: Style) -> None:
        super().__init__(make.prefix, style)
        self.size = config.size_of_head
        self.scale = self.size**-0.5 if style.scaled else 1.0
        inner = config.heads * self.size
        self.query, self.key, self.value = (
            style.linear(make, config, name, config.width, inner, style.attention_bias, split=0)
            for name in ("query", "key", "value")
        )
        self.output = style.linear(make, config, "output", inner, config.width, style.attention_bias, split=1)
        self.norm = Norm(make / "norm", config, style.rms_norm)

    def project(self, asking: Tensor, content: Tensor, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, of matrices [rows * length, width]."""
        if asking is not content:
            return self.query(asking), *self.keys_and_values(content, rows)
        q, k, v = project(content, self.query, self.key, self.value)
        return q, self._by_head(k, rows), self._by_head(v, rows)

    def keys_and_values(self, content: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        k, v = project(content, self.key, self.value)
        return self._by_head(k, rows), self._by_head(v, rows)

    def _by_head(self, x: Tensor, rows: int) -> Tensor:
        return x.view(rows, -1, x.shape[1] // self.size, self.size)

    def forward(self, q: Tensor, queries: Stream, keys: tuple[Tensor, ...], terms: ops.Terms, run: Pass) -> Tensor:
        """This rank's part of the output, without its bias. In decoding, several beams may share a row of keys."""
        k, v, key_document, key_rank = keys
        rows, _, heads, _ = k.shape
        document = queries.document.reshape(rows, -1)
        rank = queries.rank.reshape(rows, -1)
        plain = terms is None and not run.cache and not run.batch.decoder and queries.content == k.shape[1]
        visibility = ops.Visibility(document, rank, key_document, key_rank, run.batch.inputs.pattern if plain else None)
        drop = run.drop(f"{self.name}.scores", queries.places, run.tensor.index * heads)
        mixed = ops.attention(self._by_head(q, rows), k, v, visibility, scale=self.scale, terms=terms, drop=drop)
        return self.output.product(mixed.view(q.shape))


class FeedForward(Sublayer):
    def __init__(self, make: Parameters, config: ModelConfig, style: Style) -> None:
        super().__init__(make.prefix, style)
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
