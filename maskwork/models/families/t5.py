"""T5, versions 1.0 and 1.1: an encoder-decoder with a learned bias for each bucket of relative positions."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from maskwork import ops
from maskwork.config import ModelConfig, ModelSettings
from maskwork.errors import UserError
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.vocab_parallel import VocabParallelOutput
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer
from maskwork.models.layers.block import Block, RelativePositions
from maskwork.models.layers.encoder_decoder import EncoderDecoderEmbedding, EncoderOutput
from maskwork.models.layers.heads import Head, LanguageHead
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.stack import DECODER, ENCODER
from maskwork.models.layers.sublayers import BlockConfig, InitStds
from maskwork.models.layers.token_meta import TokenMeta
from maskwork.models.spec import ModelSpec


def defaults(settings: ModelSettings, seq_len: int) -> dict[str, Any]:
    return {"activation": "relu" if settings.version == "1.0" else "gelu_tanh", "norm_eps": 1e-6}


def buckets_of(offsets: Tensor, count: int, max_distance: int, bidirectional: bool) -> Tensor:
    """The bucket of each key-minus-query offset: one per distance when near, and logarithmically wider when far."""
    if bidirectional:
        # Keys after the query have the upper half of the buckets.
        count //= 2
        first, distance = torch.where(offsets > 0, count, 0), offsets.abs()
    else:
        first, distance = torch.zeros_like(offsets), (-offsets).clamp(min=0)
    exact = count // 2
    # From 0 at a distance of `exact` to 1 at `max_distance`.
    farness = torch.log(distance.clamp(min=1).float() / exact) / math.log(max_distance / exact)
    far = (exact + (farness * (count - exact)).long()).clamp(max=count - 1)
    return first + torch.where(distance < exact, distance, far)


class BucketBias(RelativePositions):
    """T5's relative position bias. The blocks of a stack share one table."""

    terms = "offset"
    buckets: Tensor

    def __init__(self, params: ParamStore, config: ModelConfig, bidirectional: bool) -> None:
        super().__init__()
        self.table = params.random("position_bias", config.buckets, config.heads, std=config.width**-0.5, tp_dim=1)
        self.max_distance = config.max_distance
        offsets = torch.arange(-self.max_distance, self.max_distance + 1)
        buckets = buckets_of(offsets, config.buckets, self.max_distance, bidirectional)
        self.register_buffer("buckets", buckets, persistent=False)

    def forward(
        self, queries: TokenMeta, key_segment: Tensor, memory_length: int, ctx: ForwardContext
    ) -> ops.T5RelativeBias:
        return ops.T5RelativeBias(self.table, self.buckets, self.max_distance, queries.index)


def layers(params: ParamStore, config: ModelConfig) -> list[Layer]:
    width, head_size = config.width, config.head_size
    block = BlockConfig(
        pre_norm=True,
        rms_norm=True,
        attention_bias=False,
        feed_forward_bias=False,
        scaled=False,
        gated=config.version == "1.1",
        inner_dropout=True,
        stds=InitStds(
            query=(width * head_size) ** -0.5,
            key_value=width**-0.5,
            output=(config.heads * head_size) ** -0.5,
            up=width**-0.5,
            down=config.ffn**-0.5,
        ),
    )
    causal_block = replace(block, causal=True)
    encoder, decoder = params / "encoder", params / "decoder"
    return [
        EncoderDecoderEmbedding(params, config, std=1.0),
        *(
            Block(encoder / str(index), config, block, ENCODER, BucketBias(encoder, config, bidirectional=True))
            for index in range(config.layers)
        ),
        EncoderOutput(params, config, rms=True),
        *(
            Block(decoder / str(index), config, causal_block, DECODER, BucketBias(decoder, config, bidirectional=False))
            for index in range(config.decoder_layers)
        ),
        _head(params, config),
    ]


def _head(params: ParamStore, config: ModelConfig) -> Head:
    norm = Norm(params / "decoder.norm", config, rms=True)
    if config.head == "none":
        return Head(config, DECODER, norm=norm)
    if config.version == "1.1":
        untied = VocabParallelOutput(params, config, config.width**-0.5, "head.tokens")
        return LanguageHead(config, untied, DECODER, norm=norm, final_dropout=True)
    head = LanguageHead(config, VocabParallelOutput(params, config, 1.0), DECODER, norm=norm, final_dropout=True)
    head.input_scale = config.width**-0.5
    return head


def check(settings: ModelSettings) -> None:
    if settings.max_distance <= settings.buckets // 2:
        raise UserError(f"model: max_distance must exceed half the buckets, {settings.buckets // 2}.")
    if settings.multilingual and settings.version != "1.1":
        raise UserError("model: 'multilingual' makes a T5 v1.1 an mT5. Set model.version=1.1 too, or leave it out.")


T5 = ModelSpec(
    layers=layers,
    row_kinds=("text_to_text", "mixed"),
    objective="span_corruption",
    optimizer="adamw_scaled",
    settings=("word_vectors", "head_size", "version", "decoder_layers", "buckets", "max_distance", "multilingual"),
    defaults=defaults,
    check=check,
    encoder_decoder=True,
    template=("$A {eos}", "$A {eos} $B {eos}"),
    decoding="encoder_decoder",
    tasks={task: {"optimizer.lr": 1e-3} for task in ("classify", "seq2seq")},
    adapter=lambda config: "mt5" if config.multilingual else "t5",
)
