"""ELMo's options.json and weights.hdf5. They hold no softmax, so ours is a further dataset that others ignore."""

from collections.abc import Iterator, Mapping
from typing import Any

from maskwork.checkpoint.hf.adapter import Entry, StateDictAdapter, modules, tensor
from maskwork.checkpoint.hf.weight_files import ForeignTensors
from maskwork.config import ModelConfig

_LSTM = {
    "n_layers": "layers",
    "projection_dim": "width",
    "dim": "ffn",
    "cell_clip": "cell_clip",
    "proj_clip": "projection_clip",
    "use_skip_connections": "skip_connections",
}


class Elmo(StateDictAdapter):
    model_type = "elmo"

    def entries(self, config: ModelConfig) -> Iterator[Entry]:
        def affine(weight: str, bias: str, ours: str, shape: tuple[int, ...] | None = None) -> Iterator[Entry]:
            yield tensor(weight, f"embedding.{ours}.weight", True, shape)
            yield tensor(bias, f"embedding.{ours}.bias")

        yield tensor("char_embed", "embedding.characters")
        for index, (width, count) in enumerate(config.characters.filters):
            yield from affine(
                f"CNN/W_cnn_{index}",
                f"CNN/b_cnn_{index}",
                f"filters.{index}",
                (1, width, config.characters.size, count),
            )
        for index in range(config.characters.highways):
            for theirs, ours in (("carry", "gate"), ("transform", "transform")):
                yield from affine(
                    f"CNN_high_{index}/W_{theirs}", f"CNN_high_{index}/b_{theirs}", f"highways.{index}.{ours}"
                )
        yield from affine("CNN_proj/W_proj", "CNN_proj/b_proj", "projection")
        for number, direction in enumerate(("forward", "backward")):
            for index in range(config.layers):
                theirs = f"RNN_{number}/RNN/MultiRNNCell/Cell{index}/LSTMCell"
                ours = f"blocks.{index}.{direction}"
                yield Entry(f"{theirs}/W_0", (f"{ours}.input.weight", f"{ours}.recurrent"), transposed=True, axis=1)
                yield tensor(f"{theirs}/B", f"{ours}.input.bias")
                yield tensor(f"{theirs}/W_P_0", f"{ours}.projection", True)
        yield from (tensor(f"maskwork/{name}", name) for name in ("head.tokens", "head.bias", "task.mix", "task.gain"))
        yield from modules({name: name for name in ("task.inner", "task.classes")}, "maskwork/")

    def from_hf_config(self, settings: Mapping[str, Any], tensors: ForeignTensors) -> dict[str, Any]:
        encoder = settings["char_cnn"]
        labels = settings.get("labels", ())
        predicts = "maskwork/head.bias" in tensors
        return {ours: settings["lstm"].get(theirs) for theirs, ours in _LSTM.items()} | {
            "family": "elmo",
            "activation": encoder["activation"],
            "characters": {
                "size": encoder["embedding"]["dim"],
                "per_word": encoder["max_characters_per_token"],
                "filters": encoder["filters"],
                "highways": encoder["n_highway"],
            },
            "vocab_size": tensors.shape("maskwork/head.bias")[0] if predicts else None,
            "head": "classify" if labels else "lm" if predicts else "none",
            "labels": labels,
        }

    def to_hf_config(self, config: ModelConfig) -> dict[str, Any]:
        shape = config.characters
        encoder = {
            "activation": config.activation,
            "embedding": {"dim": shape.size},
            "filters": shape.filters,
            "n_highway": shape.highways,
            "max_characters_per_token": shape.per_word,
            "n_characters": 262,  # The table has 261 rows; tools that use it add one for padding.
        }
        lstm = {theirs: getattr(config, ours) for theirs, ours in _LSTM.items()}
        return {"lstm": lstm, "char_cnn": encoder} | ({"labels": config.labels} if config.labels else {})
