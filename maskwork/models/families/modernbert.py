"""ModernBERT: a pre-norm encoder with rotary positions, GeGLU and no biases, most of whose layers see a window."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt
from torch import Tensor

from maskwork.config.model import OnStart
from maskwork.model_parallel.linear import Linear
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.vocab_parallel import VocabParallelOutput
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.block import BlockConfig, InitStds, stack_of_blocks
from maskwork.models.layers.detection import DetectionHead
from maskwork.models.layers.embeddings import PlainEmbedding
from maskwork.models.layers.experts.settings import ExpertsConfig
from maskwork.models.layers.heads import Head, HeadTransform, LanguageHead, RowHead, SpanHead
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.token_meta import targets
from maskwork.models.settings import (
    Causal,
    GlobalLayers,
    InitStd,
    KvHeads,
    LocalScaling,
    RopeBase,
    Scaling,
    check_rotary,
    derived,
)
from maskwork.models.spec import ModelSpec


class ModernBertConfig(ExpertsConfig):
    activation: Literal["gelu", "silu", "gelu_tanh", "relu"] = "gelu"
    init_std: InitStd = 0.02
    kv_heads: KvHeads
    rope_base: RopeBase = 160_000.0
    rope_scaling: Scaling
    local_rope_base: Annotated[float, Field(gt=1)] = 10_000.0
    """The base in layers with a window."""
    local_rope_scaling: LocalScaling
    window: NonNegativeInt = 128
    """The sliding window of attention, in tokens: a token sees half of it to each side. 0 turns it off."""
    global_layers: GlobalLayers = derived(lambda model, run: tuple(range(0, model.layers, 3)))
    """The layers without the sliding window, counted from 0; by default every third."""
    pooling: Annotated[Literal["mean", "first"], OnStart.DEFAULT] = "mean"
    """Whether a classifier reads the mean of a row's tokens, or the first."""
    causal: Causal = False

    def check(self) -> None:
        check_rotary(self)


class MaskedHead(LanguageHead):
    """The masked-LM head: the transform, then the tied table with a bias."""

    def __init__(self, params: ParamStore, config: ModernBertConfig, norm: Norm) -> None:
        output = VocabParallelOutput(params, config, config.init_std, bias=True)
        super().__init__(config, output, pre_gathered=True, norm=norm)
        self.hidden = HeadTransform(params, config, bias=False)

    def transform(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        transformed: Tensor = self.hidden(x, ctx)
        return transformed


class PooledHead(RowHead):
    """Classifies a row by its first token or by the mean of all, through the transform that pretraining has taught."""

    def __init__(self, params: ParamStore, config: ModernBertConfig, norm: Norm) -> None:
        first = config.pooling == "first"
        super().__init__(config, output_positions=targets if first else None, pre_gathered=first, norm=norm)
        self.hidden = HeadTransform(params, config, bias=False)
        self.output = Linear(params / "task.classes", config.width, len(config.labels), config.init_std)

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        """Logits, [rows, 1, classes]."""
        x, tokens = self.read(states, ctx)
        logits: Tensor = self.output(self.hidden(tokens.mean(x), ctx))
        return logits[:, None]


def layers(params: ParamStore, config: ModernBertConfig) -> list[Layer]:
    full = BlockConfig(
        pre_norm=True,
        norm_bias=False,
        attention_bias=False,
        feed_forward_bias=False,
        gated=True,
        rotary=True,
        score_dropout=False,
        feed_forward_dropout=False,
        causal=config.causal,
        stds=InitStds.scaled_by_depth(config),
    )
    windowed = replace(full, local_rope=True, reach=config.window // 2) if config.window else full
    embedding = PlainEmbedding(params, config, Norm(params / "embedding.norm", config, bias=False))
    head = _head(params, config)
    first, *others = (full if index in config.global_layers else windowed for index in range(config.layers))
    # The embedding has just normalised the first block's input.
    blocks = [replace(first, attention_norm=False), *others]
    return [embedding, *stack_of_blocks(params, config, blocks, head), head]


def _head(params: ParamStore, config: ModernBertConfig) -> Head:
    norm = Norm(params / "norm", config, bias=False)
    match config.head:
        case "lm":
            return MaskedHead(params, config, norm)
        case "classify":
            return PooledHead(params, config, norm)
        case "detect":
            return DetectionHead(params, config, HeadTransform(params, config, bias=False), norm)
        case "qa":
            return SpanHead(params, config, norm=norm, transform=HeadTransform(params, config, bias=False))
    return Head(config, norm=norm)


MODERNBERT = ModelSpec(
    layers=layers,
    row_kinds=("causal", "cloze", "mixed"),
    objective="masked_lm",
    settings=ModernBertConfig,
    template=("{cls} $A {sep}", "{cls} $A {sep} $B {sep}"),
    tasks={"classify": {}, "qa": {}},
    adapter=lambda config: "modernbert",
)
