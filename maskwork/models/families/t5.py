"""T5, versions 1.0 and 1.1. Both sides are embedded at the start, so a pipeline can split anywhere."""

from dataclasses import replace
from typing import Any

from maskwork import ops
from maskwork.config import ModelConfig, ModelSettings
from maskwork.errors import UserError
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Cost, Layer, Norm, Workload, input_vectors, look_up, token_table
from maskwork.models.layers.block import Block, BlockConfig
from maskwork.models.layers.heads import Head, LanguageHead
from maskwork.models.layers.positions import BucketBias
from maskwork.models.layers.token_meta import States, decoder_stream, input_stream, targets
from maskwork.models.spec import ModelSpec


def defaults(settings: ModelSettings, seq_len: int) -> dict[str, Any]:
    return {"activation": "relu" if settings.version == "1.0" else "gelu_tanh", "norm_eps": 1e-6}


class Embedding(Layer):
    def __init__(self, params: ParamStore, config: ModelConfig) -> None:
        super().__init__("embedding")
        self.width = config.width
        self.tokens = token_table(params, config, 1.0)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        assert ctx.batch.decoder is not None
        sides = (
            (input_vectors(self.tokens, ctx), input_stream),
            (look_up(self.tokens, ctx.batch.decoder.ids, ctx), decoder_stream),
        )
        return tuple(
            ops.dropout(ctx.tp.scatter(x), ctx.drop(self.name, ctx.cached(stream).local_places(ctx)))
            for x, stream in sides
        )

    def cost(self, work: Workload) -> Cost:
        size = (work.length + work.targets) * self.width
        return Cost(output=size, exchanged=size)


class EncoderOutput(Layer):
    encoder_only = True

    def __init__(self, params: ParamStore, config: ModelConfig) -> None:
        super().__init__("encoder.output")
        self.width = config.width
        self.norm = Norm(params / "encoder.norm", config, rms=True)

    def forward(self, states: States, ctx: ForwardContext) -> States:
        source = ctx.cached(input_stream)
        encoded = ops.dropout(self.norm(states[0], ctx), ctx.drop(self.name, source.local_places(ctx)))
        # Once for all decoder layers, so that the tensor group sums their gradients only once.
        return ctx.tp.copy_to_tp_region(encoded, source.tokens), states[1]

    def cost(self, work: Workload) -> Cost:
        return Cost(
            by_token=2 * work.length * self.width,
            exchanged=work.length * self.width,
            output=(work.length + work.targets) * self.width,
        )


def layers(params: ParamStore, config: ModelConfig) -> list[Layer]:
    width, size = config.width, config.size_of_head
    stds = dict.fromkeys(("key", "value", "expand"), width**-0.5)
    stds |= {"query": (width * size) ** -0.5, "output": (config.heads * size) ** -0.5, "contract": config.ffn**-0.5}
    style = BlockConfig(
        pre_norm=True,
        rms_norm=True,
        attention_bias=False,
        feed_forward_bias=False,
        scaled=False,
        gated=config.version == "1.1",
        inner_dropout=True,
        stds=stds,
    )
    encoder, decoder = params / "encoder", params / "decoder"
    return [
        Embedding(params, config),
        *(
            Block(encoder / str(index), config, style, input_stream, BucketBias(encoder, config, True))
            for index in range(config.layers)
        ),
        EncoderOutput(params, config),
        *(
            Block(
                decoder / str(index),
                config,
                replace(style, causal=True),
                decoder_stream,
                BucketBias(decoder, config, False),
            )
            for index in range(config.decoder_layers or 0)
        ),
        _head(params, config),
    ]


def _head(params: ParamStore, config: ModelConfig) -> Head:
    norm = Norm(params / "decoder.norm", config, rms=True)
    if config.head == "none":
        return Head(config, decoder_stream, norm=norm)
    head = LanguageHead(config, decoder_stream, targets, norm=norm, final_dropout=True)
    if config.version == "1.1":
        return head.project_with(token_table(params, config, config.width**-0.5, "head.tokens"), None)
    head.scale = config.width**-0.5
    return head.project_with(token_table(params, config, 1.0), None)


def check(settings: ModelSettings) -> None:
    if settings.max_distance <= settings.buckets // 2:
        raise UserError(f"model: max_distance must exceed half the buckets, {settings.buckets // 2}.")


T5 = ModelSpec(
    layers=layers,
    row_kinds=("text_to_text", "mixed"),
    objective="span_corruption",
    optimizer="adamw_scaled",
    settings=("word_vectors", "head_size", "version", "decoder_layers", "buckets", "max_distance"),
    defaults=defaults,
    check=check,
    encoder_decoder=True,
    template=("$A {eos}", "$A {eos} $B {eos}"),
    decoding="encoder_decoder",
    tasks={task: {"optimizer.lr": 1e-3} for task in ("classify", "seq2seq")},
    adapter=lambda config: "t5",
)
