"""Gemma 3 in transformers: its text models, and the language model within those that also read images."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter
from maskwork.checkpoint.hf.config import HFConfig, activation_to_hf
from maskwork.checkpoint.hf.llama import BLOCK, OUTPUT, decoder_entries, decoder_head_settings
from maskwork.checkpoint.hf.rotary import (
    FULL,
    SIZES,
    SLIDING,
    global_layers,
    layer_types,
    rotations_by_kind,
    scalings_by_kind_to_hf,
)
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.data_pipeline.tokenizer.published import TOKEN_IDS
from maskwork.errors import UserError
from maskwork.models.families.gemma import GemmaConfig

logger = logging.getLogger(__name__)

_BLOCK = BLOCK | {
    "post_attention_layernorm": "attention.output_norm",
    "pre_feedforward_layernorm": "feed_forward.norm",
    "post_feedforward_layernorm": "feed_forward.output_norm",
}
_SHAPE = SIZES | {
    "num_key_value_heads": "kv_heads",
    "head_dim": "head_size",
    "query_pre_attn_scalar": "score_divisor",
    "rms_norm_eps": "norm_eps",
}
# The published files with images leave out of `text_config` whatever has transformers' default.
_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "max_position_embeddings": 131_072,
}
_BOTH_WAYS = "use_bidirectional_attention"
_LANGUAGE_MODEL = re.compile(r"^(language_model\.(?=lm_head)|(language_model\.model|model\.language_model)\.)")
_IMAGES = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")


class GemmaAdapter(StateDictAdapter[GemmaConfig]):
    """Gemma 3. An export spells the rotations as older files do, where they can say it."""

    model_type = "gemma3_text"
    hf_classes = {
        "lm": "Gemma3ForCausalLM",
        "classify": "Gemma3TextForSequenceClassification",
        "none": "Gemma3TextModel",
    }
    hf_block = "Gemma3DecoderLayer"
    head_tensors = {"classify": "score.weight", "lm": OUTPUT}
    prefix = "model."
    rotary = True
    other_direction = {_BOTH_WAYS: True}
    buffers = rf"rotary_emb\w*\.\w*inv_freq$|^{_IMAGES.pattern}"
    fixed = {"attention_bias": False, "attn_logit_softcapping": None, "final_logit_softcapping": None}
    inert = frozenset({"attention_dropout", "max_position_embeddings"})

    def recognises(self, hf_config: HFConfig) -> bool:
        return bool(hf_config.get("model_type") == "gemma3")

    def own_options(self, options: dict[str, Any]) -> dict[str, Any]:
        if options.get("model_type") != "gemma3":
            return _DEFAULTS | options
        logger.warning("Only the language model of this Gemma 3 is taken. Its image encoder is left out.")
        shared = {
            key: options[key] for key in (*TOKEN_IDS, "tie_word_embeddings", "quantization_config") if key in options
        }
        return _DEFAULTS | (options.get("text_config") or {}) | shared

    def entries(self, config: GemmaConfig) -> Iterator[Entry]:
        return decoder_entries(config, _BLOCK)

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        tensors.rename(lambda name: _LANGUAGE_MODEL.sub(lambda found: "model." if found[2] else "", name))
        settings, causal = hf_config.renamed(_SHAPE), not hf_config.get(_BOTH_WAYS)
        period, window = hf_config.get("sliding_window_pattern", 6), hf_config["sliding_window"]
        older = {FULL: ("rope_theta", 1_000_000), SLIDING: ("rope_local_base_freq", 10_000)}
        return {
            **settings,
            **decoder_head_settings(self, hf_config, tensors, tied=True),
            **rotations_by_kind(hf_config, older, scaled=(FULL,)),
            "family": "gemma",
            "activation": hf_config.activation("hidden_activation", "gelu_pytorch_tanh", "gemma"),
            "window": window if causal else window // 2 + 1,
            "global_layers": global_layers(hf_config, range(period - 1, settings["layers"], period)),
            "causal": causal,
        }

    def to_hf_config(self, config: GemmaConfig) -> dict[str, Any]:
        if config.width % config.heads or not config.score_divisor.is_integer():
            raise UserError("In transformers a Gemma's heads must divide its width, and model.score_divisor is whole.")
        window = config.window if config.causal else 2 * (config.window - 1)
        return {key: getattr(config, name) for key, name in _SHAPE.items()} | {
            "query_pre_attn_scalar": int(config.score_divisor),
            "hidden_activation": activation_to_hf(config.activation),
            "rope_theta": config.rope_base,
            "rope_local_base_freq": config.local_rope_base,
            **scalings_by_kind_to_hf(config, older=config.local_rope_scaling is None),
            "layer_types": layer_types(config),
            **({"sliding_window": window} if config.window else {}),
            "tie_word_embeddings": config.tied,
        }
