"""T5 and mT5 in transformers."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from maskwork.batch import Batch
from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules
from maskwork.checkpoint.hf.config import HFConfig, activation_to_hf
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.errors import UserError
from maskwork.models.families.t5 import T5Config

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
_FEED_FORWARD = {"1.0": {"wi": "expand", "wo": "contract"}, "1.1": {"wi_0": "expand", "wi_1": "gate", "wo": "contract"}}
# In transformers, "gated-gelu" is the tanh form, so the exact one needs another name.
_GATED = {"gelu_tanh": "gated-gelu", "gelu": "gated-gelu_python", "relu": "gated-relu"}


class T5Adapter(StateDictAdapter[T5Config]):
    """T5 v1.0 and v1.1. It numbers a block's sublayers, and keeps a stack's position bias in its first block."""

    model_type = "t5"
    hf_classes = {"lm": "T5ForConditionalGeneration", "none": "T5Model"}
    hf_block = "T5Block"
    headless = "lm"
    other_heads = ("qa_outputs",)
    copies = dict.fromkeys(("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"), "shared.weight")
    buffers = r"EncDecAttention\.relative_attention_bias"
    fixed = {"is_encoder_decoder": True}
    dropouts = {"dropout_rate": 0.1}
    inert = frozenset({"initializer_factor", "n_positions"})

    def entries(self, config: T5Config) -> Iterator[Entry]:
        attention = ("SelfAttention", "attention", _ATTENTION)
        cross_attention = ("EncDecAttention", "cross_attention", _ATTENTION)
        feed_forward = ("DenseReluDense", "feed_forward", _FEED_FORWARD[config.version])
        yield Entry("shared.weight", "embedding.tokens")
        yield from _stack("encoder", config.layers, attention, feed_forward)
        yield from _stack("decoder", config.decoder_layers, attention, cross_attention, feed_forward)
        yield Entry("lm_head.weight", "head.tokens")

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        kind = hf_config.get("feed_forward_proj", "relu")
        gated = hf_config.get("is_gated_act", kind.startswith("gated-"))
        said_tied = hf_config.get("tie_word_embeddings") is not False
        scaled = hf_config.get("scale_decoder_outputs", said_tied)
        if gated == scaled:
            raise UserError(
                f"With feed_forward_proj={kind!r}, and an output that tie_word_embeddings or scale_decoder_outputs "
                f"leaves {'scaled' if scaled else 'unscaled'}, it is neither T5 v1.0 (no gate, a tied and scaled "
                "output) nor v1.1 (a gate, an unscaled output)."
            )
        return self._settings(hf_config, tensors, kind, gated, said_tied)

    def _settings(
        self, hf_config: HFConfig, tensors: WeightFiles, kind: str, gated: bool, said_tied: bool
    ) -> dict[str, Any]:
        """`kind` is its feed_forward_proj."""
        if not gated:
            tensors.tie("lm_head.weight", "shared.weight")
        elif said_tied:  # transformers writes "tied" for every model that it saves; only the tensors tell.
            tensors.alias("lm_head.weight", "shared.weight")
        is_bare = (
            gated and "lm_head.weight" not in tensors and hf_config.get("architectures") == [self.hf_classes["none"]]
        )
        activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        return {
            **hf_config.renamed(_SHAPE),
            **hf_config.renamed({key: name for key, name in _OPTIONAL.items() if key in hf_config.values}),
            "family": "t5",
            **({"head": "none"} if is_bare else {}),
            "version": "1.1" if gated else "1.0",
            "activation": hf_config.activation("dense_act_fn", activation, "t5"),
        }

    def to_hf_config(self, config: T5Config) -> dict[str, Any]:
        gated = config.version == "1.1"
        return {hf_key: getattr(config, key) for hf_key, key in (_SHAPE | _OPTIONAL).items()} | {
            "feed_forward_proj": _GATED[config.activation] if gated else activation_to_hf(config.activation),
            "tie_word_embeddings": not gated,
            "dropout_rate": config.dropout,
            "is_encoder_decoder": True,
        }

    def token_ids(self, named: Mapping[str, int]) -> dict[str, int | None]:
        return super().token_ids(named) | {"bos_token_id": None, "decoder_start_token_id": named.get("pad")}

    def hf_inputs(self, config: T5Config, batch: Batch, visible: Tensor) -> dict[str, Tensor]:
        assert batch.decoder
        return {"attention_mask": batch.inputs.document >= 0, "decoder_input_ids": batch.decoder.ids}


class Mt5Adapter(T5Adapter):
    """mT5: a T5 v1.1 whatever its configuration says of tying, for it never scales the decoder's output."""

    model_type = "mt5"
    hf_classes = {"lm": "MT5ForConditionalGeneration", "none": "MT5Model"}
    hf_block = "MT5Block"
    inert = T5Adapter.inert | {"scale_decoder_outputs"}

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        kind = hf_config.get("feed_forward_proj", "gated-gelu")
        if not hf_config.get("is_gated_act", kind.startswith("gated-")):
            raise UserError(f"With feed_forward_proj={kind!r} it has no gate, and only a gated mT5 is supported.")
        return self._settings(hf_config, tensors, kind, gated=True, said_tied=True) | {"multilingual": True}


def _stack(stack: str, layers: int, *sublayers: tuple[str, str, dict[str, str]]) -> Iterator[Entry]:
    """The encoder's or the decoder's entries. A sublayer is its name there, its name here, and its matrices' names."""
    yield Entry(f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", f"{stack}.position_bias")
    for index in range(layers):
        for number, (hf_name, name, matrices) in enumerate(sublayers):
            hf_scope, scope = f"{stack}.block.{index}.layer.{number}.", f"{stack}.{index}.{name}."
            yield from modules(matrices, f"{hf_scope}{hf_name}.", scope)
            yield Entry(f"{hf_scope}layer_norm.weight", f"{scope}norm.weight")
    yield Entry(f"{stack}.final_layer_norm.weight", f"{stack}.norm.weight")
