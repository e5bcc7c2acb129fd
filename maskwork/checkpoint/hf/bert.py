"""BERT, DistilBERT and ELECTRA in transformers, and UniLM v1, whose files have BERT's names."""

import logging
import re
from collections.abc import Iterator
from typing import Any

from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules
from maskwork.checkpoint.hf.config import HFConfig, activation_to_hf
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.errors import UserError
from maskwork.models.families.bert import BertBaseConfig

logger = logging.getLogger(__name__)

_BLOCK = (
    "attention.query", "attention.key", "attention.value", "attention.output", "attention.norm",
    "feed_forward.expand", "feed_forward.contract", "feed_forward.norm",
)  # fmt: skip
_EPS = 1e-12
_UNILM_OBJECTIVES = 4
_UNILM_SEGMENTS = 6
_CASED_BERT, _CASED_BERT_SIZE = "google-bert/bert-base-cased", 28996


class BertAdapter(StateDictAdapter[BertBaseConfig]):
    """BERT, and UniLM v1, which is told from it by having six token types."""

    model_type = "bert"
    hf_block = "BertLayer"
    token_types = True
    other_direction = {"is_decoder": True}
    prefix = "bert."
    copies = {
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }
    buffers = r"embeddings\.(position|token_type)_ids$"
    fixed = {"position_embedding_type": "absolute"}
    dropouts = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
    inert = frozenset({
        # In Google's files, and read by no program.
        "directionality", "pooler_type", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers",
        "pooler_size_per_head",
    })  # fmt: skip
    head_tensors = {"classify": "classifier.weight", "qa": "qa_outputs.weight", "lm": "cls.predictions.bias"}
    hf_classes = {
        "lm": "BertForMaskedLM",
        "classify": "BertForSequenceClassification",
        "qa": "BertForQuestionAnswering",
        "none": "BertModel",
    }
    causal_class = "BertLMHeadModel"
    """Its class for a language head that was trained from left to right."""
    stack = "bert.encoder.layer"
    position_table: tuple[str, ...] = ("embedding.positions",)
    """Our parameters that make up its table of positions."""
    sizes = {
        "num_hidden_layers": "layers",
        "hidden_size": "width",
        "num_attention_heads": "heads",
        "intermediate_size": "ffn",
        "vocab_size": "vocab_size",
        "max_position_embeddings": "positions",
        "type_vocab_size": "segments",
    }
    """Our names for its options of size."""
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

    def entries(self, config: BertBaseConfig) -> Iterator[Entry]:
        yield Entry(f"{self.prefix}embeddings.word_embeddings.weight", "embedding.tokens")
        yield Entry(f"{self.prefix}embeddings.position_embeddings.weight", *self.position_table)
        yield Entry(f"{self.prefix}embeddings.token_type_embeddings.weight", "embedding.segments")
        yield from modules({f"{self.prefix}embeddings.LayerNorm": "embedding.norm"})
        block = dict(zip(self.block, _BLOCK, strict=True))
        for index in range(config.layers):
            yield from modules(block, f"{self.stack}.{index}.", f"blocks.{index}.")
        yield Entry(self.head_tensors["lm"], "head.bias")
        yield from modules(self.heads)

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        if not hf_config.values:
            sizes = _sizes_of_unilm(tensors)
        else:
            sizes = {"segments": hf_config.get("type_vocab_size", 2)}
            sizes |= hf_config.renamed({key: name for key, name in self.sizes.items() if name not in sizes})
        hf_config.require(embedding_size=sizes["width"])
        self._take_one_objective(tensors, sizes["width"])
        head = self.head_settings(hf_config, tensors)
        return {
            **sizes,
            **head,
            "family": "unilm" if sizes["segments"] >= _UNILM_SEGMENTS else "bert",
            "activation": hf_config.activation("hidden_act", "gelu", "bert"),
            # UniLM's own code has another default than transformers.
            "norm_eps": hf_config.get("layer_norm_eps", _EPS if hf_config.get("model_type") == "bert" else None),
            "next_sentence": head["head"] == "lm" and "cls.seq_relationship.weight" in tensors,
        }

    def _take_one_objective(self, tensors: WeightFiles, width: int) -> None:
        """UniLM stacks an output transform for each objective. We have one, and take the last: that of seq2seq."""
        transforms = [name for name in tensors.shapes if name.startswith("cls.predictions.transform.")]
        tall = [name for name in transforms if tensors.shape(name)[0] == _UNILM_OBJECTIVES * width]
        for name in tall:
            tensors.replace(name, tensors[name][-width:])
        if tall:
            logger.warning("%s has an output transform per objective; taking that of seq2seq.", tensors.path)

    def to_hf_config(self, config: BertBaseConfig) -> dict[str, Any]:
        return {key: getattr(config, name) for key, name in self.sizes.items()} | {
            "hidden_act": activation_to_hf(config.activation),
            "layer_norm_eps": config.norm_eps,
            **dict.fromkeys(self.dropouts, config.dropout),
        }

    def recognises(self, hf_config: HFConfig) -> bool:
        # Early BERT files name no type, and UniLM's own come without a configuration.
        if not hf_config.get("model_type"):
            return not hf_config.values or "hidden_size" in hf_config.values
        return bool(hf_config["model_type"] == "unilm")

    def class_name(self, config: BertBaseConfig) -> str:
        if config.head == "lm" and config.next_sentence:
            return "BertForPreTraining"
        return self.causal_class if config.head == "lm" and config.causal else super().class_name(config)

    def default_tokenizer(self, config: BertBaseConfig) -> str | None:
        is_published_unilm = config.segments == _UNILM_SEGMENTS and config.vocab_size == _CASED_BERT_SIZE
        return _CASED_BERT if is_published_unilm else None


def _sizes_of_unilm(tensors: WeightFiles) -> dict[str, Any]:
    """UniLM's files come without a configuration, so its sizes are read from its tensors."""
    vocabulary, width = tensors.shape("bert.embeddings.word_embeddings.weight")
    segments = tensors.shape("bert.embeddings.token_type_embeddings.weight")[0]
    if segments < _UNILM_SEGMENTS:
        logger.warning("%s has no config.json; assuming GELU, and attention heads of 64 channels.", tensors.path)
    numbers = [int(match[1]) for name in tensors.shapes if (match := re.match(r"bert\.encoder\.layer\.(\d+)\.", name))]
    return {
        "layers": max(numbers, default=0) + 1,
        "width": width,
        "heads": max(1, width // 64),
        "ffn": tensors.shape("bert.encoder.layer.0.intermediate.dense.weight")[0],
        "vocab_size": vocabulary,
        "positions": tensors.shape("bert.embeddings.position_embeddings.weight")[0],
        "segments": segments,
    }


class DistilBertAdapter(BertAdapter):
    """DistilBERT: a BERT without token types, under other names."""

    model_type = "distilbert"
    hf_block = "TransformerBlock"
    token_types = False
    other_direction = {}
    prefix = "distilbert."
    copies = {"vocab_projector.weight": "distilbert.embeddings.word_embeddings.weight"}
    dropouts = {"dropout": 0.1, "attention_dropout": 0.1}
    inert = frozenset({
        "qa_dropout", "seq_classif_dropout", "tie_weights_",
        "sinusoidal_pos_embds",  # It says how the position table began. The files hold the table.
    })  # fmt: skip
    head_tensors = BertAdapter.head_tensors | {"lm": "vocab_projector.bias"}
    hf_classes = {head: f"Distil{name}" for head, name in BertAdapter.hf_classes.items()}
    stack = "distilbert.transformer.layer"
    sizes = {
        "n_layers": "layers",
        "dim": "width",
        "n_heads": "heads",
        "hidden_dim": "ffn",
        "vocab_size": "vocab_size",
        "max_position_embeddings": "positions",
    }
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
        return {
            **hf_config.renamed(self.sizes),
            **self.head_settings(hf_config, tensors),
            "family": "bert",
            "segments": 0,
            "next_sentence": False,
            "activation": hf_config.activation("activation", "gelu", "bert"),
        }

    def to_hf_config(self, config: BertBaseConfig) -> dict[str, Any]:
        if config.norm_eps != _EPS or config.next_sentence:
            raise UserError(
                "A BERT without token types is exported as DistilBERT, which has no next-sentence head and "
                f"a fixed model.norm_eps of {_EPS}. This model differs, and would compute something else there."
            )
        return {key: getattr(config, name) for key, name in self.sizes.items()} | {
            "activation": activation_to_hf(config.activation),
            **dict.fromkeys(self.dropouts, config.dropout),
        }


class ElectraAdapter(BertAdapter):
    """ELECTRA's generator and its discriminator: BERT's blocks, on an embedding that may have another size."""

    model_type = "electra"
    hf_block = "ElectraLayer"
    prefix = "electra."
    copies = {"generator_lm_head.weight": "electra.embeddings.word_embeddings.weight"}
    inert = frozenset(f"summary_{key}" for key in ("type", "use_proj", "activation", "last_dropout"))
    head_tensors = {
        "classify": "classifier.out_proj.weight",
        "qa": "qa_outputs.weight",
        "detect": "discriminator_predictions.dense.weight",
        "lm": "generator_lm_head.bias",
    }
    other_heads = ("classifier",)
    hf_classes = {head: name.replace("Bert", "Electra") for head, name in BertAdapter.hf_classes.items()}
    hf_classes |= {"detect": "ElectraForPreTraining"}
    causal_class = "ElectraForCausalLM"
    stack = "electra.encoder.layer"
    sizes = BertAdapter.sizes | {"embedding_size": "embedding_size"}
    heads = {
        "electra.embeddings_project": "projection",
        "generator_predictions.dense": "head.dense",
        "generator_predictions.LayerNorm": "head.norm",
        "discriminator_predictions.dense": "head.detection.dense",
        "discriminator_predictions.dense_prediction": "head.replaced",
        "classifier.dense": "pooler",
        "classifier.out_proj": "task.classes",
        "qa_outputs": "task.span",
    }

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        sizes = hf_config.renamed(self.sizes)
        if sizes["embedding_size"] == sizes["width"]:  # Then transformers loads no projection that files may hold.
            for name in [name for name in tensors.shapes if name.startswith("electra.embeddings_project.")]:
                del tensors.shapes[name]
        return {
            **sizes,
            **self.head_settings(hf_config, tensors),
            "family": "bert",
            "activation": hf_config.activation("hidden_act", "gelu", "bert"),
            "norm_eps": hf_config.get("layer_norm_eps"),
            "next_sentence": False,
        }

    def to_hf_config(self, config: BertBaseConfig) -> dict[str, Any]:
        if config.next_sentence and config.head == "lm":
            raise UserError("A BERT with model.embedding_size is exported as ELECTRA, which has no next-sentence head.")
        return super().to_hf_config(config)
