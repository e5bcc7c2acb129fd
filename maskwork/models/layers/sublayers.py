"""Attention and the feed-forward network, and how their results are added to the residual."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.linear import ColumnParallelLinear, RowParallelLinear, project, project_into_tp_region
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.cache import KeyValues
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.rotary import Rotary, rotation_at
from maskwork.models.layers.token_meta import TokenMeta


class InitStds(NamedTuple):
    """The initial standard deviations of a block's weights, where they are not `model.init_std`."""

    query: float | None = None
    key_value: float | None = None
    output: float | None = None
    up: float | None = None
    down: float | None = None

    @classmethod
    def scaled_by_depth(cls, config: ModelConfig) -> "InitStds":
        """As in GPT-2: what writes to the residual starts smaller, so that the sum of all keeps its size."""
        std = config.init_std / (2 * config.layers) ** 0.5
        return cls(output=std, down=std)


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
    norm_bias: bool = True
    attention_norm: bool = True
    """Without it, a pre-norm block's attention reads the residual as it is."""
    qkv_bias: bool = False
    """Biases on queries, keys and values, even without `attention_bias`."""
    rotary: bool = False
    """Rotary positions, with `model.rope_base` and `model.rope_scaling`."""
    rope_base: float | None = None
    """A base of this block's own, in place of the model's."""
    qk_norm: bool = False
    """An RMSNorm on each head's queries and keys, before the rotation."""
    reach: int | None = None
    """The sliding window: a token sees no other whose position is further from its own than this."""
    score_dropout: bool = True
    """Dropout on attention's probabilities. torch's flash attention cannot draw our masks."""
    feed_forward_dropout: bool = True
    """Dropout on the feed-forward network's output."""


class Sublayer(nn.Module):
    """A residual branch with its norm. Its `forward` gives an update and a bias, which `add_residual` takes."""

    def __init__(
        self, params: ParamStore, config: ModelConfig, block: BlockConfig, normed: bool = True, drops: bool = True
    ) -> None:
        super().__init__()
        self.name, self.pre_norm, self.drops = params.prefix, block.pre_norm, drops
        self.norm = Norm(params / "norm", config, block.rms_norm, block.norm_bias) if normed else None

    def begin(self, residual: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """The residual, and this sublayer's input. Coming from one op, their gradients are summed in its kernel."""
        if self.norm and self.pre_norm:
            return self.norm.fused_add_norm(residual, None, None, None, ctx.tp)
        return residual, residual

    def add_residual(
        self,
        update: tuple[Tensor, Tensor | None],
        residual: Tensor,
        tokens: TokenMeta,
        following: "Sublayer | None",
        ctx: ForwardContext,
    ) -> tuple[Tensor, Tensor]:
        """The new residual, and the input of the sublayer that follows. Bias, dropout, sum and norm are one op."""
        drop = ctx.drop(self.name, tokens.local_dropout_ids(ctx)) if self.drops else None
        if self.norm and not self.pre_norm:
            _, normed = self.norm.fused_add_norm(*update, residual, drop, ctx.tp)
            return normed, normed
        if following and following.norm and following.pre_norm:
            return following.norm.fused_add_norm(*update, residual, drop, ctx.tp)
        total = ops.dropout_add(*update, residual, drop)
        return total, total


class Attention(Sublayer):
    """Multi-head attention, of which each tensor rank holds some of the heads.

    Heads may share key-value heads. If the ranks cannot share those out whole, each still computes an equal share of
    the keys' and values' channels, and takes the heads that it needs from all ranks' shares. So no weight has copies.
    """

    def __init__(self, params: ParamStore, config: ModelConfig, block: BlockConfig) -> None:
        super().__init__(params, config, block, normed=block.attention_norm)
        self.block, self.head_size, self.norm_eps = block, config.head_size, config.norm_eps
        self.scale = self.head_size**-0.5 if block.scaled else 1.0
        self.heads = config.heads // params.tp_size
        """On this rank."""
        self.kv_heads, self.group = config.kv_heads, config.heads // config.kv_heads
        """In the whole model, and the heads to each."""
        self.local_group = math.gcd(self.heads, self.group)
        """The heads to each of this rank's key-value heads, among which one may then come twice."""
        width, inner, kv_inner = config.width, config.heads * self.head_size, config.kv_heads * self.head_size
        stds, default, bias = block.stds, config.init_std, block.attention_bias or block.qkv_bias
        self.q_proj = ColumnParallelLinear(params / "query", width, inner, stds.query or default, bias)
        self.k_proj = ColumnParallelLinear(params / "key", width, kv_inner, stds.key_value or default, bias)
        self.v_proj = ColumnParallelLinear(params / "value", width, kv_inner, stds.key_value or default, bias)
        self.out_proj = RowParallelLinear(params / "output", inner, width, stds.output or default, block.attention_bias)
        self.q_norm, self.k_norm = (
            params.constant(f"{name}_norm.weight", self.head_size, value=1) if block.qk_norm else None
            for name in ("query", "key")
        )
        self.reconfigure(config)

    def reconfigure(self, config: ModelConfig) -> None:
        self.rotary = Rotary(self.block.rope_base or config.rope_base, config.rope_scaling)

    def qkv(self, x: Tensor, tokens: TokenMeta, ctx: ForwardContext) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values of the same tokens. `x` has not yet entered the tensor-parallel region."""
        q, k, v = project_into_tp_region(x, tokens.count, ctx.tp, self.q_proj, self.k_proj, self.v_proj)
        return q, *self._by_kv_head(k, v, ctx)

    def keys_and_values(self, key_states: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        k, v = project(key_states, self.k_proj, self.v_proj)
        return self._by_kv_head(k, v, ctx)

    def _by_kv_head(self, k: Tensor, v: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """The key-value heads that this rank's heads read, [rows, length, heads, size]."""
        shape = (len(ctx.batch), -1, self.heads // self.local_group, self.head_size)
        if self.local_group < self.group:
            shares = ctx.tp.share_channels(torch.stack((k, v)))
            heads = shares[:, :, : self.kv_heads * self.head_size].unflatten(2, (self.kv_heads, self.head_size))
            k, v = heads.index_select(2, ctx.cached(_own_kv_heads, self.heads, self.group, self.local_group))
        return k.view(shape), v.view(shape)

    def rotate(
        self, q: Tensor, query_position: Tensor, keys: KeyValues, ctx: ForwardContext
    ) -> tuple[Tensor, KeyValues]:
        """Apply the query-key norms and the rotary positions."""
        q_weight, k_weight = (None if gain is None else ctx.tp.sync_grad(gain) for gain in (self.q_norm, self.k_norm))
        q, k, v = ops.rotary(
            q.view(len(keys.k), -1, self.heads, self.head_size),
            keys.k,
            keys.v,
            ctx.cached(rotation_at, query_position, self.rotary, self.head_size),
            ctx.cached(rotation_at, keys.position, self.rotary, self.head_size),
            q_weight=q_weight,
            k_weight=k_weight,
            eps=self.norm_eps,
        )
        return q, keys._replace(k=k, v=v)

    def forward(
        self,
        q: Tensor,
        queries: TokenMeta,
        keys: KeyValues,
        ctx: ForwardContext,
        position_bias: ops.PositionBias = None,
        window: ops.Window | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        rows, num_keys, _, _ = keys.k.shape
        # The batch's pattern holds only where the inputs attend to themselves and to nothing else.
        plain = position_bias is None and not ctx.cache and not ctx.batch.decoder and queries.num_keys == num_keys
        visibility = ctx.cached(_visibility, queries.document, queries.rank, keys.document, keys.rank, plain, window)
        drop = None
        if self.block.score_dropout:
            drop = ctx.drop(f"{self.name}.scores", queries.dropout_ids, ctx.tp.rank * self.heads)
        q = q.view(rows, -1, self.heads, self.head_size)
        out = ops.attention(q, keys.k, keys.v, visibility, scale=self.scale, terms=position_bias, drop=drop)
        update: tuple[Tensor, Tensor | None] = self.out_proj(out.view(-1, self.heads * self.head_size), ctx.tp)
        return update


def _own_kv_heads(ctx: ForwardContext, heads: int, group: int, local_group: int) -> Tensor:
    """Which key-value head each run of `local_group` of this rank's heads reads."""
    first = ctx.tp.rank * heads
    return torch.arange(first, first + heads, local_group, device=ctx.batch.rows.device) // group


def _visibility(
    ctx: ForwardContext,
    document: Tensor,
    rank: Tensor,
    key_document: Tensor,
    key_rank: Tensor,
    plain: bool,
    window: ops.Window | None,
) -> ops.Visibility:
    """One object for all layers that are given these same tensors, as it keeps the kernels' tables."""
    # In decoding several beams may share a row of keys, and so count as one row of queries.
    document, rank = (x.reshape(len(key_rank), -1) for x in (document, rank))
    return ops.Visibility(document, rank, key_document, key_rank, ctx.batch.inputs.pattern if plain else None, window)


class FeedForward(Sublayer):
    """The MLP: `down_proj(activation(up_proj(x)))`, where a gated one multiplies the activation by `gate(x)`."""

    def __init__(self, params: ParamStore, config: ModelConfig, block: BlockConfig) -> None:
        super().__init__(params, config, block, drops=block.feed_forward_dropout)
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
