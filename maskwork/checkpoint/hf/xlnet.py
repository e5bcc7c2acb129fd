"""XLNet in transformers."""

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
    "d_model": "width",
    "n_head": "heads",
    "d_inner": "ffn",
    "vocab_size": "vocab_size",
    "layer_norm_eps": "norm_eps",
}
_HEADS = {
    "sequence_summary.summary": "pooler",
    "logits_proj": "task.classes",
    "qa_outputs": "task.span",
    "start_logits.dense": "task.start",
    "end_logits.dense_0": "task.end_inner",
    "end_logits.LayerNorm": "task.end_norm",
    "end_logits.dense_1": "task.end",
    "answer_class.dense_0": "task.answer_inner",
    "answer_class.dense_1": "task.answer",
}
_BLOCK = {
    "rel_attn.layer_norm": "attention.norm",
    "ff.layer_1": "feed_forward.expand",
    "ff.layer_2": "feed_forward.contract",
    "ff.layer_norm": "feed_forward.norm",
}
_TERMS = {
    "r_w_bias": "content_bias",
    "r_r_bias": "position_bias",
    "r_s_bias": "segment_bias",
    "seg_embed": "segment_keys",
}


class Xlnet(StateDictAdapter):
    model_type, prefix, redundant = "xlnet", "transformer.", r"lm_loss\.weight"
    classes = {
        "lm": "XLNetLMHeadModel",
        "classify": "XLNetForSequenceClassification",
        "qa": "XLNetForQuestionAnsweringSimple",
        "qa_conditional": "XLNetForQuestionAnswering",
        "none": "XLNetModel",
    }

    def entries(self, config: ModelConfig) -> Iterator[Entry]:
        yield tensor("transformer.word_embedding.weight", "embedding.tokens")
        yield tensor("transformer.mask_emb", "embedding.query", shape=(1, 1, config.width))
        by_head = (config.width, config.heads, config.size_of_head)
        for index in range(config.layers):
            theirs, ours = f"transformer.layer.{index}.", f"blocks.{index}."
            for letter, name in zip("qkvro", ("query", "key", "value", "position", "output"), strict=True):
                yield tensor(f"{theirs}rel_attn.{letter}", f"{ours}attention.{name}.weight", name != "output", by_head)
            yield from (tensor(f"{theirs}rel_attn.{their}", f"{ours}attention.{our}") for their, our in _TERMS.items())
            yield from modules(_BLOCK, theirs, ours)
        yield tensor("lm_loss.bias", "head.bias")
        yield from modules(_HEADS)

    def from_hf_config(self, settings: Mapping[str, Any], tensors: ForeignTensors) -> dict[str, Any]:
        require_config(settings, attn_type="bi", same_length=False, tie_word_embeddings=True)
        marks = {
            "lm_loss.bias": "lm",
            "logits_proj.weight": "classify",
            "qa_outputs.weight": "qa",
            "start_logits.dense.weight": "qa_conditional",
        }
        head = next((head for name, head in marks.items() if name in tensors), "none")
        return {ours: settings[theirs] for theirs, ours in _SHAPE.items()} | {
            "family": "xlnet",
            "activation": our_activation(settings.get("ff_activation", "gelu")),
            "clamp_distance": settings["clamp_len"] if settings.get("clamp_len", -1) > 0 else None,
            "head": head,
            "labels": classes_of(settings, tensors.shape("logits_proj.weight")[0]) if head == "classify" else (),
        }

    def to_hf_config(self, config: ModelConfig) -> dict[str, Any]:
        return {theirs: getattr(config, ours) for theirs, ours in _SHAPE.items()} | {
            "d_head": config.size_of_head,
            "ff_activation": their_activation(config),
            "clamp_len": config.clamp_distance or -1,
            "mem_len": config.memory or 512,
            "dropout": config.dropout,
            "summary_last_dropout": config.dropout,
            "bi_data": False,
        }
