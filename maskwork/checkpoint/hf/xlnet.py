"""XLNet in transformers."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.batch import Batch
from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules
from maskwork.checkpoint.hf.config import HFConfig, activation_to_hf
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.models.families.xlnet import XLNetConfig

_SHAPE = {
    "n_layer": "layers",
    "d_model": "width",
    "n_head": "heads",
    "d_inner": "ffn",
    "vocab_size": "vocab_size",
    "layer_norm_eps": "norm_eps",
}
_SUMMARY = {"summary_type": "last", "summary_use_proj": True, "summary_activation": "tanh"}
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


class XlnetAdapter(StateDictAdapter[XLNetConfig]):
    """XLNet. All five projections of its attention are [width, heads, head size]."""

    model_type = "xlnet"
    hf_block = "XLNetLayer"
    length_first = True
    token_types = True
    prefix = "transformer."
    copies = {"lm_loss.weight": "transformer.word_embedding.weight"}
    fixed = {"attn_type": "bi", "same_length": False, "bi_data": False, "untie_r": True}
    dropouts = {"dropout": 0.1}
    inert = frozenset({
        *_SUMMARY, "summary_last_dropout", "start_n_top", "end_n_top",
        # What is remembered from one call to the next. Here `model.memory` decides.
        "mem_len", "reuse_len", "use_mems_eval", "use_mems_train",
    })  # fmt: skip
    head_tensors = {
        "lm": "lm_loss.bias",
        "classify": "logits_proj.weight",
        "qa": "qa_outputs.weight",
        "qa_conditional": "start_logits.dense.weight",
    }
    other_heads = ("classifier",)
    hf_classes = {
        "lm": "XLNetLMHeadModel",
        "classify": "XLNetForSequenceClassification",
        "qa": "XLNetForQuestionAnsweringSimple",
        "qa_conditional": "XLNetForQuestionAnswering",
        "none": "XLNetModel",
    }

    def entries(self, config: XLNetConfig) -> Iterator[Entry]:
        yield Entry("transformer.word_embedding.weight", "embedding.tokens")
        yield Entry("transformer.mask_emb", "embedding.query", hf_shape=(1, 1, config.width))
        by_head = (config.width, config.heads, config.head_dim)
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
        settings = hf_config.renamed(_SHAPE) | self.head_settings(hf_config, tensors)
        hf_config.require(d_head=settings["width"] // settings["heads"], n_token=settings["vocab_size"])
        if settings["head"] == "classify":
            hf_config.require(**_SUMMARY)
        return settings | {
            "family": "xlnet",
            "activation": hf_config.activation("ff_activation", "gelu", "xlnet"),
            "clamp_distance": hf_config["clamp_len"] if hf_config.get("clamp_len", -1) > 0 else None,
        }

    def to_hf_config(self, config: XLNetConfig) -> dict[str, Any]:
        return {hf_key: getattr(config, key) for hf_key, key in _SHAPE.items()} | {
            "d_head": config.head_dim,
            "ff_activation": activation_to_hf(config.activation),
            "clamp_len": config.clamp_distance or -1,
            "mem_len": config.memory or 512,
            "dropout": config.dropout,
            "summary_last_dropout": config.dropout,
            "bi_data": False,
        }

    def hf_inputs(self, config: XLNetConfig, batch: Batch, visible: Tensor) -> dict[str, Tensor]:
        inputs = {"perm_mask": (~visible).float()}
        if config.head == "lm":
            targets = F.one_hot(batch.targets, batch.inputs.ids.shape[1]).float()
            inputs["target_mapping"] = targets.masked_fill(batch.labels[:, :, None] < 0, 0)
            # Its mask is that of the query stream, in which a target does not see itself.
            inputs["perm_mask"] += torch.diag_embed(inputs["target_mapping"].sum(1))
        return inputs
