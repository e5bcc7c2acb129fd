"""GPT-2."""

from typing import Literal

from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.vocab_parallel import VocabParallelOutput
from maskwork.models.layers.base import Layer
from maskwork.models.layers.block import BlockConfig, InitStds, stack_of_blocks
from maskwork.models.layers.embeddings import Embedding
from maskwork.models.layers.heads import ClassifierHead, Head, LanguageHead
from maskwork.models.layers.norm import Norm
from maskwork.models.settings import Causal, InitStd, Positions
from maskwork.models.spec import ModelSpec
from maskwork.rows import gpt2_rows


class GptConfig(ModelConfig):
    activation: Literal["gelu_tanh", "gelu", "relu"] = "gelu_tanh"
    init_std: InitStd = 0.02
    positions: Positions
    causal: Causal = True


def layers(params: ParamStore, config: GptConfig) -> list[Layer]:
    block = BlockConfig(pre_norm=True, causal=config.causal, stds=InitStds.scaled_by_depth(config))
    embedding = Embedding(params, config, normed=False)
    head = _head(params, config)
    return [embedding, *stack_of_blocks(params, config, [block] * config.layers, head), head]


def _head(params: ParamStore, config: GptConfig) -> Head:
    norm = Norm(params / "norm", config)
    match config.head:
        case "lm":
            return LanguageHead(config, VocabParallelOutput(params, config, config.init_std), norm=norm)
        case "classify":
            return ClassifierHead(params, config, None, norm)
    return Head(config, norm=norm)


GPT = ModelSpec(
    layers=layers,
    row_kinds=("causal", "cloze", "mixed"),
    objective="causal_lm",
    settings=GptConfig,
    causal=True,
    row_format=gpt2_rows,
    decoding="causal",
    tasks={"classify": {}},
    adapter=lambda config: "gpt2",
)
