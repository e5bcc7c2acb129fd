"""EuroBERT: an encoder of Llama's blocks, with an output layer of its own."""

from typing import Annotated, Literal

import torch.nn.functional as F
from torch import Tensor

from maskwork.config import ModelConfig
from maskwork.config.model import OnStart
from maskwork.model_parallel.linear import Linear
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.families.llama import decoder_head, llama_block
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.block import stack_of_blocks
from maskwork.models.layers.embeddings import PlainEmbedding
from maskwork.models.layers.heads import RowHead
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.token_meta import targets
from maskwork.models.settings import HeadSize, InitStd, KvHeads, RopeBase, Scaling, check_rotary
from maskwork.models.spec import ModelSpec


class EuroBertConfig(ModelConfig):
    activation: Literal["silu", "gelu", "gelu_tanh", "relu"] = "silu"
    init_std: InitStd = 0.02
    head_size: HeadSize
    kv_heads: KvHeads
    rope_base: RopeBase = 250_000.0
    rope_scaling: Scaling
    tied: bool = False
    """Use the embedding as the output layer."""
    pooling: Annotated[Literal["late", "mean", "first"], OnStart.DEFAULT] = "late"
    """Whether a classifier averages its logits over a row's tokens, reads the mean token, or reads the first."""

    def check(self) -> None:
        check_rotary(self)


class PooledHead(RowHead):
    """Classifies a row through a hidden layer with GELU."""

    def __init__(self, params: ParamStore, config: EuroBertConfig, norm: Norm) -> None:
        first = config.pooling == "first"
        super().__init__(config, output_positions=targets if first else None, pre_gathered=first, norm=norm)
        self.late = config.pooling == "late"
        self.hidden = Linear(params / "task.dense", config.width, config.width, config.init_std)
        self.output = Linear(params / "task.classes", config.width, len(config.labels), config.init_std)

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        """Logits, [rows, 1, classes]. The output layer is linear, so its inputs' mean gives its logits' mean."""
        x, tokens = self.read(states, ctx)
        pooled = tokens.mean(F.gelu(self.hidden(x))) if self.late else F.gelu(self.hidden(tokens.mean(x)))
        logits: Tensor = self.output(pooled)
        return logits[:, None]


def layers(params: ParamStore, config: EuroBertConfig) -> list[Layer]:
    embedding, norm = PlainEmbedding(params, config), Norm(params / "norm", config, rms=True)
    classifies = config.head == "classify"
    head = PooledHead(params, config, norm) if classifies else decoder_head(params, config, norm, config.tied)
    return [embedding, *stack_of_blocks(params, config, [llama_block(config)] * config.layers, head), head]


EUROBERT = ModelSpec(
    layers=layers,
    row_kinds=("cloze", "mixed"),
    objective="masked_lm",
    settings=EuroBertConfig,
    template=("{cls} $A {sep}", "{cls} $A {sep} $B {sep}"),
    tasks={"classify": {}},
    adapter=lambda config: "eurobert",
)
