"""Attention and the feed-forward network, and how their results join the residual stream."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Linear, Norm, project
from maskwork.models.layers.token_meta import TokenMeta


@dataclass(frozen=True)
class BlockConfig:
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
        self, params: ParamStore, config: ModelConfig, name: str, inputs: int, outputs: int, bias: bool, split: int
    ) -> Linear:
        return Linear(params / name, inputs, outputs, self.stds.get(name, config.init_std), bias, split)


class Sublayer(nn.Module):
    output: Linear
    norm: Norm

    def __init__(self, name: str, style: BlockConfig) -> None:
        super().__init__()
        self.name, self.pre_norm = name, style.pre_norm

    def input_from(self, residual: Tensor, ctx: ForwardContext) -> Tensor:
        return self.norm(residual, ctx) if self.pre_norm else residual

    def join(
        self, update: Tensor, residual: Tensor, following: "Sublayer | None", places: Tensor, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        """The residual stream with this sublayer's result, and the input of the one that follows."""
        update = ctx.tp.reduce_from_tp_region(update)
        drop = ctx.drop(self.name, places)
        bias = None if self.output.bias is None else ctx.tp.sync_grad_in_sp(self.output.bias)
        if not self.pre_norm:
            _, normed = self.norm.of_sum(update, bias, residual, drop, ctx)
            return normed, normed
        if following:
            return following.norm.of_sum(update, bias, residual, drop, ctx)
        total = ops.dropout_add(update, bias, residual, drop)
        return total, total


class Attention(Sublayer):
    def __init__(self, params: ParamStore, config: ModelConfig, style: BlockConfig) -> None:
        super().__init__(params.prefix, style)
        self.size = config.size_of_head
        self.scale = self.size**-0.5 if style.scaled else 1.0
        inner = config.heads * self.size
        self.query, self.key, self.value = (
            style.linear(params, config, name, config.width, inner, style.attention_bias, split=0)
            for name in ("query", "key", "value")
        )
        self.output = style.linear(params, config, "output", inner, config.width, style.attention_bias, split=1)
        self.norm = Norm(params / "norm", config, style.rms_norm)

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

    def forward(
        self, q: Tensor, queries: TokenMeta, keys: tuple[Tensor, ...], terms: ops.PositionBias, ctx: ForwardContext
    ) -> Tensor:
        """This rank's part of the output, without its bias. In decoding, several beams may share a row of keys."""
        k, v, key_document, key_rank = keys
        rows, _, heads, _ = k.shape
        document = queries.document.reshape(rows, -1)
        rank = queries.rank.reshape(rows, -1)
        plain = terms is None and not ctx.cache and not ctx.batch.decoder and queries.content == k.shape[1]
        visibility = ops.Visibility(document, rank, key_document, key_rank, ctx.batch.inputs.pattern if plain else None)
        drop = ctx.drop(f"{self.name}.scores", queries.places, ctx.tp.index * heads)
        mixed = ops.attention(self._by_head(q, rows), k, v, visibility, scale=self.scale, terms=terms, drop=drop)
        return self.output.product(mixed.view(q.shape))


class FeedForward(Sublayer):
    def __init__(self, params: ParamStore, config: ModelConfig, style: BlockConfig) -> None:
        super().__init__(params.prefix, style)
        self.activation = str(config.activation)
        self.inner_dropout = style.inner_dropout
        self.expand = style.linear(params, config, "expand", config.width, config.ffn, style.feed_forward_bias, split=0)
        self.gate = (
            Linear(params / "gate", config.width, config.ffn, style.stds["expand"], False, split=0)
            if style.gated
            else None
        )
        self.output = style.linear(
            params, config, "contract", config.ffn, config.width, style.feed_forward_bias, split=1
        )
        self.norm = Norm(params / "norm", config, style.rms_norm)

    def forward(self, x: Tensor, stream: TokenMeta, ctx: ForwardContext) -> Tensor:
        inner = self.expand.product(x)
        drop = (
            ctx.drop(f"{self.name}.inner", stream.places.flatten(), ctx.tp.index * inner.shape[1])
            if self.inner_dropout
            else None
        )
        gate = self.gate(x) if self.gate else None
        return self.output.product(ops.activation(inner, self.expand.bias, self.activation, gate=gate, drop=drop))
