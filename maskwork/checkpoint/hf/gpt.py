"""GPT-2 in transformers."""

from collections.abc import Iterator
from typing import Any

from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules
from maskwork.checkpoint.hf.config import HFConfig, activation_from_hf, activation_to_hf, class_labels, require_config
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.config import ModelConfig

_SHAPE = {
    "n_layer": "layers",
    "n_embd": "width",
    "n_head": "heads",
    "vocab_size": "vocab_size",
    "n_positions": "positions",
    "layer_norm_epsilon": "norm_eps",
}
_NORMS = {"ln_1": "attention.norm", "ln_2": "feed_forward.norm"}
_LINEARS = {"attn.c_proj": "attention.output", "mlp.c_fc": "feed_forward.expand", "mlp.c_proj": "feed_forward.contract"}


class GptAdapter(StateDictAdapter):
    """GPT-2. Its matrices are [in, out], with query, key and value side by side in one."""

    model_type = "gpt2"
    hf_classes = {"lm": "GPT2LMHeadModel", "classify": "GPT2ForSequenceClassification"}
    hf_block = "GPT2Block"
    prefix = "transformer."
    redundant = r"\.attn\.(masked_)?bias$|lm_head"

    def entries(self, config: ModelConfig) -> Iterator[Entry]:
        yield Entry("transformer.wte.weight", "embedding.tokens")
        yield Entry("transformer.wpe.weight", "embedding.positions")
        for index in range(config.layers):
            hf_scope, scope = f"transformer.h.{index}.", f"blocks.{index}."
            qkv = [f"{scope}attention.{name}" for name in ("query", "key", "value")]
            yield Entry(f"{hf_scope}attn.c_attn.weight", *(f"{name}.weight" for name in qkv), transposed=True)
            yield Entry(f"{hf_scope}attn.c_attn.bias", *(f"{name}.bias" for name in qkv))
            yield from modules(_NORMS, hf_scope, scope)
            yield from modules(_LINEARS, hf_scope, scope, transposed=True)
        yield from modules({"transformer.ln_f": "norm", "score": "task.classes"})

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        require_config(hf_config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        require_config(hf_config, add_cross_attention=False, tie_word_embeddings=True)
        classifies = "score.weight" in tensors
        return {key: hf_config[hf_key] for hf_key, key in _SHAPE.items()} | {
            "family": "gpt",
            "ffn": hf_config.get("n_inner") or 4 * hf_config["n_embd"],
            "activation": activation_from_hf(hf_config.get("activation_function", "gelu_new")),
            "head": "classify" if classifies else "lm",
            "labels": class_labels(hf_config, tensors.shape("score.weight")[0]) if classifies else (),
        }

    def to_hf_config(self, config: ModelConfig) -> dict[str, Any]:
        return {hf_key: getattr(config, key) for hf_key, key in _SHAPE.items()} | {
            "n_inner": config.ffn,
            "activation_function": activation_to_hf(config.activation),
            **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), config.dropout),
        }
