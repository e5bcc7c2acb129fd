"""Gemma 3's text models: Llama's block with a norm on both sides of each branch, mostly within a sliding window."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.families.llama import LLAMA, decoder_head, llama_block
from maskwork.models.layers.base import Layer
from maskwork.models.layers.block import stack_of_blocks
from maskwork.models.layers.embeddings import PlainEmbedding
from maskwork.models.layers.norm import Norm
from maskwork.models.settings import (
    Causal,
    GlobalLayers,
    HeadSize,
    InitStd,
    KvHeads,
    LocalScaling,
    RopeBase,
    Scaling,
    check_rotary,
    derived,
)


class GemmaConfig(ModelConfig):
    activation: Literal["gelu_tanh", "gelu", "silu", "relu"] = "gelu_tanh"
    norm_eps: PositiveFloat = 1e-6
    init_std: InitStd = 0.02
    head_size: HeadSize
    kv_heads: KvHeads
    score_divisor: PositiveFloat = derived(lambda model, run: float(model.head_size))
    """Attention's scores are divided by its root; by default a head's size."""
    rope_base: RopeBase = 1_000_000.0
    rope_scaling: Scaling
    local_rope_base: Annotated[float, Field(gt=1)] = 10_000.0
    """The base in layers with a window."""
    local_rope_scaling: LocalScaling
    window: NonNegativeInt = 512
    """The sliding window of attention: a token sees this many, itself included. 0 turns it off."""
    global_layers: GlobalLayers = derived(lambda model, run: tuple(range(5, model.layers, 6)))
    """The layers without the sliding window, counted from 0; by default every sixth."""
    tied: bool = True
    """Use the embedding as the output layer."""
    causal: Causal = True

    def check(self) -> None:
        check_rotary(self)


def layers(params: ParamStore, config: GemmaConfig) -> list[Layer]:
    full = replace(
        llama_block(config), output_norms=True, centred_gains=True, qk_norm=True, score_divisor=config.score_divisor
    )
    windowed = replace(full, local_rope=True, reach=config.window - 1) if config.window else full
    embedding = PlainEmbedding(params, config, scale=config.width**0.5)
    head = decoder_head(params, config, Norm(params / "norm", config, rms=True, centred=True), config.tied)
    blocks = [full if index in config.global_layers else windowed for index in range(config.layers)]
    return [embedding, *stack_of_blocks(params, config, blocks, head), head]


GEMMA = replace(LLAMA, layers=layers, settings=GemmaConfig, adapter=lambda config: "gemma3_text")
