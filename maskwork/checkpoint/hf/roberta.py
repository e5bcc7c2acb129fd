"""RoBERTa and XLM-R in transformers."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from maskwork.batch import Batch
from maskwork.checkpoint.hf.adapter import Entry, modules
from maskwork.checkpoint.hf.bert import BertAdapter
from maskwork.checkpoint.hf.config import HFConfig
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.errors import UserError
from maskwork.models.families.bert import BertBaseConfig, BertConfig


class RobertaAdapter(BertAdapter):
    """RoBERTa: BERT's blocks, with a position table that starts after the padding token's id."""

    model_type = "roberta"
    hf_block = "RobertaLayer"
    prefix = "roberta."
    copies = {
        "lm_head.decoder.weight": "roberta.embeddings.word_embeddings.weight",
        "lm_head.decoder.bias": "lm_head.bias",
    }
    head_tensors = {"classify": "classifier.out_proj.weight", "qa": "qa_outputs.weight", "lm": "lm_head.bias"}
    other_heads = ("classifier", "classifier.dense", "roberta.pooler.dense")
    hf_classes = {head: name.replace("Bert", "Roberta") for head, name in BertAdapter.hf_classes.items()}
    causal_class = "RobertaForCausalLM"
    stack = "roberta.encoder.layer"
    position_table = ("embedding.reserved", "embedding.positions")
    heads = {
        "lm_head.dense": "head.dense",
        "lm_head.layer_norm": "head.norm",
        "classifier.out_proj": "task.classes",
        "qa_outputs": "task.span",
    }

    def entries(self, config: BertBaseConfig) -> Iterator[Entry]:
        yield from super().entries(config)
        # Its classifier has a pooling layer of its own, and does not use the backbone's.
        yield from modules({"classifier.dense" if config.head == "classify" else "roberta.pooler.dense": "pooler"})

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        sizes = hf_config.renamed(self.sizes)
        padding_id = hf_config.get("pad_token_id", 1)
        if not isinstance(padding_id, int) or not 0 <= padding_id < sizes["positions"] - 1:
            raise UserError(f"Its positions count on from its pad_token_id, which cannot be {padding_id!r}.")
        return {
            **sizes,
            **self.head_settings(hf_config, tensors),
            "family": "bert",
            "padding_id": padding_id,
            "positions": sizes["positions"] - padding_id - 1,
            "activation": hf_config.activation("hidden_act", "gelu", "bert"),
            "norm_eps": hf_config.get("layer_norm_eps"),
            "next_sentence": False,
        }

    def to_hf_config(self, config: BertBaseConfig) -> dict[str, Any]:
        assert isinstance(config, BertConfig) and config.padding_id is not None
        if config.next_sentence:
            raise UserError("A BERT with model.padding_id is exported as RoBERTa, which has no next-sentence head.")
        rows = config.positions + config.padding_id + 1
        return super().to_hf_config(config) | {"max_position_embeddings": rows, "pad_token_id": config.padding_id}

    def hf_inputs(self, config: BertBaseConfig, batch: Batch, visible: Tensor) -> dict[str, Tensor]:
        # It counts its own positions, so that `align` checks ours.
        return {"attention_mask": super().hf_inputs(config, batch, visible)["attention_mask"]}


class XlmRobertaAdapter(RobertaAdapter):
    """XLM-R: a RoBERTa whose classes have other names."""

    model_type = "xlm-roberta"
    hf_block = "XLMRobertaLayer"
    hf_classes = {head: f"XLM{name}" for head, name in RobertaAdapter.hf_classes.items()}
    causal_class = "XLMRobertaForCausalLM"

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        return super().from_hf_config(hf_config, tensors) | {"multilingual": True}
