"""BERT and DistilBERT in transformers, and UniLM v1, whose files have BERT's names."""

import logging
import re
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

logger = logging.getLogger(__name__)

_OUR_BLOCK = (
    "attention.query", "attention.key", "attention.value", "attention.output", "attention.norm",
    "feed_forward.expand", "feed_forward.contract", "feed_forward.norm",
)  # fmt: skip
_UNILM_OBJECTIVES = 4


class Bert(StateDictAdapter):
    model_type, prefix, redundant = "bert", "bert.", r"position_ids|cls\.predictions\.decoder"
    classes = {
        "lm": "BertForMaskedLM",
        "classify": "BertForSequenceClassification",
        "qa": "BertForQuestionAnswering",
        "none": "BertModel",
    }
    stack, output_bias = "bert.encoder.layer", "cls.predictions.bias"
    block = (
        "attention.self.query", "attention.self.key", "attention.self.value", "attention.output.dense",
        "attention.output.LayerNorm", "intermediate.dense", "output.dense", "output.LayerNorm",
    )  # fmt: skip
    heads = {
        "cls.predictions.transform.dense": "head.dense",
        "cls.predictions.transform.LayerNorm": "head.norm",
        "bert.pooler.dense": "pooler",
        "cls.seq_relationship": "head.pair",
        "classifier": "task.classes",
        "qa_outputs": "task.span",
    }

    def entries(self, config: ModelConfig) -> Iterator[Entry]:
        for theirs, ours in (("word", "tokens"), ("position", "positions"), ("token_type", "segments")):
            yield tensor(f"{self.prefix}embeddings.{theirs}_embeddings.weight", f"embedding.{ours}")
        yield from modules({f"{self.prefix}embeddings.LayerNorm": "embedding.norm"})
        for index in range(config.layers):
            yield from modules(
                dict(zip(self.block, _OUR_BLOCK, strict=True)), f"{self.stack}.{index}.", f"blocks.{index}."
            )
        yield tensor(self.output_bias, "head.bias")
        yield from modules(self.heads)

    def from_hf_config(self, settings: Mapping[str, Any], tensors: ForeignTensors) -> dict[str, Any]:
        require_config(settings, position_embedding_type="absolute", is_decoder=False, tie_word_embeddings=True)
        shape = self._shape(settings, tensors)
        segments = tensors.shape("bert.embeddings.token_type_embeddings.weight")[0]
        self._take_one_objective(tensors, shape["width"])
        return shape | {
            "family": "unilm" if segments >= 6 else "bert",
            "segments": segments,
            "heads": settings.get("num_attention_heads", max(1, shape["width"] // 64)),
            "activation": our_activation(settings.get("hidden_act", "gelu")),
            "norm_eps": settings.get("layer_norm_eps"),
            "next_sentence": shape["head"] == "lm" and "cls.seq_relationship.weight" in tensors,
        }

    def _shape(self, settings: Mapping[str, Any], tensors: ForeignTensors) -> dict[str, Any]:
        """From the tensors, because UniLM's files come without a configuration."""
        vocabulary, width = tensors.shape(f"{self.prefix}embeddings.word_embeddings.weight")
        marks = {"classifier.weight": "classify", "qa_outputs.weight": "qa", self.output_bias: "lm"}
        head = next((head for name, head in marks.items() if name in tensors), "none")
        numbers = [int(match[1]) for name in tensors.shapes if (match := re.match(rf"{self.stack}\.(\d+)\.", name))]
        return {
            "layers": settings.get("num_hidden_layers") or settings.get("n_layers") or max(numbers, default=0) + 1,
            "width": width,
            "ffn": tensors.shape(f"{self.stack}.0.{self.block[5]}.weight")[0],
            "vocab_size": vocabulary,
            "positions": tensors.shape(f"{self.prefix}embeddings.position_embeddings.weight")[0],
            "head": head,
            "labels": classes_of(settings, tensors.shape("classifier.weight")[0]) if head == "classify" else (),
        }

    def _take_one_objective(self, tensors: ForeignTensors, width: int) -> None:
        tall = [
            name
            for name, shape in tensors.shapes.items()
            if name.startswith("cls.predictions.transform.") and shape[0] == _UNILM_OBJECTIVES * width
        ]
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
            "hidden_act": their_activation(config),
            "layer_norm_eps": config.norm_eps,
            "hidden_dropout_prob": config.dropout,
            "attention_probs_dropout_prob": config.dropout,
        }

    def class_name(self, config: ModelConfig) -> str:
        return "BertForPreTraining" if config.head == "lm" and config.next_sentence else super().class_name(config)


class DistilBert(Bert):
    model_type, prefix = "distilbert", "distilbert."
    redundant = r"position_ids|vocab_projector\.weight"
    classes = {head: f"Distil{name}" for head, name in Bert.classes.items()}
    stack, output_bias = "distilbert.transformer.layer", "vocab_projector.bias"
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

    def from_hf_config(self, settings: Mapping[str, Any], tensors: ForeignTensors) -> dict[str, Any]:
        require_config(settings, tie_word_embeddings=True)
        own = {"family": "bert", "segments": 0, "heads": settings["n_heads"], "next_sentence": False}
        return self._shape(settings, tensors) | own | {"activation": our_activation(settings.get("activation", "gelu"))}

    def to_hf_config(self, config: ModelConfig) -> dict[str, Any]:
        return {
            "n_layers": config.layers,
            "dim": config.width,
            "n_heads": config.heads,
            "hidden_dim": config.ffn,
            "vocab_size": config.vocab_size,
            "max_position_embeddings": config.positions,
            "activation": their_activation(config),
            "dropout": config.dropout,
            "attention_dropout": config.dropout,
        }
