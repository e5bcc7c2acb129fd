"""A user's family with a branch that mixes a row's tokens, written without a thought of context parallelism."""

from dataclasses import dataclass, replace

from maskwork import layers as L
from maskwork.models.losses import LossTerm
from tests.models.macaron import MACARON

SIZE = LossTerm("size", per="scored_tokens", weight=5.0)


class RunningSum(L.Branch):
    """It also has a loss for each row, which no share of the row could give."""

    loss_terms = (SIZE,)

    def __init__(self, params, config, stack):
        super().__init__(params, stack)
        self.up = L.ColumnParallelLinear(params / "up", config.width, 8, 0.2)
        self.down = L.RowParallelLinear(params / "down", 8, config.width, config.init_std)

    def forward(self, x, states, ctx):
        tokens = self.stack.tokens(ctx)
        (inner,) = L.project_into_tp_region(x, tokens.count, ctx.tp, self.up)
        update, bias = self.down(inner.unflatten(0, tokens.shape).cumsum(1).flatten(0, 1), ctx.tp)
        whole = ctx.tp.gather(update, tokens.count).unflatten(0, tokens.shape)
        ctx.add_loss(SIZE, tokens.mean(whole).square().sum(1, keepdim=True))
        return update, bias


@dataclass(frozen=True)
class MixingBlock(L.BlockConfig):
    def sublayers(self, params, config, stack, kept, positions):
        first = L.Sublayer(self.norm(params / "sum", config), RunningSum(params / "sum", config, stack))
        return [first, *super().sublayers(params, config, stack, kept, positions)]


def layers(params, config):
    embedding, *blocks, head = MACARON.layers(params, config)
    return [embedding, L.Block(params / "mixing", config, MixingBlock(pre_norm=True, rotary=True)), *blocks, head]


MIXING = replace(MACARON, layers=layers)
