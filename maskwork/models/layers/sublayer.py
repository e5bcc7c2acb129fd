"""The residual connection, which joins a branch such as attention to the hidden states."""

from dataclasses import replace

from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import States, Update
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.stack import ENCODER, Stack


class Branch(nn.Module):
    """What a sublayer adds to the hidden states: attention, a feed-forward network, or a module of your own.

    It reads the tokens of `stack`. It may compute only some of them, which are then `kept`.
    """

    needs_whole_rows = True
    """Whether it mixes a row's tokens. Under context parallelism every peer then runs it on all of them."""

    def __init__(self, params: ParamStore, stack: Stack, kept: Stack | None = None) -> None:
        super().__init__()
        self.name, self.stack, self.kept = params.prefix, stack, kept or stack
        self.memory_shapes: dict[str, tuple[int, ...]] = {}

    def forward(self, x: Tensor, states: States, ctx: ForwardContext) -> tuple[Tensor, Tensor | None]:
        """The update [tokens, width], and a bias that is still to be added to it, as `RowParallelLinear` gives them."""
        raise NotImplementedError

    def cost(self, work: Workload) -> Cost:
        """For one typical row. Without it, pipeline stages are balanced as if the branch were free."""
        return Cost()

    def op_shapes(self, shapes: ops.OpShapes) -> ops.OpShapes:
        """Its block's shapes so far, with what this branch asks of the ops."""
        return shapes

    def last_weight(self) -> Tensor | None:
        """The weight of the product that gives the update, if nothing but the sum reads that."""
        return None

    def reconfigure(self, config: ModelConfig) -> None:
        """Take up the settings that a phase of a run may change."""


class Sublayer(nn.Module):
    """`x + dropout(branch(norm(x)))`; or without `pre_norm`, `norm(x + dropout(branch(x)))`.

    Bias, dropout, sum and norm are one op. So a pre-norm sublayer leaves its update pending, for the next norm to add.
    An `output_norm` acts on the branch's result, before dropout.
    """

    def __init__(
        self,
        norm: Norm | None,
        branch: Branch,
        pre_norm: bool = True,
        drops: bool = True,
        output_norm: Norm | None = None,
    ) -> None:
        super().__init__()
        self.norm, self.branch, self.pre_norm, self.drops = norm, branch, pre_norm, drops
        self.output_norm = output_norm

    def forward(self, states: States, ctx: ForwardContext) -> States:
        branch, stack, kept = self.branch, self.branch.stack, self.branch.kept
        residual, x = self._residual_and_input(states, ctx)
        if branch.needs_whole_rows and ctx.cp.size > 1:
            values, bias = self._on_whole_rows(x, states, ctx)
        else:
            values, bias = branch(x, states, ctx)
        if self.output_norm:
            values, bias = self.output_norm(values if bias is None else values + bias, ctx.tp), None
        if kept is not stack:
            residual = ctx.tp.scatter(kept.select(ctx.tp.gather(residual, stack.tokens(ctx).count), ctx))
        drop = ctx.drop(branch.name, kept.tokens(ctx).local_dropout_ids(ctx)) if self.drops else None
        if self.norm and not self.pre_norm:
            residual, x = self.norm.fused_add_norm(values, bias, residual, drop, ctx.tp, post_norm=True)
            return stack.write(states, residual)._replace(next_input=x)
        return stack.write(states, residual)._replace(pending=Update(stack.field, values, bias, drop))

    def _on_whole_rows(self, x: Tensor, states: States, ctx: ForwardContext) -> tuple[Tensor, Tensor | None]:
        """The branch as it would run without context parallelism, and this rank's share of its update."""
        stack, kept, tp = self.branch.stack, self.branch.kept.whole_rows(ctx), ctx.tp
        if stack.cross_attends:
            states = states._replace(hidden=ENCODER.gather(states.hidden, ctx).flatten(0, 1))
        whole = stack.gather(tp.gather(x, stack.tokens(ctx).count), ctx)
        values, bias = self.branch(tp.scatter(whole.flatten(0, 1)), states, ctx.uncut())
        return tp.scatter(ctx.cp.share(tp.gather(values, kept.count).unflatten(0, kept.shape)).flatten(0, 1)), bias

    def _residual_and_input(self, states: States, ctx: ForwardContext) -> tuple[Tensor, Tensor]:
        """Coming from one op, their gradients are summed in its kernel."""
        stack = self.branch.stack
        if self.norm and self.pre_norm:
            return self.norm.after(stack.residual(states), states.pending, ctx.tp)
        residual = stack.read(states)
        return residual, residual if states.next_input is None else states.next_input

    def cost(self, work: Workload, width: int) -> Cost:
        lengths = self.branch.kept.lengths(work)
        norms = 2 if self.output_norm else 1  # Each keeps its input.
        own = Cost(by_token=norms * lengths.tokens * width, output=(lengths.tokens + lengths.other_stack) * width)
        if self.norm and self.pre_norm and self.branch.kept is self.branch.stack:
            own = own._replace(cheap_gathered=lengths.tokens * width)
        return self.branch.cost(work).then(own)

    def op_shapes(self, shapes: ops.OpShapes) -> ops.OpShapes:
        if self.norm:
            shapes = replace(
                shapes, pre_norm=self.pre_norm, rms_norm=self.norm.rms, norm_bias=self.norm.bias is not None
            )
        return self.branch.op_shapes(shapes)
