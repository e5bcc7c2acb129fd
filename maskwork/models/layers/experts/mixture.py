"""A mixture of experts, in the place of a block's feed-forward network."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from maskwork import ops
from maskwork.errors import UserError
from maskwork.model_parallel.expert_parallel import ExpertExchange
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.recomputation import cheap, cheap_from
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import States
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.experts.assignments import Assignments
from maskwork.models.layers.experts.router import Router
from maskwork.models.layers.experts.settings import ExpertsConfig
from maskwork.models.layers.stack import Stack
from maskwork.models.layers.sublayer import Branch


class MixtureOfExperts(Branch):
    """The weighted sum of a few gated networks for each token. None is dropped, so no token affects another.

    Padding is routed too, and no shape depends on the data. Tensor ranks share out each expert as they would a
    `FeedForward`, whose names its tensors have.
    """

    needs_whole_rows = False

    def __init__(
        self, params: ParamStore, config: ExpertsConfig, stack: Stack, up_std: float | None, down_std: float | None
    ) -> None:
        super().__init__(params, stack)
        self.activation, self.width, self.inner = config.activation, config.width, config.expert_inner
        self.experts, self.per_token = config.experts, config.experts_per_token
        self.local_inner, remainder = divmod(self.inner, params.tp_size)
        if remainder:
            raise UserError(f"parallel.tensor={params.tp_size} must divide the size of an expert, {self.inner}.")
        self.router, self.exchange = Router(params, config, stack), ExpertExchange()
        stacked = partial((params / "experts").experts, count=self.experts, width=self.inner, hidden=self.width)
        self.up_proj, self.gate = (stacked(name, std=up_std or config.weight_std) for name in ("expand", "gate"))
        self.down_proj = stacked("contract", std=down_std or config.weight_std, transposed=True)

    def forward(self, x: Tensor, states: States, ctx: ForwardContext) -> tuple[Tensor, Tensor | None]:
        tp, count = ctx.tp, self.stack.tokens(ctx).count
        if tp.size > 1:
            x = cheap_from(x, tp.copy_to_tp_region(x, count), partial(tp.gather, num_tokens=count))
        choice = self.router(x, ctx)
        assignments = Assignments(choice.experts, self.experts)
        rows = cheap_from(x, assignments.repeat(x), assignments.repeat)
        route = self.exchange.route(assignments.counts)
        outputs = route.combine(self._experts(route.dispatch(rows), route.ends))
        return tp.reduce_from_tp_region(assignments.weighted_sum(outputs, choice.weights)), None

    def _experts(self, rows: Tensor, ends: Tensor) -> Tensor:
        up, gate = ops.grouped_linears(rows, [self.up_proj, self.gate], ends)
        activated = partial(ops.activation, up, None, self.activation, gate=gate)
        (outputs,) = ops.grouped_linears(cheap(activated(), activated), [self.down_proj], ends, transposed=True)
        return outputs

    def cost(self, work: Workload) -> Cost:
        """Only the chosen experts compute."""
        tokens = self.stack.lengths(work).tokens
        rows = tokens * self.per_token
        expert_flops = 2 * 3 * rows * self.inner * self.width
        return Cost(
            flops=expert_flops + 2 * tokens * self.experts * self.width,
            expert_flops=expert_flops,
            routed=4 * rows * self.width,
            by_channel=3 * rows * self.inner,
            cheap_by_channel=rows * self.inner,  # the activation's output
            # The router's input, the experts' inputs and outputs, and the logits and probabilities in fp32.
            gathered=(tokens + 2 * rows) * self.width + 4 * tokens * self.experts,
            cheap_gathered=rows * self.width,  # the experts' inputs
            exchanged=2 * tokens * self.width,  # the input's gradient, and the output
            workspace=2 * rows * max(self.width, self.inner),  # two gradients of the rows at a time
        )

    def op_shapes(self, shapes: ops.OpShapes) -> ops.OpShapes:
        gated = replace(shapes, activation=self.activation, gated=True, feed_forward_bias=False)
        return replace(gated, ffn=self.local_inner, experts=self.experts)
