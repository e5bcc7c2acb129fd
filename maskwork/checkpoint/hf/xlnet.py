"""XLNet in transformers."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.batch import Batch
from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules
from maskwork.checkpoint.hf.config import HFConfig, activation_from_hf, activation_to_hf, class_labels, require_config
from maskwork.checkpoint.hf.weight_files import WeightFiles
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
_PROJECTIONS = {"q": "query", "k": "key", "v": "value", "r": "position", "o": "output"}
_RELATIVE_BIASES = {
    "r_w_bias": "content_bias",
    "r_r_bias": "position_bias",
    "r_s_bias": "segment_bias",
    "seg_embed": "segment_keys",
}


class XlnetAdapter(StateDictAdapter):
    """XLNet. All five projections of its attention are [width, heads, head size]."""

    model_type = "xlnet"
    hf_block = "XLNetLayer"
    length_first = True
    token_types = True
    prefix = "transformer."
    redundant = r"lm_loss\.weight"
    hf_classes = {
        "lm": "XLNetLMHeadModel",
        "classify": "XLNetForSequenceClassification",
        "qa": "XLNetForQuestionAnsweringSimple",
        "qa_conditional": "XLNetForQuestionAnswering",
        "none": "XLNetModel",
    }

    def entries(self, config: ModelConfig) -> Iterator[Entry]:
        yield Entry("transformer.word_embedding.weight", "embedding.tokens")
        yield Entry("transformer.mask_emb", "embedding.query", hf_shape=(1, 1, config.width))
        by_head = (config.width, config.heads, config.head_size)
        for index in range(config.layers):
            hf_scope, scope = f"transformer.layer.{index}.", f"blocks.{index}."
            for letter, name in _PROJECTIONS.items():
                weight = f"{scope}attention.{name}.weight"
                yield Entry(f"{hf_scope}rel_attn.{letter}", weight, transposed=name != "output", hf_shape=by_head)
            for hf_name, name in _RELATIVE_BIASES.items():
                yield Entry(f"{hf_scope}rel_attn.{hf_name}", f"{scope}attention.{name}")
            yield from modules(_BLOCK, hf_scope, scope)
        yield Entry("lm_loss.bias", "head.bias")
        yield from modules(_HEADS)

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        require_config(hf_config, attn_type="bi", same_length=False, tie_word_embeddings=True)
        marks = {
            "lm_loss.bias": "lm",
            "logits_proj.weight": "classify",
            "qa_outputs.weight": "qa",
            "start_logits.dense.weight": "qa_conditional",
        }
        head = next((head for name, head in marks.items() if name in tensors), "none")
        return {key: hf_config[hf_key] for hf_key, key in _SHAPE.items()} | {
            "family": "xlnet",
            "activation": activation_from_hf(hf_config.get("ff_activation", "gelu")),
            "clamp_distance": hf_config["clamp_len"] if hf_config.get("clamp_len", -1) > 0 else None,
            "head": head,
            "labels": class_labels(hf_config, tensors.shape("logits_proj.weight")[0]) if head == "classify" else (),
        }

    def to_hf_config(self, config: ModelConfig) -> dict[str, Any]:
        return {hf_key: getattr(config, key) for hf_key, key in _SHAPE.items()} | {
            "d_head": config.head_size,
            "ff_activation": activation_to_hf(config.activation),
            "clamp_len": config.clamp_distance or -1,
            "mem_len": config.memory or 512,
            "dropout": config.dropout,
            "summary_last_dropout": config.dropout,
            "bi_data": False,
        }

    def hf_inputs(self, config: ModelConfig, batch: Batch, visible: Tensor) -> dict[str, Tensor]:
        inputs = {"perm_mask": (~visible).float()}
        if config.head == "lm":
            targets = F.one_hot(batch.targets, batch.inputs.ids.shape[1]).float()
            inputs["target_mapping"] = targets.masked_fill(batch.labels[:, :, None] < 0, 0)
            # Its mask is that of the query stream, in which a target does not see itself.
            inputs["perm_mask"] += torch.diag_embed(inputs["target_mapping"].sum(1))
        return inputs
