"""GPT-2 in transformers."""

from collections.abc import Iterator
from typing import Any

from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules
from maskwork.checkpoint.hf.config import HFConfig, activation_to_hf
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.models.families.gpt import GptConfig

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


class GptAdapter(StateDictAdapter[GptConfig]):
    """GPT-2. Its matrices are [in, out], with query, key and value side by side in one."""

    model_type = "gpt2"
    hf_classes = {"lm": "GPT2LMHeadModel", "classify": "GPT2ForSequenceClassification", "none": "GPT2Model"}
    head_tensors = {"classify": "score.weight"}
    headless = "lm"  # The output matrix is the embedding, so every file has it.
    other_heads = ("classifier", "qa_outputs", "multiple_choice_head.summary")
    hf_block = "GPT2Block"
    other_direction = {"is_causal": False}
    prefix = "transformer."
    copies = {"lm_head.weight": "transformer.wte.weight"}
    buffers = r"\.attn\.(masked_)?bias$"
    fixed = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1)
    inert = frozenset({
        "n_ctx", "n_special", "predict_special_tokens", "reorder_and_upcast_attn",
        # For the head that picks among choices.
        "summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels", "summary_first_dropout",
    })  # fmt: skip

    def entries(self, config: GptConfig) -> Iterator[Entry]:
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
        return {
            **hf_config.renamed(_SHAPE),
            **self.head_settings(hf_config, tensors),
            "family": "gpt",
            "causal": hf_config.is_causal(),
            "ffn": hf_config.get("n_inner") or 4 * hf_config["n_embd"],
            "activation": hf_config.activation("activation_function", "gelu_new", "gpt"),
        }

    def to_hf_config(self, config: GptConfig) -> dict[str, Any]:
        return {hf_key: getattr(config, key) for hf_key, key in _SHAPE.items()} | {
            "n_inner": config.ffn,
            "activation_function": activation_to_hf(config.activation),
            **dict.fromkeys(self.dropouts, config.dropout),
        }
