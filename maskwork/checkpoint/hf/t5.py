"""T5 in transformers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules, our_activation, tensor, their_activation
from maskwork.checkpoint.hf.weight_files import ForeignTensors
from maskwork.config import ModelConfig
from maskwork.errors import UserError

_SHAPE = {
    "num_layers": "layers",
    "d_model": "width",
    "num_heads": "heads",
    "d_kv": "head_size",
    "d_ff": "ffn",
    "vocab_size": "vocab_size",
}
_OPTIONAL = {
    "num_decoder_layers": "decoder_layers",
    "layer_norm_epsilon": "norm_eps",
    "relative_attention_num_buckets": "buckets",
    "relative_attention_max_distance": "max_distance",
}
_ATTENTION = {"q": "query", "k": "key", "v": "value", "o": "output"}


class T5(StateDictAdapter):
    model_type, redundant = "t5", r"embed_tokens|lm_head|EncDecAttention\.relative_attention_bias"
    classes = {"lm": "T5ForConditionalGeneration"}

    def entries(self, config: ModelConfig) -> Iterator[Entry]:
        yield tensor("shared.weight", "embedding.tokens")
        dense = ({"wi": "expand"} if config.version == "1.0" else {"wi_0": "expand", "wi_1": "gate"}) | {
            "wo": "contract"
        }
        own = ("SelfAttention", "attention", _ATTENTION)
        feed_forward = ("DenseReluDense", "feed_forward", dense)
        for stack, layers, sublayers in (
            ("encoder", config.layers, (own, feed_forward)),
            (
                "decoder",
                config.decoder_layers or 0,
                (own, ("EncDecAttention", "cross_attention", _ATTENTION), feed_forward),
            ),
        ):
            yield tensor(
                f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", f"{stack}.position_bias"
            )
            for index in range(layers):
                for number, (their_name, our_name, parts) in enumerate(sublayers):
                    theirs, ours = f"{stack}.block.{index}.layer.{number}.", f"{stack}.{index}.{our_name}."
                    yield from modules(parts, f"{theirs}{their_name}.", ours)
                    yield tensor(f"{theirs}layer_norm.weight", f"{ours}norm.weight")
            yield tensor(f"{stack}.final_layer_norm.weight", f"{stack}.norm.weight")
        yield tensor("lm_head.weight", "head.tokens")

    def from_hf_config(self, settings: Mapping[str, Any], tensors: ForeignTensors) -> dict[str, Any]:
        tensors.alias("shared.weight", "encoder.embed_tokens.weight")
        kind = settings.get("feed_forward_proj", "relu")
        gated = kind.startswith("gated-")
        scaled = settings.get("scale_decoder_outputs", settings.get("tie_word_embeddings") is not False)
        if settings.get("tie_word_embeddings") is not False:
            # transformers writes "tied" for every model that it saves; only the tensors tell.
            tensors.alias("lm_head.weight", "shared.weight")
        if gated == scaled or (not gated and not torch.equal(tensors["lm_head.weight"], tensors["shared.weight"])):
            raise UserError(
                "It is neither T5 v1.0 (no gate, a tied and scaled output) nor v1.1 (a gate, an unscaled output)."
            )
        shape = {ours: settings[theirs] for theirs, ours in _SHAPE.items()} | {
            ours: settings[theirs] for theirs, ours in _OPTIONAL.items() if theirs in settings
        }
        activation = our_activation("gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-"))
        return shape | {"family": "t5", "version": "1.1" if gated else "1.0", "activation": activation}

    def to_hf_config(self, config: ModelConfig) -> dict[str, Any]:
        original = config.version == "1.0"
        activation = their_activation(config)
        # To them, "gated-gelu" is the tanh form.
        gated = {"gelu_new": "gelu", "gelu": "gelu_python"}.get(activation, activation)
        return {theirs: getattr(config, ours) for theirs, ours in (_SHAPE | _OPTIONAL).items()} | {
            "feed_forward_proj": activation if original else f"gated-{gated}",
            "tie_word_embeddings": original,
            "dropout_rate": config.dropout,
            "is_encoder_decoder": True,
        }
