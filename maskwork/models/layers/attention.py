"""Multi-head attention, from three parts: its projections, a source of keys, and position schemes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from maskwork import ops
from maskwork.batch import PADDING
from maskwork.config import ModelConfig
from maskwork.model_parallel.linear import ColumnParallelLinear, RowParallelLinear, project, project_into_tp_region
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.cache import KeyValueCache, KeyValues
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import States
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.positions import Operands, PositionScheme
from maskwork.models.layers.stack import Stack
from maskwork.models.layers.sublayer import Branch
from maskwork.models.layers.token_meta import input_tokens


class Projections(nn.Module):
    """Attention's four matrices, of which each tensor rank holds some of the heads.

    Heads may share key-value heads. If the ranks cannot share those out whole, each still computes an equal share of
    the keys' and values' channels, and takes the heads that it needs from all ranks' shares. So no weight has copies.
    """

    def __init__(
        self,
        params: ParamStore,
        config: ModelConfig,
        *,
        qkv_bias: bool = True,
        output_bias: bool = True,
        query_std: float | None = None,
        key_value_std: float | None = None,
        output_std: float | None = None,
    ) -> None:
        super().__init__()
        self.width, self.head_size = config.width, config.head_dim
        self.heads, self.kv_heads = config.heads, config.kv_head_count
        self.group = self.heads // self.kv_heads
        """The heads to each key-value head."""
        self.local_heads = self.heads // params.tp_size
        self.local_group = math.gcd(self.local_heads, self.group)
        """The heads to each of this rank's key-value heads, among which one may then come twice."""
        width, inner, kv_inner, std = (
            self.width,
            self.heads * self.head_size,
            self.kv_heads * self.head_size,
            config.weight_std,
        )
        self.q_proj = ColumnParallelLinear(params / "query", width, inner, query_std or std, qkv_bias)
        self.k_proj = ColumnParallelLinear(params / "key", width, kv_inner, key_value_std or std, qkv_bias)
        self.v_proj = ColumnParallelLinear(params / "value", width, kv_inner, key_value_std or std, qkv_bias)
        self.out_proj = RowParallelLinear(params / "output", inner, width, output_std or std, output_bias)

    def qkv(self, x: Tensor, num_tokens: int, ctx: ForwardContext) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values of the same tokens. `x` has not yet entered the tensor-parallel region."""
        q, k, v = project_into_tp_region(x, num_tokens, ctx.tp, self.q_proj, self.k_proj, self.v_proj)
        return q, *self._by_kv_head(k, v, ctx)

    def keys_and_values(self, x: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        k, v = project(x, self.k_proj, self.v_proj)
        return self._by_kv_head(k, v, ctx)

    def by_head(self, q: Tensor, rows: int) -> Tensor:
        return q.view(rows, -1, self.local_heads, self.head_size)

    def _by_kv_head(self, k: Tensor, v: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """The key-value heads that this rank's heads read, [rows, length, heads, size]."""
        shape = (len(ctx.batch), -1, self.local_heads // self.local_group, self.head_size)
        if self.local_group < self.group:
            shares = ctx.tp.share_channels(torch.stack((k, v)))
            heads = shares[:, :, : self.kv_heads * self.head_size].unflatten(2, (self.kv_heads, self.head_size))
            k, v = heads.index_select(2, ctx.cached(_own_kv_heads, self.local_heads, self.group, self.local_group))
        return k.view(shape), v.view(shape)

    def cost(self, incoming: int, queries: int, keys: int) -> Cost:
        """Of the `incoming` tokens, `queries` attend."""
        # A query has two vectors, q and the output, and so has a key, k and v. Each passes one projection.
        channels = 2 * (queries * self.heads + keys * self.kv_heads) * self.head_size
        return Cost(
            flops=2 * channels * self.width,
            by_channel=channels,
            gathered=incoming * self.width,  # the projections' input
            exchanged=(incoming + queries) * self.width,  # the input's gradient, and the output
        )


def _own_kv_heads(ctx: ForwardContext, heads: int, group: int, local_group: int) -> Tensor:
    """Which key-value head each run of `local_group` of this rank's heads reads."""
    first = ctx.tp.rank * heads
    return torch.arange(first, first + heads, local_group, device=ctx.batch.rows.device) // group


class KeySource:
    """Which tokens attention attends to. `name` is its entry in the decoding cache, and in the lanes' memory."""

    memory_length = 0

    def __init__(self, name: str) -> None:
        self.name = name

    def operands(self, x: Tensor, attention: "Attention", states: States, ctx: ForwardContext) -> Operands:
        """The queries from the sublayer's input `x`, and the keys and values."""
        raise NotImplementedError

    def with_cached(self, keys: KeyValues, stack: Stack, cache: KeyValueCache) -> KeyValues:
        """In decoding, all the keys so far."""
        raise NotImplementedError

    def count(self, stack: Stack, work: Workload) -> int:
        """The keys of a typical row."""
        raise NotImplementedError


class OwnKeys(KeySource):
    """Self-attention: the row's own tokens, less any that only ask, such as XLNet's query stream."""

    def operands(self, x: Tensor, attention: "Attention", states: States, ctx: ForwardContext) -> Operands:
        projections, stack, kept = attention.projections, attention.stack, attention.kept
        tokens, remembered = stack.tokens(ctx), self.memory_length if ctx.memory else 0
        if kept is stack and not remembered and tokens.num_keys == tokens.shape[1]:
            q, k, v = projections.qkv(x, tokens.count, ctx)
        else:  # The queries and the keys are other tokens, and cannot share a product.
            x = ctx.tp.copy_to_tp_region(x, tokens.count)
            k, v = projections.keys_and_values(self._key_states(x, stack, ctx), ctx)
            q = projections.q_proj(kept.select(x, ctx))
        document, rank, segment = ctx.cached(_key_meta, stack, remembered)
        keys = KeyValues(k, v, document, rank, stack.positions(ctx))
        return Operands(projections.by_head(q, len(k)), kept, keys, segment, remembered)

    def _key_states(self, x: Tensor, stack: Stack, ctx: ForwardContext) -> Tensor:
        tokens = stack.tokens(ctx)
        return (
            x
            if tokens.num_keys == tokens.shape[1]
            else x.unflatten(0, tokens.shape)[:, : tokens.num_keys].flatten(0, 1)
        )

    def with_cached(self, keys: KeyValues, stack: Stack, cache: KeyValueCache) -> KeyValues:
        return keys if stack.encoder_only else cache.extend(self.name, keys)

    def count(self, stack: Stack, work: Workload) -> int:
        return stack.lengths(work).keys + self.memory_length


class RememberedKeys(OwnKeys):
    """Transformer-XL's memory, and then the row's own tokens. The newest of them all become the next step's memory."""

    def __init__(self, name: str, memory_length: int) -> None:
        super().__init__(name)
        self.memory_length = memory_length

    def _key_states(self, x: Tensor, stack: Stack, ctx: ForwardContext) -> Tensor:
        if not ctx.memory:
            return super()._key_states(x, stack, ctx)
        tokens = stack.tokens(ctx)
        own = x.unflatten(0, tokens.shape)[:, : tokens.num_keys]
        states = torch.cat((ctx.memory.recall(self.name, ctx.batch), own), 1).flatten(0, 1)
        newest = ctx.cached(_next_memory_rows, self.memory_length, tokens.num_keys)
        ctx.memory.set_pending(self.name, ctx.batch, states.detach()[newest])
        return states


def _key_meta(ctx: ForwardContext, stack: Stack, memory_length: int) -> tuple[Tensor, Tensor, Tensor]:
    """The document, rank and segment of each key, memory included."""
    tokens = stack.tokens(ctx)
    document, rank, segment = (x[:, : tokens.num_keys] for x in (tokens.document, tokens.rank, tokens.segment))
    if not memory_length:
        return document.contiguous(), rank.contiguous(), segment.contiguous()
    # Memory ranks before every token, and is hidden where it predates the lane's last break.
    age = torch.arange(memory_length, 0, -1, device=rank.device)
    memory_document = torch.where(age <= ctx.batch.history[:, None], 0, PADDING).int()
    return (
        torch.cat((memory_document, document), 1),
        torch.cat((torch.full_like(memory_document, -1), rank), 1),
        torch.cat((torch.zeros_like(memory_document), segment), 1),
    )


def _next_memory_rows(ctx: ForwardContext, memory_length: int, num_keys: int) -> Tensor:
    """The rows of the key states that are the next step's memory: a row's memory, moved on by `batch.remember`."""
    device = ctx.batch.rows.device
    starts = torch.arange(len(ctx.batch), device=device) * (memory_length + num_keys) + ctx.batch.remember
    return starts[:, None] + torch.arange(memory_length, device=device)


class EncoderKeys(KeySource):
    """Cross-attention: the encoder's output, which decoding projects only once."""

    def operands(self, x: Tensor, attention: "Attention", states: States, ctx: ForwardContext) -> Operands:
        projections, source = attention.projections, ctx.batch.inputs
        (q,) = project_into_tp_region(x, attention.stack.tokens(ctx).count, ctx.tp, projections.q_proj)
        keys = ctx.cache.cross_attention.get(self.name) if ctx.cache else None
        if keys is None:
            k, v = projections.keys_and_values(states.hidden, ctx)
            keys = KeyValues(k, v, ctx.cached(input_tokens).document, ctx.cached(_source_ranks), source.position)
        return Operands(projections.by_head(q, len(keys.k)), attention.stack, keys, source.segment)

    def with_cached(self, keys: KeyValues, stack: Stack, cache: KeyValueCache) -> KeyValues:
        cache.cross_attention[self.name] = keys
        return keys

    def count(self, stack: Stack, work: Workload) -> int:
        return work.length


def _source_ranks(ctx: ForwardContext) -> Tensor:
    """The lowest rank, with which cross-attention sees every token of the source."""
    return torch.zeros_like(ctx.cached(input_tokens).rank)


class Attention(Branch):
    """Multi-head attention. The objective decides who sees what, and `causal` serves only to count useful work.

    With a `window_radius`, a token sees no other whose position is further than that from its own.
    """

    def __init__(
        self,
        params: ParamStore,
        stack: Stack,
        projections: Projections,
        keys: KeySource,
        positions: Sequence[PositionScheme] = (),
        *,
        kept: Stack | None = None,
        window_radius: int | None = None,
        scale: float,
        score_dropout: bool = True,
        causal: bool = False,
    ) -> None:
        super().__init__(params, stack, kept)
        self.positions, self.projections, self.keys = nn.ModuleList(positions), projections, keys
        self.schemes = tuple(positions)
        self.window_radius, self.score_dropout, self.causal = window_radius, score_dropout, causal
        self.scale = scale
        if keys.memory_length:
            self.memory_shapes[keys.name] = (keys.memory_length, projections.width)

    def reconfigure(self, config: ModelConfig) -> None:
        for scheme in self.schemes:
            scheme.reconfigure(config)

    def forward(self, x: Tensor, states: States, ctx: ForwardContext) -> tuple[Tensor, Tensor | None]:
        operands = self.keys.operands(x, self, states, ctx)
        for scheme in self.schemes:
            operands = scheme(operands, ctx)
        keys = self.keys.with_cached(operands.keys, self.stack, ctx.cache) if ctx.cache else operands.keys
        drop = None
        if self.score_dropout:
            first_head = ctx.tp.rank * self.projections.local_heads
            drop = ctx.drop(f"{self.name}.scores", self.kept.tokens(ctx).dropout_ids, first_head)
        visibility = self._visibility(keys, operands.terms is None, ctx)
        out = ops.attention(
            operands.q,
            keys.k,
            keys.v,
            visibility,
            scale=self.scale * operands.sharpness,
            terms=operands.terms,
            drop=drop,
            rotations=operands.rotations,
        )
        update: tuple[Tensor, Tensor | None] = self.projections.out_proj(
            out.view(-1, out.shape[2] * out.shape[3]), ctx.tp
        )
        return update

    def last_weight(self) -> Tensor:
        return self.projections.out_proj.weight

    def _visibility(self, keys: KeyValues, without_terms: bool, ctx: ForwardContext) -> ops.Visibility:
        queries, window = self.kept.tokens(ctx), None
        if self.window_radius is not None:
            window = ctx.cached(_window, self.window_radius, self.kept.positions(ctx), keys.position)
        # The batch's pattern holds only where the inputs attend to themselves and to nothing else.
        plain = without_terms and not ctx.cache and not ctx.batch.decoder and queries.num_keys == keys.k.shape[1]
        return ctx.cached(_visibility, queries.document, queries.rank, keys.document, keys.rank, plain, window)

    def cost(self, work: Workload) -> Cost:
        incoming, queries = self.stack.lengths(work).tokens, self.kept.lengths(work).tokens
        projections, keys = self.projections, self.keys.count(self.stack, work)
        scores = queries * self._keys_seen(keys * work.visible_share)
        # Each score takes two products: q with k, and itself with v.
        flops = 4 * scores * projections.heads * projections.head_size
        cost = projections.cost(incoming, queries, keys).then(Cost(flops=flops, attention_flops=flops))
        for scheme in self.schemes:
            cost = cost.then(scheme.cost(queries, keys, self.keys.memory_length, scores))
        return cost

    def _keys_seen(self, keys: float) -> float:
        """How many of its document's keys the average query sees."""
        # The window hides a triangle of scores on each side.
        hidden = 0 if self.window_radius is None else max(0, keys - 1 - self.window_radius)
        seen = keys - hidden * (hidden + 1) / max(1, keys)
        return seen / 2 if self.causal else seen

    def op_shapes(self, shapes: ops.OpShapes) -> ops.OpShapes:
        projections = self.projections
        terms = next((scheme.terms for scheme in self.schemes if scheme.terms != "none"), "none")
        shapes = replace(
            shapes,
            attends=True,
            heads=projections.local_heads,
            head_size=projections.head_size,
            group=projections.local_group,
            qkv_bias=projections.q_proj.bias is not None,
            attention_bias=projections.out_proj.bias is not None,
            score_dropout=self.score_dropout,
            causal=shapes.causal or self.causal,
            memory=max(shapes.memory, self.keys.memory_length),
            position_terms=(*shapes.position_terms, terms),
            windows=(*shapes.windows, self.window_radius),
        )
        for scheme in self.schemes:
            shapes = scheme.op_shapes(shapes)
        return shapes


def _window(ctx: ForwardContext, radius: int, query_position: Tensor, key_position: Tensor) -> ops.Window:
    return ops.Window(radius, query_position, key_position)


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
