"""Llama, and the models that share its block: SmolLM2, Qwen2 and Qwen3, and with experts Mixtral and OLMoE."""

from dataclasses import replace
from typing import Literal

from pydantic import NonNegativeInt

from maskwork.config import ModelConfig
from maskwork.errors import UserError
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.vocab_parallel import TOKEN_EMBEDDING, VocabParallelOutput
from maskwork.models.layers.base import Layer
from maskwork.models.layers.block import BlockConfig, InitStds, stack_of_blocks
from maskwork.models.layers.embeddings import PlainEmbedding
from maskwork.models.layers.experts.settings import ExpertsConfig
from maskwork.models.layers.heads import ClassifierHead, Head, LanguageHead
from maskwork.models.layers.norm import Norm
from maskwork.models.settings import Causal, GlobalLayers, HeadSize, InitStd, KvHeads, RopeBase, Scaling, check_rotary
from maskwork.models.spec import ModelSpec


class LlamaConfig(ExpertsConfig):
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu"
    init_std: InitStd = 0.02
    head_size: HeadSize
    kv_heads: KvHeads
    rope_base: RopeBase = 10_000.0
    rope_scaling: Scaling
    window: NonNegativeInt = 0
    """The sliding window of attention: a token sees this many, itself included. 0 turns it off."""
    global_layers: GlobalLayers = ()
    """The layers without the sliding window, counted from 0."""
    qk_norm: bool | Literal["across_heads"] = False
    """An RMSNorm on each head's queries and keys, as in Qwen3; or with experts one `across_heads`, as in OLMoE."""
    qkv_bias: bool = False
    """Biases on queries, keys and values, as in Qwen2."""
    tied: bool = True
    """Use the embedding as the output layer."""
    causal: Causal = True

    def check(self) -> None:
        check_rotary(self)
        if self.qk_norm == "across_heads" and not self.experts:
            raise UserError("model: qk_norm=across_heads is OLMoE's, and needs model.experts. Or set it to true.")


def llama_block(config: ModelConfig) -> BlockConfig:
    return BlockConfig(
        pre_norm=True,
        rms_norm=True,
        attention_bias=False,
        feed_forward_bias=False,
        gated=True,
        rotary=True,
        score_dropout=False,
        causal=config.is_causal,
        stds=InitStds.scaled_by_depth(config),
    )


def layers(params: ParamStore, config: LlamaConfig) -> list[Layer]:
    full = replace(
        llama_block(config),
        qkv_bias=config.qkv_bias,
        qk_norm=config.qk_norm is True,
        whole_qk_norm=config.qk_norm == "across_heads",
    )
    windowed = replace(full, reach=config.window - 1) if config.window else full
    embedding = PlainEmbedding(params, config)
    head = decoder_head(params, config, Norm(params / "norm", config, rms=True), config.tied)
    blocks = [full if index in config.global_layers else windowed for index in range(config.layers)]
    return [embedding, *stack_of_blocks(params, config, blocks, head), head]


def decoder_head(params: ParamStore, config: ModelConfig, norm: Norm, tied: bool) -> Head:
    match config.head:
        case "lm":
            output = VocabParallelOutput(params, config, config.weight_std, TOKEN_EMBEDDING if tied else "head.tokens")
            # A causal objective predicts at every token, which leaves the last block none to drop.
            return LanguageHead(config, output, pre_gathered=not config.is_causal, norm=norm)
        case "classify":
            return ClassifierHead(params, config, None, norm)
    return Head(config, norm=norm)


def _adapter(config: LlamaConfig) -> str:
    if config.experts:
        return {"across_heads": "olmoe", True: "qwen3_moe", False: "mixtral"}[config.qk_norm]
    if config.qk_norm:
        return "qwen3"
    if config.qkv_bias:
        return "qwen2"
    return "mistral" if config.window else "llama"


LLAMA = ModelSpec(
    layers=layers,
    row_kinds=("causal", "cloze", "mixed"),
    objective="causal_lm",
    settings=LlamaConfig,
    causal=True,
    decoding="causal",
    tasks={"classify": {}, "seq2seq": {}},
    adapter=_adapter,
)
