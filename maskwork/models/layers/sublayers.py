"""Attention and the feed-forward network, and how their results are added to the residual."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.linear import ColumnParallelLinear, RowParallelLinear, project, project_into_tp_region
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.cache import KeyValues
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.token_meta import TokenMeta


class InitStds(NamedTuple):
    """The initial standard deviations of a block's weights, where they are not `model.init_std`."""

    query: float | None = None
    key_value: float | None = None
    output: float | None = None
    up: float | None = None
    down: float | None = None


@dataclass(frozen=True)
class BlockConfig:
    """How a family's transformer block differs from BERT's."""

    pre_norm: bool = False
    """Normalise each sublayer's input, and not the sum after it."""
    rms_norm: bool = False
    attention_bias: bool = True
    feed_forward_bias: bool = True
    scaled: bool = True
    """Divide scores by the root of the head's size."""
    gated: bool = False
    """Multiply the feed-forward network's activation by a second projection, as in GEGLU and SwiGLU."""
    inner_dropout: bool = False
    """Dropout after that activation too."""
    causal: bool = False
    """Only for counting useful work; the objective decides who sees what."""
    stds: InitStds = field(default_factory=InitStds)


class Sublayer(nn.Module):
    """A residual branch with its norm. Its `forward` gives an update and a bias, which `add_residual` takes."""

    def __init__(self, params: ParamStore, config: ModelConfig, block: BlockConfig) -> None:
        super().__init__()
        self.name, self.pre_norm = params.prefix, block.pre_norm
        self.norm = Norm(params / "norm", config, block.rms_norm)

    def begin(self, residual: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """The residual, and this sublayer's input. Coming from one op, their gradients are summed in its kernel."""
        return self.norm.fused_add_norm(residual, None, None, None, ctx.tp) if self.pre_norm else (residual, residual)

    def add_residual(
        self,
        update: tuple[Tensor, Tensor | None],
        residual: Tensor,
        tokens: TokenMeta,
        following: "Sublayer | None",
        ctx: ForwardContext,
    ) -> tuple[Tensor, Tensor]:
        """The new residual, and the input of the sublayer that follows. Bias, dropout, sum and norm are one op."""
        drop = ctx.drop(self.name, tokens.local_dropout_ids(ctx))
        if not self.pre_norm:
            _, normed = self.norm.fused_add_norm(*update, residual, drop, ctx.tp)
            return normed, normed
        if following:
            return following.norm.fused_add_norm(*update, residual, drop, ctx.tp)
        total = ops.dropout_add(*update, residual, drop)
        return total, total


class Attention(Sublayer):
    """Multi-head attention, of which each tensor rank holds some of the heads."""

    def __init__(self, params: ParamStore, config: ModelConfig, block: BlockConfig) -> None:
        super().__init__(params, config, block)
        self.head_size = config.head_size
        self.scale = self.head_size**-0.5 if block.scaled else 1.0
        width, inner, bias = config.width, config.heads * self.head_size, block.attention_bias
        stds, default = block.stds, config.init_std
        self.q_proj = ColumnParallelLinear(params / "query", width, inner, stds.query or default, bias)
        self.k_proj = ColumnParallelLinear(params / "key", width, inner, stds.key_value or default, bias)
        self.v_proj = ColumnParallelLinear(params / "value", width, inner, stds.key_value or default, bias)
        self.out_proj = RowParallelLinear(params / "output", inner, width, stds.output or default, bias)

    def qkv(self, x: Tensor, tokens: TokenMeta, ctx: ForwardContext) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values of the same tokens. `x` has not yet entered the tensor-parallel region."""
        q, k, v = project_into_tp_region(x, tokens.count, ctx.tp, self.q_proj, self.k_proj, self.v_proj)
        return q, self._by_head(k, len(ctx.batch)), self._by_head(v, len(ctx.batch))

    def keys_and_values(self, key_states: Tensor, rows: int) -> tuple[Tensor, Tensor]:
        k, v = project(key_states, self.k_proj, self.v_proj)
        return self._by_head(k, rows), self._by_head(v, rows)

    def _by_head(self, x: Tensor, rows: int) -> Tensor:
        return x.view(rows, -1, x.shape[1] // self.head_size, self.head_size)

    def forward(
        self, q: Tensor, queries: TokenMeta, keys: KeyValues, position_bias: ops.PositionBias, ctx: ForwardContext
    ) -> tuple[Tensor, Tensor | None]:
        rows, num_keys, heads, _ = keys.k.shape
        # The batch's pattern holds only where the inputs attend to themselves and to nothing else.
        plain = position_bias is None and not ctx.cache and not ctx.batch.decoder and queries.num_keys == num_keys
        visibility = ctx.cached(_visibility, queries.document, queries.rank, keys.document, keys.rank, plain)
        drop = ctx.drop(f"{self.name}.scores", queries.dropout_ids, ctx.tp.rank * heads)
        out = ops.attention(
            self._by_head(q, rows), keys.k, keys.v, visibility, scale=self.scale, terms=position_bias, drop=drop
        )
        update: tuple[Tensor, Tensor | None] = self.out_proj(out.view(q.shape), ctx.tp)
        return update


def _visibility(
    ctx: ForwardContext, document: Tensor, rank: Tensor, key_document: Tensor, key_rank: Tensor, plain: bool
) -> ops.Visibility:
    """One object for all layers that are given these same tensors, as it keeps the kernels' tables."""
    # In decoding several beams may share a row of keys, and so count as one row of queries.
    document, rank = (x.reshape(len(key_rank), -1) for x in (document, rank))
    return ops.Visibility(document, rank, key_document, key_rank, ctx.batch.inputs.pattern if plain else None)


class FeedForward(Sublayer):
    """The MLP: `down_proj(activation(up_proj(x)))`, where a gated one multiplies the activation by `gate(x)`."""

    def __init__(self, params: ParamStore, config: ModelConfig, block: BlockConfig) -> None:
        super().__init__(params, config, block)
        self.activation, self.inner_dropout = config.activation, block.inner_dropout
        width, inner, bias = config.width, config.ffn, block.feed_forward_bias
        up_std, down_std = block.stds.up or config.init_std, block.stds.down or config.init_std
        self.up_proj = ColumnParallelLinear(params / "expand", width, inner, up_std, bias)
        self.gate = ColumnParallelLinear(params / "gate", width, inner, up_std, bias=False) if block.gated else None
        self.down_proj = RowParallelLinear(params / "contract", inner, width, down_std, bias)

    def forward(self, x: Tensor, tokens: TokenMeta, ctx: ForwardContext) -> tuple[Tensor, Tensor | None]:
        layers = (self.up_proj, self.gate) if self.gate else (self.up_proj,)
        up, *gate = project_into_tp_region(x, tokens.count, ctx.tp, *layers, bias=False)
        drop = None
        if self.inner_dropout:
            drop = ctx.drop(f"{self.name}.inner", tokens.dropout_ids.flatten(), ctx.tp.rank * up.shape[1])
        inner = ops.activation(up, self.up_proj.bias, self.activation, gate=gate[0] if gate else None, drop=drop)
        update: tuple[Tensor, Tensor | None] = self.down_proj(inner, ctx.tp)
        return update
