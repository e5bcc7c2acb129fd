"""ELMo's options.json and weights.hdf5, as bilm-tf and AllenNLP read them."""

from collections.abc import Iterator
from typing import Any

from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules
from maskwork.checkpoint.hf.config import HFConfig
from maskwork.checkpoint.hf.weight_files import WeightFiles
from maskwork.models.families.elmo import ElmoConfig

_LSTM = {
    "n_layers": "layers",
    "projection_dim": "width",
    "dim": "ffn",
    "cell_clip": "cell_clip",
    "proj_clip": "projection_clip",
    "use_skip_connections": "skip_connections",
}


class ElmoAdapter(StateDictAdapter[ElmoConfig]):
    """ELMo. Its files hold no softmax or task head, so ours go under `maskwork/`, which other readers ignore."""

    model_type = "elmo"
    file_format = "hdf5"
    fixed = {"bidirectional": True}
    dropouts = {"dropout": 0.1}
    inert = frozenset({
        "char_cnn.n_characters",  # Files say 261 or 262 of the same table.
        # For training, and for a softmax that is not in the files.
        "all_clip_norm_val", "batch_size", "unroll_steps", "n_epochs", "n_train_tokens",
        "n_tokens_vocab", "n_negative_samples_batch", "sample_softmax", "share_embedding_softmax",
    })  # fmt: skip

    def entries(self, config: ElmoConfig) -> Iterator[Entry]:
        def affine(hf_scope: str, suffix: str, name: str, hf_shape: tuple[int, ...] = ()) -> Iterator[Entry]:
            yield Entry(f"{hf_scope}/W_{suffix}", f"embedding.{name}.weight", transposed=True, hf_shape=hf_shape)
            yield Entry(f"{hf_scope}/b_{suffix}", f"embedding.{name}.bias")

        yield Entry("char_embed", "embedding.characters")
        for index, (width, count) in enumerate(config.characters.filters):
            yield from affine("CNN", f"cnn_{index}", f"filters.{index}", (1, width, config.characters.size, count))
        for index in range(config.characters.highways):
            yield from affine(f"CNN_high_{index}", "carry", f"highways.{index}.gate")
            yield from affine(f"CNN_high_{index}", "transform", f"highways.{index}.transform")
        yield from affine("CNN_proj", "proj", "projection")
        for number, direction in enumerate(("forward", "backward")):
            for index in range(config.layers):
                cell = f"RNN_{number}/RNN/MultiRNNCell/Cell{index}/LSTMCell"
                scope = f"blocks.{index}.{direction}"
                yield Entry(f"{cell}/W_0", f"{scope}.input.weight", f"{scope}.recurrent", dim=1, transposed=True)
                yield Entry(f"{cell}/B", f"{scope}.input.bias")
                yield Entry(f"{cell}/W_P_0", f"{scope}.projection", transposed=True)
        yield from (Entry(f"maskwork/{name}", name) for name in ("head.tokens", "head.bias", "task.mix", "task.gain"))
        yield from modules({name: name for name in ("task.inner", "task.classes")}, "maskwork/")

    def recognises(self, hf_config: HFConfig) -> bool:
        return "char_cnn" in hf_config.values

    def from_hf_config(self, hf_config: HFConfig, tensors: WeightFiles) -> dict[str, Any]:
        encoder, lstm = hf_config.section("char_cnn"), hf_config.section("lstm")
        labels = hf_config.get("labels", ())
        predicts = "maskwork/head.bias" in tensors
        head = "lm" if predicts else "none"
        return {key: lstm.get(hf_key) for hf_key, key in _LSTM.items()} | {
            "family": "elmo",
            "activation": encoder["activation"],
            "characters": {
                "size": encoder.section("embedding")["dim"],
                "per_word": encoder["max_characters_per_token"],
                "filters": encoder["filters"],
                "highways": encoder["n_highway"],
            },
            "vocab_size": tensors.shape("maskwork/head.bias")[0] if predicts else None,
            "head": "classify" if labels else head,
            "labels": labels,
        }

    def to_hf_config(self, config: ElmoConfig) -> dict[str, Any]:
        shape = config.characters
        encoder = {
            "activation": config.activation,
            "embedding": {"dim": shape.size},
            "filters": shape.filters,
            "n_highway": shape.highways,
            "max_characters_per_token": shape.per_word,
            "n_characters": 262,  # The embedding has 261 rows; tools that use it add one for padding.
        }
        lstm = {hf_key: getattr(config, key) for hf_key, key in _LSTM.items()}
        return {"lstm": lstm, "char_cnn": encoder} | ({"labels": config.labels} if config.labels else {})
