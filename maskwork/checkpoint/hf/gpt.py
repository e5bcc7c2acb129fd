"""GPT-2 in transformers. Its matrices are [in, out], with query, key and value side by side."""

from collections.abc import Iterator, Mapping
from typing import Any

from maskwork.checkpoint.hf.adapter import (
    Entry,
    StateDictAdapter,
    classes_of,
    modules,
    our_activation,
    require_config,
    tensor,
    their_activation,
)
from maskwork.checkpoint.hf.weight_files import ForeignTensors
from maskwork.config import ModelConfig

_SHAPE = {
    "n_layer": "layers",
    "n_embd": "width",
    "n_head": "heads",
    "vocab_size": "vocab_size",
    "n_positions": "positions",
    "layer_norm_epsilon": "norm_eps",
}
_BLOCK = {
    "ln_1": "attention.norm",
    "attn.c_proj": "attention.output",
    "ln_2": "feed_forward.norm",
    "mlp.c_fc": "feed_forward.expand",
    "mlp.c_proj": "feed_forward.contract",
}


class Gpt(StateDictAdapter):
    model_type, prefix, redundant = "gpt2", "transformer.", r"\.attn\.(masked_)?bias$|lm_head"
    classes = {"lm": "GPT2LMHeadModel", "classify": "GPT2ForSequenceClassification"}

    def entries(self, config: ModelConfig) -> Iterator[Entry]:
        yield tensor("transformer.wte.weight", "embedding.tokens")
        yield tensor("transformer.wpe.weight", "embedding.positions")
        for index in range(config.layers):
            theirs, ours = f"transformer.h.{index}.", f"blocks.{index}."
            for kind in ("weight", "bias"):
                parts = tuple(f"{ours}attention.{name}.{kind}" for name in ("query", "key", "value"))
                yield Entry(f"{theirs}attn.c_attn.{kind}", parts, transposed=kind == "weight")
            yield from modules(_BLOCK, theirs, ours, transposed=True)
        yield from modules({"transformer.ln_f": "norm", "score": "task.classes"})

    def from_hf_config(self, settings: Mapping[str, Any], tensors: ForeignTensors) -> dict[str, Any]:
        require_config(
            settings,
            scale_attn_weights=True,
            scale_attn_by_inverse_layer_idx=False,
            add_cross_attention=False,
            tie_word_embeddings=True,
        )
        classifies = "score.weight" in tensors
        return {ours: settings[theirs] for theirs, ours in _SHAPE.items()} | {
            "family": "gpt",
            "ffn": settings.get("n_inner") or 4 * settings["n_embd"],
            "activation": our_activation(settings.get("activation_function", "gelu_new")),
            "head": "classify" if classifies else "lm",
            "labels": classes_of(settings, tensors.shape("score.weight")[0]) if classifies else (),
        }

    def to_hf_config(self, config: ModelConfig) -> dict[str, Any]:
        own = {"n_inner": config.ffn, "activation_function": their_activation(config)}
        return (
            {theirs: getattr(config, ours) for theirs, ours in _SHAPE.items()}
            | own
            | dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), config.dropout)
        )
