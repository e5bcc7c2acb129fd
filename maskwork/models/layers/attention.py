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

    def by_head(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (-1, self.head_size))

    def _by_kv_head(self, k: Tensor, v: Tensor, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """The key-value heads that this tensor rank's heads read. One that two context peers read comes twice."""
        _, group = ctx.cp.heads_and_group(self.local_heads, self.local_group)
        if self.local_group < self.group:
            shares = ctx.tp.share_channels(torch.stack((k, v)))
            heads = shares[:, :, : self.kv_heads * self.head_size].unflatten(2, (self.kv_heads, self.head_size))
            k, v = heads.index_select(2, ctx.cached(_own_kv_heads, self.local_heads, self.group, self.local_group))
            k, v = k.flatten(1), v.flatten(1)
        if group < self.local_group:
            k, v = (self.by_head(x).repeat_interleave(self.local_group // group, 1).flatten(1) for x in (k, v))
        return k, v

    def cost(self, incoming: int, queries: int, keys: int) -> Cost:
        """Of the `incoming` tokens, `queries` attend."""
        # A query has two vectors, q and the output, and so has a key, k and v. Each passes one projection.
        channels = 2 * (queries * self.heads + keys * self.kv_heads) * self.head_size
        return Cost(
            flops=2 * channels * self.width,
            by_channel=channels,
            gathered=incoming * self.width,  # the projections' input
            exchanged=(incoming + queries) * self.width,  # the input's gradient, and the output
            all_to_all=2 * (channels + (incoming - queries) * self.heads * self.head_size),
            context_kept=queries * self.heads * self.head_size,
        )


def _whole_rows(ctx: ForwardContext, length: int, *states: Tensor) -> Sequence[Tensor]:
    """Matrices of the same tokens, as [rows, length, this rank's channels]. Context peers exchange them here."""
    return ctx.cp.to_heads([x.unflatten(0, (len(ctx.batch), -1)) for x in states], length)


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
        projections, stack, remembered = attention.projections, attention.stack, self.memory_length if ctx.memory else 0
        project = self._projected if ctx.cp.size == 1 else self._exchanged
        q, k, v = (
            each.view(len(ctx.batch), -1, each.shape[-1] // projections.head_size, projections.head_size)
            for each in project(x, attention, ctx)
        )
        document, rank, segment = ctx.cached(_key_meta, stack, remembered)
        return Operands(q, attention.kept, KeyValues(k, v, document, rank, stack.positions(ctx)), segment, remembered)

    def _projected(self, x: Tensor, attention: "Attention", ctx: ForwardContext) -> Sequence[Tensor]:
        """The queries, keys and values of a rank that holds whole rows."""
        projections, stack, kept = attention.projections, attention.stack, attention.kept
        tokens = stack.tokens(ctx)
        if kept is stack and not (self.memory_length and ctx.memory) and tokens.num_keys == tokens.shape[1]:
            return projections.qkv(x, tokens.count, ctx)
        # The queries and the keys are other tokens, and cannot share a product.
        x = ctx.tp.copy_to_tp_region(x, tokens.count)
        k, v = projections.keys_and_values(self._key_states(x, stack, ctx), ctx)
        return projections.q_proj(kept.select(x, ctx)), k, v

    def _exchanged(self, x: Tensor, attention: "Attention", ctx: ForwardContext, *along: Tensor) -> Sequence[Tensor]:
        """Those of a context peer. All three are made for every token, so that one all-to-all carries them.

        It also carries `along`, which are other matrices of the same tokens, and returns those as it does the keys.
        """
        stack, whole = attention.stack, attention.stack.whole_rows(ctx)
        qkv = attention.projections.qkv(x, stack.tokens(ctx).count, ctx)
        q, *of_keys = _whole_rows(ctx, whole.shape[1], *qkv, *along)
        if whole.num_keys < whole.shape[1]:
            of_keys = [each[:, : whole.num_keys] for each in of_keys]
        return q if attention.kept is stack else attention.kept.pick(q, ctx), *of_keys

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
        return self._remember(ctx.memory.recall(self.name, ctx.batch), own, ctx)

    def _exchanged(self, x: Tensor, attention: "Attention", ctx: ForwardContext, *along: Tensor) -> Sequence[Tensor]:
        """Each peer projects its share of the memory. The states go along, since the next memory has other shares."""
        if not ctx.memory:
            return super()._exchanged(x, attention, ctx)
        states = ctx.tp.gather(x.detach(), attention.stack.tokens(ctx).count)
        q, k, v, own = super()._exchanged(x, attention, ctx, states)
        memory = ctx.memory.recall(self.name, ctx.batch).flatten(0, 1)
        projected = attention.projections.keys_and_values(memory, ctx)
        old_k, old_v, old = _whole_rows(ctx, self.memory_length, *projected, memory)
        self._remember(old, own, ctx)
        # As a view, the queries would keep all that came with them until the backward pass.
        return q.contiguous(), torch.cat((old_k, k), 1), torch.cat((old_v, v), 1)

    def _remember(self, memory: Tensor, own: Tensor, ctx: ForwardContext) -> Tensor:
        """Whole rows of both as one matrix, of which the newest become the next step's memory."""
        assert ctx.memory
        states = torch.cat((memory, own), 1).flatten(0, 1)
        newest = ctx.cached(_next_memory_rows, self.memory_length, own.shape[1])
        ctx.memory.set_pending(self.name, ctx.batch, ctx.cp.to_share(states.detach()[newest]))
        return states


def _key_meta(ctx: ForwardContext, stack: Stack, memory_length: int) -> tuple[Tensor, Tensor, Tensor]:
    """The document, rank and segment of each key, memory included."""
    tokens = stack.whole_rows(ctx)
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
        (q,) = _whole_rows(ctx, attention.stack.whole_rows(ctx).shape[1], q)
        keys = ctx.cache.cross_attention.get(self.name) if ctx.cache else None
        if keys is None:
            projected = projections.keys_and_values(states.hidden, ctx)
            k, v = map(projections.by_head, _whole_rows(ctx, source.ids.shape[1], *projected))
            keys = KeyValues(k, v, ctx.cached(input_tokens).document, ctx.cached(_source_ranks), source.position)
        # In decoding, a prompt's beams share a row of keys.
        return Operands(projections.by_head(q.view(len(keys.k), -1, q.shape[2])), attention.stack, keys, source.segment)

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

    needs_whole_rows = False
    """It makes its own, of a part of the heads."""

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
            first_head = ctx.tp.rank * self.projections.local_heads + ctx.cp.rank * operands.q.shape[2]
            drop = ctx.drop(f"{self.name}.scores", self.kept.whole_rows(ctx).dropout_ids, first_head)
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
        out = ctx.cp.to_share(out.flatten(2)).flatten(0, 1)
        update: tuple[Tensor, Tensor | None] = self.projections.out_proj(out, ctx.tp)
        return update

    def last_weight(self) -> Tensor:
        return self.projections.out_proj.weight

    def _visibility(self, keys: KeyValues, without_terms: bool, ctx: ForwardContext) -> ops.Visibility:
        queries, window = self.kept.whole_rows(ctx), None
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
        if memory := self.keys.memory_length:  # The keys' states go to the heads, and the next memory comes back.
            cost = cost.then(Cost(all_to_all=(keys + memory) * projections.width))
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
    pattern = ctx.batch.inputs.pattern if plain else None
    return ops.Visibility(document, rank, key_document, key_rank, pattern, window, ctx.batch.inputs.private)
