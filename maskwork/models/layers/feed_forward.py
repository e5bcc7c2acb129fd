"""The feed-forward network of a transformer block."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.linear import ColumnParallelLinear, RowParallelLinear, project_into_tp_region
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.recomputation import cheap
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import States
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.stack import Stack
from maskwork.models.layers.sublayer import Branch


class FeedForward(Branch):
    """The MLP: `down_proj(activation(up_proj(x)))`, where a gated one multiplies the activation by `gate(x)`.

    Its `inner` size is by default `model.ffn`.
    """

    needs_whole_rows = False

    def __init__(
        self,
        params: ParamStore,
        config: ModelConfig,
        stack: Stack,
        *,
        inner: int | None = None,
        gated: bool = False,
        bias: bool = True,
        inner_dropout: bool = False,
        up_std: float | None = None,
        down_std: float | None = None,
    ) -> None:
        super().__init__(params, stack)
        self.activation, self.inner_dropout = config.activation, inner_dropout
        width, inner = config.width, inner or config.ffn
        self.width, self.inner, self.local_inner = width, inner, inner // params.tp_size
        up_std, down_std = up_std or config.weight_std, down_std or config.weight_std
        self.up_proj = ColumnParallelLinear(params / "expand", width, inner, up_std, bias)
        self.gate = ColumnParallelLinear(params / "gate", width, inner, up_std, bias=False) if gated else None
        self.down_proj = RowParallelLinear(params / "contract", inner, width, down_std, bias)

    def forward(self, x: Tensor, states: States, ctx: ForwardContext) -> tuple[Tensor, Tensor | None]:
        tokens = self.stack.tokens(ctx)
        layers = (self.up_proj, self.gate) if self.gate else (self.up_proj,)
        up, *gate = project_into_tp_region(x, tokens.count, ctx.tp, *layers, bias=False)
        drop = None
        if self.inner_dropout:
            drop = ctx.drop(f"{self.name}.inner", tokens.dropout_ids.flatten(), ctx.tp.rank * up.shape[1])
        op = self.down_proj.matmul.activation if self.down_proj.matmul else ops.activation
        activated = partial(op, up, self.up_proj.bias, self.activation, gate=gate[0] if gate else None, drop=drop)
        update: tuple[Tensor, Tensor | None] = self.down_proj(cheap(activated(), activated), ctx.tp)
        return update

    def last_weight(self) -> Tensor:
        return self.down_proj.weight

    def cost(self, work: Workload) -> Cost:
        tokens = self.stack.lengths(work).tokens
        # Each projection has `inner` values a token on its wide side, and they are kept.
        wide = (3 if self.gate else 2) * tokens * self.inner
        return Cost(
            flops=2 * wide * self.width,
            by_channel=wide,
            cheap_by_channel=tokens * self.inner,  # the activation's output
            gathered=tokens * self.width,  # the up projection's input
            exchanged=2 * tokens * self.width,  # the input's gradient, and the output
        )

    def op_shapes(self, shapes: ops.OpShapes) -> ops.OpShapes:
        return replace(
            shapes,
            ffn=self.local_inner,
            activation=self.activation,
            gated=self.gate is not None,
            feed_forward_bias=self.down_proj.bias is not None,
            inner_dropout=self.inner_dropout,
        )
