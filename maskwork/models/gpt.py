"""GPT-2."""

from typing import Any

from maskwork.config import ModelConfig
from maskwork.model_parallel.parameters import Parameters
from maskwork.models.block import Block, Style
from maskwork.models.embeddings import Embedding
from maskwork.models.heads import ClassifierHead, Head, LanguageHead
from maskwork.models.layers import Layer, Norm, token_table
from maskwork.models.streams import input_stream, targets


def defaults(config: ModelConfig, length: int) -> dict[str, Any]:
    return {"activation": "gelu_tanh", "norm_eps": 1e-5, "positions": max(512, length)}


def layers(make: Parameters, config: ModelConfig) -> list[Layer]:
    style = Style(
        pre_norm=True,
        causal=True,
        stds=dict.fromkeys(("output", "contract"), config.init_std / (2 * config.layers) ** 0.5),
    )
    embedding = Embedding(make, config, normed=False)
    head = _head(make, config)
    last = config.layers - 1
    blocks = (
        Block(make / f"blocks.{index}", config, style, only=targets if head.narrowed and index == last else None)
        for index in range(config.layers)
    )
    return [embedding, *blocks, head]


def _head(make: Parameters, config: ModelConfig) -> Head:
    norm = Norm(make / "norm", config)
    match config.head:
        case "lm":
            return LanguageHead(config, input_stream, targets, norm=norm).project_with(
                token_table(make, config, config.init_std), None
            )
        case "classify":
            return ClassifierHead(make, config, None, norm)
    return Head(config, norm=norm)
