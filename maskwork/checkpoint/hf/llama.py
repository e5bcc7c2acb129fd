"""Llama in transformers, which SmolLM2 is too, and those that add to its block: Mistral, Qwen2 and Qwen3."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules
from maskwork.checkpoint.hf.config import HFConfig, activation_to_hf
from maskwork.checkpoint.hf.rotary import SIZES, SLIDING, global_layers, layer_types, rotation, scaling_to_hf
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.config import ModelConfig
from maskwork.errors import UserError
from maskwork.models.families.eurobert import EuroBertConfig
from maskwork.models.families.llama import LlamaConfig

_TABLE, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
BLOCK = {
    "input_layernorm": "attention.norm",
    "self_attn.q_proj": "attention.query",
    "self_attn.k_proj": "attention.key",
    "self_attn.v_proj": "attention.value",
    "self_attn.o_proj": "attention.output",
    "self_attn.q_norm": "attention.query_norm",
    "self_attn.k_norm": "attention.key_norm",
    "post_attention_layernorm": "feed_forward.norm",
    # What it calls the gate is the half that takes the activation.
    "mlp.gate_proj": "feed_forward.expand",
    "mlp.up_proj": "feed_forward.gate",
    "mlp.down_proj": "feed_forward.contract",
}
_QUESTION_PREFIX = re.compile(r"^transformer\.")
"""What its class for questions has in place of the usual prefix."""


def decoder_classes(name: str) -> dict[str, str]:
    return {"lm": f"{name}ForCausalLM", "classify": f"{name}ForSequenceClassification", "none": f"{name}Model"}


class LlamaAdapter(StateDictAdapter[LlamaConfig]):
    """Llama. An export spells the rotation as older files do, which every version of transformers reads."""

    model_type = "llama"
    hf_classes = decoder_classes("Llama")
    hf_block = "LlamaDecoderLayer"
    head_tensors = {"classify": "score.weight", "lm": OUTPUT}
    other_heads = ("qa_outputs",)
    prefix = "model."
    rotary = True
    other_direction = {"is_causal": False}
    buffers = r"rotary_emb\.inv_freq$"
    fixed = {"attention_bias": False, "mlp_bias": False, "partial_rotary_factor": 1, "rope_interleaved": False}
    inert = frozenset({"attention_dropout", "max_position_embeddings", "pretraining_tp", "is_llama_config"})

    def entries(self, config: LlamaConfig) -> Iterator[Entry]:
        return decoder_entries(config, BLOCK)

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        tensors.rename(lambda name: _QUESTION_PREFIX.sub(self.prefix, name))
        head = decoder_head_settings(self, hf_config, tensors, tied=False)
        return block_from_hf(hf_config, "llama", norm_eps=1e-6) | head | {"causal": hf_config.is_causal()}

    def to_hf_config(self, config: LlamaConfig) -> dict[str, Any]:
        if self.model_type == "llama" and config.width % config.heads:
            raise UserError(f"In transformers a Llama's heads must divide its width; {config.heads} do not.")
        return block_to_hf(config)


def decoder_entries(config: ModelConfig, block: Mapping[str, str], classes: str = "score") -> Iterator[Entry]:
    """The tensors of any architecture that is laid out as Llama is."""
    yield Entry(_TABLE, "embedding.tokens")
    for index in range(config.layers):
        yield from modules(block, f"model.layers.{index}.", f"blocks.{index}.")
    yield from modules({"model.norm": "norm", classes: "task.classes"})
    yield Entry(OUTPUT, "head.tokens")


def decoder_head_settings(
    adapter: StateDictAdapter[Any], hf_config: HFConfig, tensors: WeightFiles, tied: bool
) -> dict[str, Any]:
    """`model.head`, `model.labels` and `model.tied`, whose default for the architecture is given."""
    head = adapter.head_settings(hf_config, tensors)
    if tied := bool(hf_config.get("tie_word_embeddings", tied)):
        tensors.tie(OUTPUT, _TABLE)
    elif head["head"] == "none" and adapter.hf_classes["lm"] in (hf_config.get("architectures") or ()):
        raise UserError(f"Its configuration does not set tie_word_embeddings, but its files lack {OUTPUT}.")
    return ({"head": "lm"} if tied and head["head"] == "none" else head) | {"tied": tied}


def block_from_hf(hf_config: HFConfig, family: str, norm_eps: float) -> dict[str, Any]:
    return {
        **hf_config.renamed(SIZES),
        **rotation(hf_config),
        "family": family,
        "kv_heads": hf_config.get("num_key_value_heads"),
        "head_size": hf_config.get("head_dim"),
        "activation": hf_config.activation("hidden_act", "silu", family),
        "norm_eps": hf_config.get("rms_norm_eps", norm_eps),
    }


def block_to_hf(config: LlamaConfig | EuroBertConfig) -> dict[str, Any]:
    return {key: getattr(config, name) for key, name in SIZES.items()} | {
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_size,
        "hidden_act": activation_to_hf(config.activation),
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_base,
        "rope_scaling": scaling_to_hf(config.rope_scaling),
        "tie_word_embeddings": config.tied,
    }


def window_from_hf(hf_config: HFConfig) -> int:
    """Without causality, transformers lets a token see one place further than its sliding_window does with it."""
    window = hf_config.get("sliding_window", 4096)
    return 0 if window is None else int(window + (not hf_config.is_causal()))


def window_to_hf(config: LlamaConfig) -> int | None:
    return config.window - (not config.causal) if config.window else None


class MistralAdapter(LlamaAdapter):
    """Mistral: a Llama with a window in every layer."""

    model_type = "mistral"
    hf_classes = decoder_classes("Mistral")
    hf_block = "MistralDecoderLayer"

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        return super().from_hf_config(hf_config, tensors) | {"window": window_from_hf(hf_config)}

    def to_hf_config(self, config: LlamaConfig) -> dict[str, Any]:
        if config.global_layers:
            raise UserError(
                "A Llama with a window is exported as Mistral, which has it in every layer. Only one with "
                "model.qk_norm or model.qkv_bias, which is exported as Qwen, can have model.global_layers too."
            )
        return super().to_hf_config(config) | {"sliding_window": window_to_hf(config)}


class _QwenAdapter(LlamaAdapter):
    """What Qwen2 and Qwen3 share: a window that must be switched on, and that only the later layers have."""

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        settings = super().from_hf_config(hf_config, tensors)
        size, layers = window_from_hf(hf_config), settings["layers"]
        window = size if hf_config.get("use_sliding_window") else 0
        first_windowed = min(layers, hf_config.get("max_window_layers", 28))
        unwindowed = global_layers(hf_config, range(first_windowed if window else layers))
        if len(unwindowed) == layers:
            return settings
        if not window:
            raise UserError(f"Its layer_types has {SLIDING}, but use_sliding_window or sliding_window is not set.")
        return settings | {"window": window, "global_layers": unwindowed}

    def to_hf_config(self, config: LlamaConfig) -> dict[str, Any]:
        if config.qk_norm and config.qkv_bias:
            raise UserError("transformers has model.qk_norm in Qwen3 and model.qkv_bias in Qwen2, but not both in one.")
        kinds = layer_types(config)
        return super().to_hf_config(config) | {
            "use_sliding_window": SLIDING in kinds,
            "sliding_window": window_to_hf(config),
            "max_window_layers": kinds.index(SLIDING) if SLIDING in kinds else config.layers,
            "layer_types": kinds,
        }


class Qwen2Adapter(_QwenAdapter):
    """Qwen2: biases on queries, keys and values, which no option speaks of."""

    model_type = "qwen2"
    hf_classes = decoder_classes("Qwen2")
    hf_block = "Qwen2DecoderLayer"
    imposes_tokenizer = True
    fixed = LlamaAdapter.fixed | {"use_mrope": False}

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        return super().from_hf_config(hf_config, tensors) | {"qkv_bias": True}


class Qwen3Adapter(_QwenAdapter):
    """Qwen3: a norm on each head's queries and keys, and heads of 128 channels whatever the width."""

    model_type = "qwen3"
    hf_classes = decoder_classes("Qwen3")
    hf_block = "Qwen3DecoderLayer"

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        own = {"qk_norm": True, "head_size": hf_config.get("head_dim", 128)}
        return super().from_hf_config(hf_config, tensors) | own
