"""T5, versions 1.0 and 1.1: an encoder-decoder with a learned bias for each bucket of relative positions."""

import math
from dataclasses import replace
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt
from torch import Tensor

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.errors import UserError
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.vocab_parallel import VocabParallelOutput
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer
from maskwork.models.layers.block import Block, BlockConfig, InitStds
from maskwork.models.layers.encoder_decoder import EncoderDecoderEmbedding, EncoderOutput
from maskwork.models.layers.heads import Head, LanguageHead
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.positions import Operands, PositionScheme
from maskwork.models.layers.stack import DECODER, ENCODER
from maskwork.models.settings import HeadSize, derived
from maskwork.models.spec import ModelSpec

_BUCKETS, _MAX_DISTANCE = 32, 128
_as_text = BeforeValidator(lambda value: str(value) if isinstance(value, float) else value)


class T5Config(ModelConfig):
    activation: Literal["gelu", "relu", "gelu_tanh"] = derived(
        lambda model, run: "relu" if model.version == "1.0" else "gelu_tanh"
    )
    """By default ReLU in version 1.0, and `gelu_tanh` in 1.1."""
    norm_eps: PositiveFloat = 1e-6
    head_size: HeadSize
    version: Annotated[Literal["1.0", "1.1"], _as_text] = "1.0"
    """1.1 has a gated GELU and an output layer of its own."""
    decoder_layers: Annotated[PositiveInt, Field(le=2**12)] = derived(lambda model, run: model.layers)
    """By default as many as the encoder has."""
    buckets: Annotated[int, Field(ge=4, le=2**20)] = _BUCKETS
    """Rows of the relative bias table."""
    max_distance: PositiveInt = _MAX_DISTANCE
    """Distances beyond this share one bucket."""
    multilingual: bool = False
    """Export version 1.1 as an mT5, which computes the same."""

    def check(self) -> None:
        if self.max_distance <= self.buckets // 2:
            raise UserError(f"model: max_distance must exceed half the buckets, {self.buckets // 2}.")
        if self.multilingual and self.version != "1.1":
            raise UserError("model: 'multilingual' makes a T5 v1.1 an mT5. Set model.version=1.1 too, or leave it out.")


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


class BucketBias(PositionScheme):
    """T5's relative position bias. The blocks of a stack share one table."""

    terms = "offset"
    buckets: Tensor

    def __init__(self, params: ParamStore, config: ModelConfig, bidirectional: bool) -> None:
        super().__init__()
        count, self.max_distance = config.get("buckets") or _BUCKETS, config.get("max_distance") or _MAX_DISTANCE
        self.table = params.random("position_bias", count, config.heads, std=config.width**-0.5, tp_dim=1)
        offsets = torch.arange(-self.max_distance, self.max_distance + 1)
        buckets = buckets_of(offsets, count, self.max_distance, bidirectional)
        self.register_buffer("buckets", buckets, persistent=False)

    def forward(self, operands: Operands, ctx: ForwardContext) -> Operands:
        index, table = operands.queries.whole_rows(ctx).index, ctx.cp.own_heads(self.table, 1)
        return operands._replace(terms=ops.T5RelativeBias(table, self.buckets, self.max_distance, index))


def layers(params: ParamStore, config: T5Config) -> list[Layer]:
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


def _head(params: ParamStore, config: T5Config) -> Head:
    norm = Norm(params / "decoder.norm", config, rms=True)
    if config.head == "none":
        return Head(config, DECODER, norm=norm)
    if config.version == "1.1":
        untied = VocabParallelOutput(params, config, config.width**-0.5, "head.tokens")
        return LanguageHead(config, untied, DECODER, norm=norm, final_dropout=True)
    head = LanguageHead(config, VocabParallelOutput(params, config, 1.0), DECODER, norm=norm, final_dropout=True)
    head.input_scale = config.width**-0.5
    return head


T5 = ModelSpec(
    layers=layers,
    row_kinds=("text_to_text", "mixed"),
    objective="span_corruption",
    optimizer="adamw_scaled",
    settings=T5Config,
    encoder_decoder=True,
    template=("$A {eos}", "$A {eos} $B {eos}"),
    decoding="encoder_decoder",
    tasks={task: {"optimizer.lr": 1e-3} for task in ("classify", "seq2seq")},
    adapter=lambda config: "mt5" if config.multilingual else "t5",
)
