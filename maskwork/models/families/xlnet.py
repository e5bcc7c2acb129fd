"""XLNet: two-stream attention with relative positions, and Transformer-XL's memory."""

from typing import Any

import torch

from maskwork import ops
from maskwork.config import ModelConfig, ModelSettings
from maskwork.errors import UserError
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Cost, Layer, Workload, input_vectors, token_table
from maskwork.models.layers.block import Block, BlockConfig
from maskwork.models.layers.heads import ClassifierHead, Head, LanguageHead
from maskwork.models.layers.positions import RelativePositions
from maskwork.models.layers.span_heads import ConditionalSpanHead, SpanHead
from maskwork.models.layers.token_meta import States, StreamOf, input_stream, query_columns, two_streams
from maskwork.models.spec import ModelSpec

STYLE = BlockConfig(attention_bias=False, inner_dropout=True)


def defaults(settings: ModelSettings, seq_len: int) -> dict[str, Any]:
    return {"norm_eps": 1e-12, "memory": seq_len * 3 // 4}


class Embedding(Layer):
    def __init__(self, params: ParamStore, config: ModelConfig, stream: StreamOf) -> None:
        super().__init__("embedding")
        self.width, self.stream = config.width, stream
        self.tokens = token_table(params, config, config.init_std)
        self.query = params.random("embedding.query", 1, config.width, std=config.init_std)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        stream = ctx.cached(self.stream)
        rows, length = stream.places.shape
        content = input_vectors(self.tokens, ctx).view(rows, stream.content, -1)
        x = torch.cat((content, self.query.expand(rows, length - stream.content, -1)), 1).flatten(0, 1)
        return (ops.dropout(ctx.tp.scatter(x), ctx.drop(self.name, stream.local_places(ctx))),)

    def cost(self, work: Workload) -> Cost:
        return Cost(output=(work.length + work.targets) * self.width, exchanged=work.length * self.width)


def layers(params: ParamStore, config: ModelConfig) -> list[Layer]:
    stream = two_streams if config.head == "lm" else input_stream
    embedding = Embedding(params, config, stream)
    head = _head(params, config)
    blocks = []
    for index in range(config.layers):
        own = params / f"blocks.{index}"
        last = index == config.layers - 1
        positions = RelativePositions(own / "attention", config, config.init_std)
        blocks.append(Block(own, config, STYLE, stream, positions, only=head.readout if last else None))
    return [embedding, *blocks, head]


def _head(params: ParamStore, config: ModelConfig) -> Head:
    match config.head:
        case "lm":
            head = LanguageHead(config, two_streams, query_columns, narrowed=True, final_dropout=True)
            return head.project_with(
                token_table(params, config, config.init_std),
                params.constant("head.bias", config.vocab_size or 0, split=0),
            )
        case "classify":
            return ClassifierHead(params, config, torch.tanh, final_dropout=True)
        case "qa":
            return SpanHead(params, config, final_dropout=True)
        case "qa_conditional":
            return ConditionalSpanHead(params, config)
    return Head(config)


def check(settings: ModelSettings) -> None:
    if settings.width % 2:
        raise UserError(f"model: XLNet's position vectors need an even width, not {settings.width}.")


XLNET = ModelSpec(
    layers=layers,
    row_kinds=("permuted", "mixed"),
    objective="permutation",
    settings=("init_std", "word_vectors", "memory", "clamp_distance"),
    defaults=defaults,
    check=check,
    template=("$A {sep} {cls}:2", "$A {sep} $B:1 {sep}:1 {cls}:2"),
    decoding="query_stream",
    tasks={task: {"model.memory": 0} for task in ("classify", "qa")},
    qa_heads=("qa", "qa_conditional"),
    adapter=lambda config: "xlnet",
)
