"""BERT and DistilBERT in transformers, and UniLM v1, whose files have BERT's names."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules
from maskwork.checkpoint.hf.config import HFConfig, activation_from_hf, activation_to_hf, class_labels, require_config
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.config import ModelConfig

logger = logging.getLogger(__name__)

_BLOCK = (
    "attention.query", "attention.key", "attention.value", "attention.output", "attention.norm",
    "feed_forward.expand", "feed_forward.contract", "feed_forward.norm",
)  # fmt: skip
_UNILM_OBJECTIVES = 4
_UNILM_SEGMENTS = 6
_CASED_BERT, _CASED_BERT_SIZE = "google-bert/bert-base-cased", 28996


class BertAdapter(StateDictAdapter):
    """BERT, and UniLM v1, which is told from it by having six token types."""

    model_type = "bert"
    hf_block = "BertLayer"
    token_types = True
    prefix = "bert."
    redundant = r"position_ids|cls\.predictions\.decoder"
    hf_classes = {
        "lm": "BertForMaskedLM",
        "classify": "BertForSequenceClassification",
        "qa": "BertForQuestionAnswering",
        "none": "BertModel",
    }
    stack = "bert.encoder.layer"
    output_bias = "cls.predictions.bias"
    block = (
        "attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense",
        "attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm",
    )  # fmt: skip
    """Its names for the modules of `_BLOCK`, in that order."""
    heads = {
        "cls.predictions.transform.dense": "head.dense",
        "cls.predictions.transform.LayerNorm": "head.norm",
        "bert.pooler.dense": "pooler",
        "cls.seq_relationship": "head.pair",
        "classifier": "task.classes",
        "qa_outputs": "task.span",
    }

    def entries(self, config: ModelConfig) -> Iterator[Entry]:
        for hf_name, name in {"word": "tokens", "position": "positions", "token_type": "segments"}.items():
            yield Entry(f"{self.prefix}embeddings.{hf_name}_embeddings.weight", f"embedding.{name}")
        yield from modules({f"{self.prefix}embeddings.LayerNorm": "embedding.norm"})
        block = dict(zip(self.block, _BLOCK, strict=True))
        for index in range(config.layers):
            yield from modules(block, f"{self.stack}.{index}.", f"blocks.{index}.")
        yield Entry(self.output_bias, "head.bias")
        yield from modules(self.heads)

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        require_config(hf_config, position_embedding_type="absolute", is_decoder=False, tie_word_embeddings=True)
        shape = self._shape(hf_config, tensors)
        segments = tensors.shape("bert.embeddings.token_type_embeddings.weight")[0]
        self._take_one_objective(tensors, shape["width"])
        return shape | {
            "family": "unilm" if segments >= _UNILM_SEGMENTS else "bert",
            "segments": segments,
            "heads": hf_config.get("num_attention_heads", max(1, shape["width"] // 64)),
            "activation": activation_from_hf(hf_config.get("hidden_act", "gelu")),
            "norm_eps": hf_config.get("layer_norm_eps"),
            "next_sentence": shape["head"] == "lm" and "cls.seq_relationship.weight" in tensors,
        }

    def _shape(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        """The sizes and the head, read from the tensors, because UniLM's files come without a configuration."""
        vocabulary, width = tensors.shape(f"{self.prefix}embeddings.word_embeddings.weight")
        marks = {"classifier.weight": "classify", "qa_outputs.weight": "qa", self.output_bias: "lm"}
        head = next((head for name, head in marks.items() if name in tensors), "none")
        up_proj = self.block[_BLOCK.index("feed_forward.expand")]
        numbers = [int(match[1]) for name in tensors.shapes if (match := re.match(rf"{self.stack}\.(\d+)\.", name))]
        return {
            "layers": hf_config.get("num_hidden_layers") or hf_config.get("n_layers") or max(numbers, default=0) + 1,
            "width": width,
            "ffn": tensors.shape(f"{self.stack}.0.{up_proj}.weight")[0],
            "vocab_size": vocabulary,
            "positions": tensors.shape(f"{self.prefix}embeddings.position_embeddings.weight")[0],
            "head": head,
            "labels": class_labels(hf_config, tensors.shape("classifier.weight")[0]) if head == "classify" else (),
        }

    def _take_one_objective(self, tensors: WeightFiles, width: int) -> None:
        """UniLM stacks an output transform for each objective. We have one, and take the last: that of seq2seq."""
        transforms = [name for name in tensors.shapes if name.startswith("cls.predictions.transform.")]
        tall = [name for name in transforms if tensors.shape(name)[0] == _UNILM_OBJECTIVES * width]
        for name in tall:
            tensors.replace(name, tensors[name][-width:])
        if tall:
            logger.warning("%s has an output transform per objective; taking that of seq2seq.", tensors.path)

    def to_hf_config(self, config: ModelConfig) -> dict[str, Any]:
        return {
            "num_hidden_layers": config.layers,
            "hidden_size": config.width,
            "num_attention_heads": config.heads,
            "intermediate_size": config.ffn,
            "vocab_size": config.vocab_size,
            "max_position_embeddings": config.positions,
            "type_vocab_size": config.segments,
            "hidden_act": activation_to_hf(config.activation),
            "layer_norm_eps": config.norm_eps,
            "hidden_dropout_prob": config.dropout,
            "attention_probs_dropout_prob": config.dropout,
        }

    def recognises(self, hf_config: HFConfig) -> bool:
        # Early BERT files name no type, and UniLM's own come without a configuration.
        if not hf_config.get("model_type"):
            return not hf_config or "hidden_size" in hf_config
        return bool(hf_config["model_type"] == "unilm")

    def class_name(self, config: ModelConfig) -> str:
        return "BertForPreTraining" if config.head == "lm" and config.next_sentence else super().class_name(config)

    def default_tokenizer(self, config: ModelConfig) -> str | None:
        is_published_unilm = config.segments == _UNILM_SEGMENTS and config.vocab_size == _CASED_BERT_SIZE
        return _CASED_BERT if is_published_unilm else None


class DistilBertAdapter(BertAdapter):
    """DistilBERT: a BERT without token types, under other names."""

    model_type = "distilbert"
    hf_block = "TransformerBlock"
    token_types = False
    prefix = "distilbert."
    redundant = r"position_ids|vocab_projector\.weight"
    hf_classes = {head: f"Distil{name}" for head, name in BertAdapter.hf_classes.items()}
    stack = "distilbert.transformer.layer"
    output_bias = "vocab_projector.bias"
    block = (
        "attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin",
        "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm",
    )  # fmt: skip
    heads = {
        "vocab_transform": "head.dense",
        "vocab_layer_norm": "head.norm",
        "pre_classifier": "pooler",
        "classifier": "task.classes",
        "qa_outputs": "task.span",
    }

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        require_config(hf_config, tie_word_embeddings=True)
        fixed = {"family": "bert", "segments": 0, "next_sentence": False}
        activation = activation_from_hf(hf_config.get("activation", "gelu"))
        return self._shape(hf_config, tensors) | fixed | {"heads": hf_config["n_heads"], "activation": activation}

    def to_hf_config(self, config: ModelConfig) -> dict[str, Any]:
        return {
            "n_layers": config.layers,
            "dim": config.width,
            "n_heads": config.heads,
            "hidden_dim": config.ffn,
            "vocab_size": config.vocab_size,
            "max_position_embeddings": config.positions,
            "activation": activation_to_hf(config.activation),
            "dropout": config.dropout,
            "attention_dropout": config.dropout,
        }
