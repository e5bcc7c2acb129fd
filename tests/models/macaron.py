from dataclasses import dataclass

import torch
from pydantic import PositiveInt

from maskwork import ModelSpec
from maskwork import layers as L


class MacaronConfig(L.ModelConfig):
    init_std: L.InitStd = 0.02
    rope_base: L.RopeBase = 10_000.0
    adapter_size: PositiveInt = L.derived(lambda model, run: model.width // 2)
    """Inner size of the network before attention; by default half the width."""


class SquaredRelu(L.Branch):
    def __init__(self, params, config, stack):
        super().__init__(params, stack)
        self.up = L.ColumnParallelLinear(params / "up", config.width, config.adapter_size, config.init_std)
        self.down = L.RowParallelLinear(params / "down", config.adapter_size, config.width, config.init_std)

    def forward(self, x, states, ctx):
        (inner,) = L.project_into_tp_region(x, self.stack.tokens(ctx).count, ctx.tp, self.up)
        return self.down(torch.relu(inner).square(), ctx.tp)


@dataclass(frozen=True)
class MacaronBlock(L.BlockConfig):
    def sublayers(self, params, config, stack, kept, positions):
        own = params / "adapter"
        first = L.Sublayer(self.norm(own, config), SquaredRelu(own, config, stack))
        return [first, *super().sublayers(params, config, stack, kept, positions)]


def layers(params, config):
    block = MacaronBlock(pre_norm=True, rotary=True)
    blocks = [L.Block(params / f"blocks.{index}", config, block) for index in range(config.layers)]
    norm = L.Norm(params / "norm", config)
    if config.head == "lm":
        head = L.LanguageHead(config, L.VocabParallelOutput(params, config, config.init_std), norm=norm)
    else:
        head = L.Head(config, norm=norm)
    return [L.PlainEmbedding(params, config), *blocks, head]


MACARON = ModelSpec(
    layers=layers, settings=MacaronConfig, row_kinds=("causal",), objective="causal_lm", causal=True, decoding="causal"
)
