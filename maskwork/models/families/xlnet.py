"""XLNet: two-stream attention with relative positions, and Transformer-XL's memory."""

from dataclasses import replace
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.config.model import OnStart
from maskwork.distributed.cuda_graphs import device_cache
from maskwork.errors import UserError
from maskwork.model_parallel.linear import ColumnParallelLinear, Linear
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.vocab_parallel import VocabParallelOutput
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.block import Block, BlockConfig
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.embeddings import TokenEmbedding
from maskwork.models.layers.heads import EXCLUDED, ClassifierHead, Head, LanguageHead, SpanHead, cross_entropy
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.positions import Operands, PositionScheme
from maskwork.models.layers.stack import SINGLE_STACK, Lengths, Stack
from maskwork.models.layers.token_meta import TokenMeta, input_tokens
from maskwork.models.losses import TARGET, Loss, LossTerm
from maskwork.models.settings import InitStd, derived
from maskwork.models.spec import ModelSpec
from maskwork.rows import PermutedRows


class XLNetConfig(ModelConfig):
    activation: Literal["gelu", "relu", "gelu_tanh"] = "gelu"
    norm_eps: PositiveFloat = 1e-12
    init_std: InitStd = 0.02
    memory: Annotated[NonNegativeInt, Field(le=2**24), OnStart.FREE] = derived(lambda model, run: run.seq_len * 3 // 4)
    """Tokens remembered from earlier windows; by default three quarters of `data.seq_len`."""
    clamp_distance: PositiveInt | None = None
    """Distances beyond this share one position vector."""

    def check(self) -> None:
        if self.width % 2:
            raise UserError(f"model: XLNet's position vectors need an even width, not {self.width}.")


class TwoStreams(Stack):
    """Two-stream attention, as one longer row: the content stream, and after it the query stream.

    A token's visibility rank is its turn in the permutation, and it sees the keys whose rank is not above its own.
    The query stream has a token for each target. It stands at the target's position but is no key, and its rank is
    one lower. So it sees what comes before the target in the permutation, and not the target itself.

    Say the row is A B C D, and D and then B are predicted:

        token      A  B  C  D  | query for B   query for D
        rank       0  2  0  1  | 1             0
        sees                   | A C D         A C
    """

    def whole_rows(self, ctx: ForwardContext) -> TokenMeta:
        return ctx.cached(_content_and_query_streams)

    def lengths(self, work: Workload) -> Lengths:
        return Lengths(tokens=work.length + work.targets, keys=work.length)


TWO_STREAMS = TwoStreams()
_QUERY_STREAM = 2
"""Gives the query stream other dropout than the content stream (0) has at the same position."""


def _content_and_query_streams(ctx: ForwardContext) -> TokenMeta:
    content = ctx.cached(input_tokens)
    query = content.pick(ctx.batch.targets)
    query_ids = ops.dropout_ids(ctx.batch.rows[:, None], query.index, _QUERY_STREAM)
    query = replace(query, rank=query.rank - 1, dropout_ids=query_ids)
    dropout_ids, document, rank, segment, index = (
        torch.cat(pair, 1) for pair in zip(content.tensors(), query.tensors(), strict=True)
    )
    return TokenMeta(dropout_ids, document, rank, segment, index, content.num_keys)


def _query_stream_positions(ctx: ForwardContext) -> Tensor:
    rows, count = ctx.batch.targets.shape
    length = ctx.batch.inputs.ids.shape[1]
    return torch.arange(length, length + count, device=ctx.batch.targets.device).repeat(rows, 1)


class Embedding(TokenEmbedding):
    """The content stream starts from the tokens, and all of the query stream from one learned vector."""

    def __init__(self, params: ParamStore, config: XLNetConfig, stack: Stack) -> None:
        super().__init__(params, config, config.init_std)
        self.stack = stack
        self.query = params.random("embedding.query", 1, config.width, std=config.init_std)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        whole = self.stack.whole_rows(ctx)
        rows, length = whole.shape
        content = self.embed_inputs(states.hidden, ctx.uncut()).view(rows, whole.num_keys, -1)
        x = ctx.cp.share(torch.cat((content, self.query.expand(rows, length - whole.num_keys, -1)), 1)).flatten(0, 1)
        return States(self.dropout(ctx.tp.scatter(x), whole.share(ctx), ctx))

    def cost(self, work: Workload) -> Cost:
        return Cost(output=(work.length + work.targets) * self.width, exchanged=work.length * self.width)


class PositionAndSegmentTerms(PositionScheme):
    """The relative position and segment terms of the scores. `ops.XLNetRelativeBias` has the formula."""

    terms = "segments"

    def __init__(self, params: ParamStore, config: XLNetConfig) -> None:
        super().__init__()
        self.width, self.heads, self.clamp = config.width, config.heads, config.clamp_distance
        per_head, std = (config.heads, config.head_dim), config.init_std
        self.position_proj = ColumnParallelLinear(params / "position", config.width, config.width, std, bias=False)
        self.position_proj.takes_fp8 = False  # Its rows are a few distances, and not tokens.
        self.content_bias = params.random("content_bias", *per_head, std=std, tp_dim=0)
        self.position_bias = params.random("position_bias", *per_head, std=std, tp_dim=0)
        self.segment_bias = params.random("segment_bias", *per_head, std=std, tp_dim=0)
        self.segment_keys = params.random("segment_keys", 2, *per_head, std=std, tp_dim=1)

    def forward(self, operands: Operands, ctx: ForwardContext) -> Operands:
        queries, own = operands.queries.whole_rows(ctx), ctx.cp.own_heads
        key_segment, memory_length = operands.key_segment, operands.memory_length
        keys = key_segment.shape[1]
        vectors, table_of_row = ctx.cached(
            _sinusoids, keys, keys - memory_length, self.width, self.clamp, self.content_bias.dtype
        )
        terms = ops.XLNetRelativeBias(
            own(self.content_bias),
            own(self.position_bias),
            ops.linear(vectors, own(self.position_proj.weight)).unflatten(2, operands.q.shape[2:]),
            table_of_row,
            keys - 1,
            ctx.cached(_after_memory, queries.index, memory_length),
            own(self.segment_bias),
            own(self.segment_keys, 1),
            queries.segment,
            key_segment,
        )
        return operands._replace(terms=terms)

    def cost(self, queries: int, keys: int, memory_length: int, scores: float) -> Cost:
        # A vector is projected for each distance: back over all keys, and ahead over the row's own.
        distances = keys + (keys - memory_length)
        # Each score takes one more product, of its query with a position's key.
        flops = 2 * (distances * self.width + scores) * self.width
        # `gathered` is the memory beside the content, which the projections of keys and values keep.
        # On a GPU the term and its gradient are written out for every score.
        workspace = 2 * self.heads * scores
        # The positions' keys are a table for each reading direction, whatever the number of rows.
        tables = 2 * distances * self.width
        return Cost(
            flops=flops,
            attention_flops=2 * scores * self.width,
            gathered=keys * self.width,
            workspace=workspace,
            by_micro_batch=tables,
        )


def _after_memory(ctx: ForwardContext, index: Tensor, memory_length: int) -> Tensor:
    return index + memory_length


def _sinusoids(
    ctx: ForwardContext, keys: int, length: int, width: int, clamp: int | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """A table per reading direction in the batch, with dropout; and each row's table."""
    directions = tuple(sorted(set(ctx.batch.directions)))
    vectors, dropout_ids = _plain_sinusoids(directions, keys, length, width, clamp, dtype, ctx.batch.rows.device)
    tables = ops.dropout(vectors, ctx.drop("positions", dropout_ids)).view(len(directions), -1, width)
    # Backward rows have the last table, which is the first too if it is the only one.
    return tables, ctx.batch.backward.int() * (len(directions) - 1)


@device_cache(3)
@torch.inference_mode(False)  # Training may come to use a table that was made for a prediction.
def _plain_sinusoids(
    directions: tuple[bool, ...],
    keys: int,
    length: int,
    width: int,
    clamp: int | None,
    dtype: torch.dtype,
    device: torch.device,
) -> tuple[Tensor, Tensor]:
    """The tables' rows, from the furthest key behind to the furthest ahead, and their dropout ids."""
    backward = torch.arange(int(directions[0]), int(directions[-1]) + 1, device=device)[:, None]
    distance = torch.arange(keys - 1, -length, -1, device=device)
    clamped = distance.clamp(-clamp, clamp) if clamp else distance
    signed = torch.where(backward == 1, -clamped, clamped)
    channels = torch.arange(0, width, 2, dtype=torch.float32, device=device)
    angles = signed[:, :, None] * (1 / 10000 ** (channels / width))
    vectors = torch.cat((angles.sin(), angles.cos()), 2).to(dtype)
    return vectors.flatten(0, 1), ops.dropout_ids(backward, distance).flatten()


NO_ANSWER = LossTerm("no_answer", per="pairs", weight=0.5)


class ConditionalSpanHead(Head):
    """Question answering in which the end depends on the start, and a third output says whether there is an answer.

    The passage is segment 0. `targets` holds the place of CLS, and `pair_label` is 1 without an answer.
    """

    STARTS = 5
    loss_terms = (TARGET, NO_ANSWER)

    def __init__(self, params: ParamStore, config: XLNetConfig) -> None:
        super().__init__(config, final_dropout=True)
        params, width = params / "task", config.width
        self.start, self.end = (Linear(params / name, width, 1, config.init_std) for name in ("start", "end"))
        self.end_inner, self.answer_inner = (
            Linear(params / name, 2 * width, width, config.init_std) for name in ("end_inner", "answer_inner")
        )
        self.end_norm = Norm(params / "end_norm", config)
        self.answer = Linear(params / "answer", width, 1, config.init_std, bias=False)

    def losses(self, states: States, ctx: ForwardContext) -> Loss:
        x, excluded, starts, no_answer = self._begin(states, ctx)
        ends = self._ends(x, excluded, ctx.batch.labels[:, 0].clamp(min=0), ctx)
        losses = cross_entropy(torch.stack((starts, ends), 1), ctx.batch.labels)
        flags = ctx.batch.pair_label
        unanswered = F.binary_cross_entropy_with_logits(no_answer, flags.clamp(min=0).float(), reduction="none")
        return ctx.loss(TARGET, losses).plus(ctx.loss(NO_ANSWER, torch.where(flags >= 0, unanswered, 0)[:, None]))

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        """[rows, 2 + STARTS, length]: start logits, the logit of no answer, then end logits for each best start."""
        x, excluded, starts, no_answer = self._begin(states, ctx)
        best = starts.topk(self.STARTS).indices.unbind(1)
        return torch.stack(
            [starts, no_answer[:, None].expand_as(starts), *(self._ends(x, excluded, at, ctx) for at in best)], 1
        )

    def span_losses(self, states: States, ctx: ForwardContext, spans: Tensor) -> Tensor:
        x, excluded, starts, _ = self._begin(states, ctx)
        return cross_entropy(torch.stack((starts, self._ends(x, excluded, spans[:, 0], ctx)), 1), spans)

    def _begin(self, states: States, ctx: ForwardContext) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The stack's output, the tokens that cannot be in an answer, the start logits, and the logit of no answer."""
        x, tokens = self.read(states, ctx)
        cls = ctx.batch.targets[:, :1]
        excluded = ((tokens.document < 0) | (tokens.segment != 0)).scatter(1, cls, False)
        starts = self.start(x)[..., 0].float().masked_fill(excluded, EXCLUDED)
        summary = torch.cat(((starts.softmax(1).to(x.dtype)[:, None] @ x)[:, 0], _at(x, cls[:, 0])), 1)
        inner = ops.dropout(self.answer_inner(summary).tanh(), ctx.drop("head.answer", tokens.dropout_ids[:, 0]))
        return x, excluded, starts, self.answer(inner)[:, 0].float()

    def _ends(self, x: Tensor, excluded: Tensor, start: Tensor, ctx: ForwardContext) -> Tensor:
        """The end logits, given each row's start."""
        inner = self.end_inner(torch.cat((x, _at(x, start)[:, None].expand_as(x)), 2)).tanh()
        logits: Tensor = self.end(self.end_norm(inner.flatten(0, 1), ctx.tp.without_sp())).view(excluded.shape).float()
        return logits.masked_fill(excluded, EXCLUDED)


def _at(x: Tensor, columns: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device), columns]


def layers(params: ParamStore, config: XLNetConfig) -> list[Layer]:
    # Only pretraining and generation have a query stream.
    stack = TWO_STREAMS if config.head == "lm" else SINGLE_STACK
    block = BlockConfig(attention_bias=False, inner_dropout=True)
    embedding = Embedding(params, config, stack)
    head = _head(params, config)
    blocks = []
    for index in range(config.layers):
        own = params / f"blocks.{index}"
        positions = PositionAndSegmentTerms(own / "attention", config)
        output_positions = head.output_positions if index == config.layers - 1 else None
        blocks.append(Block(own, config, block, stack, positions, output_positions))
    return [embedding, *blocks, head]


def _head(params: ParamStore, config: XLNetConfig) -> Head:
    match config.head:
        case "lm":
            output = VocabParallelOutput(params, config, config.init_std, bias=True)
            return LanguageHead(
                config, output, TWO_STREAMS, _query_stream_positions, pre_gathered=True, final_dropout=True
            )
        case "classify":
            return ClassifierHead(params, config, torch.tanh, final_dropout=True)
        case "qa":
            return SpanHead(params, config, final_dropout=True)
        case "qa_conditional":
            return ConditionalSpanHead(params, config)
    return Head(config)


XLNET = ModelSpec(
    layers=layers,
    row_kinds=("permuted", "mixed"),
    objective="permutation",
    settings=XLNetConfig,
    template=("$A {sep} {cls}:2", "$A {sep} $B:1 {sep}:1 {cls}:2"),
    row_format=PermutedRows,
    tasks={task: {"model.memory": 0} for task in ("classify", "qa")},
    qa_heads=("qa", "qa_conditional"),
    adapter=lambda config: "xlnet",
)
