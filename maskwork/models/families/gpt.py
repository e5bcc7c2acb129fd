"""GPT-2."""

from typing import Any

from maskwork.config import ModelConfig, ModelSettings
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.layers.base import Layer, Norm, token_table
from maskwork.models.layers.block import Block, BlockConfig
from maskwork.models.layers.embeddings import Embedding
from maskwork.models.layers.heads import ClassifierHead, Head, LanguageHead
from maskwork.models.layers.token_meta import input_stream, targets
from maskwork.models.spec import ModelSpec


def defaults(settings: ModelSettings, seq_len: int) -> dict[str, Any]:
    return {"activation": "gelu_tanh", "norm_eps": 1e-5}


def layers(params: ParamStore, config: ModelConfig) -> list[Layer]:
    style = BlockConfig(
        pre_norm=True,
        causal=True,
        stds=dict.fromkeys(("output", "contract"), config.init_std / (2 * config.layers) ** 0.5),
    )
    embedding = Embedding(params, config, normed=False)
    head = _head(params, config)
    last = config.layers - 1
    blocks = (
        Block(params / f"blocks.{index}", config, style, only=targets if head.narrowed and index == last else None)
        for index in range(config.layers)
    )
    return [embedding, *blocks, head]


def _head(params: ParamStore, config: ModelConfig) -> Head:
    norm = Norm(params / "norm", config)
    match config.head:
        case "lm":
            return LanguageHead(config, input_stream, targets, norm=norm).project_with(
                token_table(params, config, config.init_std), None
            )
        case "classify":
            return ClassifierHead(params, config, None, norm)
    return Head(config, norm=norm)


GPT = ModelSpec(
    layers=layers,
    row_kinds=("causal", "mixed"),
    objective="causal_lm",
    settings=("init_std", "word_vectors", "positions"),
    defaults=defaults,
    causal=True,
    decoding="causal",
    tasks={"classify": {}},
    adapter=lambda config: "gpt2",
)
