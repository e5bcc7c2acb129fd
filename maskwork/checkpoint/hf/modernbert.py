"""ModernBERT in transformers."""

from collections.abc import Iterator, Mapping
from typing import Any

from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules
from maskwork.checkpoint.hf.config import HFConfig, activation_to_hf
from maskwork.checkpoint.hf.rotary import (
    FULL,
    SIZES,
    SLIDING,
    global_layers,
    layer_types,
    rotations_by_kind,
    scalings_by_kind_to_hf,
)
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.errors import UserError
from maskwork.models.families.modernbert import ModernBertConfig

_TABLE = "model.embeddings.tok_embeddings.weight"
_BLOCK = {
    "attn_norm": "attention.norm",
    "attn.Wo": "attention.output",
    "mlp_norm": "feed_forward.norm",
    "mlp.Wo": "feed_forward.contract",
}
_POOLING = {"cls": "first", "mean": "mean"}
_OLDER_BASES = {FULL: ("global_rope_theta", 160_000), SLIDING: ("local_rope_theta", 10_000)}
_EVERY = "global_attn_every_n_layers"
_DETECTS = {"0": "replaced"}
"""The one label by which a discriminator is told from other classifiers of tokens."""


class ModernBertAdapter(StateDictAdapter[ModernBertConfig]):
    """ModernBERT. Query, key and value are one matrix, and so are the two halves of the gated layer."""

    model_type = "modernbert"
    hf_classes = {
        "lm": "ModernBertForMaskedLM",
        "classify": "ModernBertForSequenceClassification",
        "qa": "ModernBertForQuestionAnswering",
        "detect": "ModernBertForTokenClassification",
        "none": "ModernBertModel",
    }
    hf_block = "ModernBertEncoderLayer"
    head_tensors = {"classify": "classifier.weight", "qa": "classifier.weight", "lm": "decoder.bias"}
    prefix = "model."
    rotary = True
    copies = {"decoder.weight": _TABLE}
    fixed = {
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False),
        "decoder_bias": True,
        "causal_mask": False,  # Ettin's files have it.
    }
    dropouts = {"attention_dropout": 0.0}  # There it acts on attention's output too.
    inert = frozenset({
        "embedding_dropout", "mlp_dropout", "initializer_cutoff_factor", "cls_token_id", "mask_token_id",
        "max_position_embeddings", "sparse_prediction", "sparse_pred_ignore_index",
        # How it schedules the same computation.
        "deterministic_flash_attn", "reference_compile", "repad_logits_with_grad",
        # In the published files, and read by no program.
        "layer_norm_eps", "position_embedding_type",
    })  # fmt: skip

    def entries(self, config: ModernBertConfig) -> Iterator[Entry]:
        yield Entry(_TABLE, "embedding.tokens")
        for index in range(config.layers):
            hf_scope, scope = f"model.layers.{index}.", f"blocks.{index}."
            qkv = (f"{scope}attention.{name}.weight" for name in ("query", "key", "value"))
            halves = (f"{scope}feed_forward.{name}.weight" for name in ("expand", "gate"))
            yield Entry(f"{hf_scope}attn.Wqkv.weight", *qkv)
            yield Entry(f"{hf_scope}mlp.Wi.weight", *halves)
            yield from modules(_BLOCK, hf_scope, scope)
        yield from modules({"model.embeddings.norm": "embedding.norm", "model.final_norm": "norm"})
        yield from modules({"head.dense": "head.dense", "head.norm": "head.norm"})
        outputs = {"qa": "task.span", "detect": "head.replaced"}
        yield from modules({"classifier": outputs.get(config.head, "task.classes")})
        yield Entry("decoder.bias", "head.bias")

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        settings = hf_config.renamed(SIZES) | self.head_settings(hf_config, tensors)
        if (
            self.hf_classes["detect"] in (hf_config.get("architectures") or ())
            and hf_config.get("id2label") == _DETECTS
        ):
            settings["head"] = "detect"
        activation = hf_config.activation("hidden_activation", "gelu", "modernbert")
        in_head = hf_config.activation("classifier_activation", "gelu", "modernbert")
        if in_head != activation and settings["head"] != "none":
            raise UserError("Its classifier_activation differs from its hidden_activation, and here they are one.")
        if (pooling := hf_config.get("classifier_pooling", "cls")) not in _POOLING:
            raise UserError(f"Its configuration has classifier_pooling={pooling!r}; cls and mean are supported.")
        return settings | {
            "family": "modernbert",
            "activation": activation,
            "norm_eps": hf_config.get("norm_eps"),
            "pooling": _POOLING[pooling],
            **rotations_by_kind(hf_config, _OLDER_BASES, scaled=(FULL, SLIDING)),
            "window": hf_config.get("local_attention", 128) or 1,  # With 0 there, a token sees only itself.
            "global_layers": global_layers(hf_config, range(0, settings["layers"], hf_config.get(_EVERY, 3) or 1)),
        }

    def to_hf_config(self, config: ModernBertConfig) -> dict[str, Any]:
        if config.kv_heads != config.heads:
            raise UserError("In transformers a ModernBERT has a key-value head for each head, and no model.kv_heads.")
        kinds, activation = layer_types(config), activation_to_hf(config.activation)
        # Older versions of transformers read a period in place of the list.
        full = [index for index, kind in enumerate(kinds) if kind == FULL]
        periods = [n for n in range(1, config.layers + 1) if full == list(range(0, config.layers, n))]
        return {key: getattr(config, name) for key, name in SIZES.items()} | {
            "hidden_activation": activation,
            "classifier_activation": activation,
            "norm_eps": config.norm_eps,
            "classifier_pooling": next(key for key, name in _POOLING.items() if name == config.pooling),
            "global_rope_theta": config.rope_base,
            "local_rope_theta": config.local_rope_base,
            **scalings_by_kind_to_hf(config, older=config.rope_scaling == config.local_rope_scaling),
            "layer_types": kinds,
            **({_EVERY: periods[0]} if periods else {}),
            **({"id2label": _DETECTS} if config.head == "detect" else {}),
            **({"local_attention": config.window} if config.window else {}),
        }

    def token_ids(self, named: Mapping[str, int]) -> dict[str, int | None]:
        # Any that is left out would default to an id of the published tokenizer.
        marks = {"cls_token_id": named.get("cls"), "sep_token_id": named.get("sep")}
        return super().token_ids(named) | marks | {"bos_token_id": named.get("bos", named.get("cls"))}
