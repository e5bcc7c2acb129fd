"""The last layer of a model: it predicts, and turns predictions into a loss."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwork import ops
from maskwork.batch import PADDING
from maskwork.config import ModelConfig
from maskwork.model_parallel.linear import Linear
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.vocab_parallel import TeacherOutput, VocabParallelOutput
from maskwork.models.forward_context import TEACHER, ForwardContext
from maskwork.models.layers.base import Layer, States
from maskwork.models.layers.cost import Cost, Workload
from maskwork.models.layers.norm import Norm
from maskwork.models.layers.stack import SINGLE_STACK, Stack
from maskwork.models.layers.token_meta import OutputPositions, TokenMeta, targets
from maskwork.models.losses import DISTILLATION, TARGET, Loss, LossTerm

EXCLUDED = -1e30
"""The logit of a token at which no answer may start or end."""


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Over the last dimension; zero where the label is negative."""
    losses = F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten().clamp(min=0), reduction="none")
    return torch.where(labels >= 0, losses.view(labels.shape), 0)


def loss_of_shares(total: Tensor, terms: dict[str, Tensor], ctx: ForwardContext) -> Loss:
    """A head's `Loss` from this context peer's: the weighted sum over its share of the targets, and their losses."""
    if ctx.cp.size == 1:
        return Loss(total, terms)
    whole = ctx.cp.gather(torch.stack(list(terms.values()), 2).detach(), ctx.batch.labels.shape[1])
    return Loss(total * ctx.cp.size, dict(zip(terms, whole.unbind(2), strict=True)))


class HeadTransform(nn.Module):
    """A dense layer, the activation and a norm: what BERT and ModernBERT put before their output layers."""

    def __init__(
        self,
        params: ParamStore,
        config: ModelConfig,
        bias: bool = True,
        *,
        inputs: int | None = None,
        name: str = "head",
        normed: bool = True,
    ) -> None:
        super().__init__()
        self.activation, params = config.activation, params / name
        self.dense = Linear(params / "dense", inputs or config.width, config.width, config.weight_std, bias)
        self.norm = Norm(params / "norm", config, bias=bias) if normed else None

    def forward(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        x = ops.activation(self.dense.forward_no_bias(x), self.dense.bias, self.activation)
        return self.norm(x, ctx.tp.without_sp()) if self.norm else x


class Head(Layer):
    """The base of all heads. By itself it has no loss, and predicts the stack's output.

    It reads the tokens at `output_positions`, or all of them. With `pre_gathered`, the last block has been given
    the same positions and has dropped the other tokens already.
    """

    loss_terms: tuple[LossTerm, ...] = (TARGET,)

    def __init__(
        self,
        config: ModelConfig,
        stack: Stack = SINGLE_STACK,
        output_positions: OutputPositions | None = None,
        pre_gathered: bool = False,
        norm: Norm | None = None,
        final_dropout: bool = False,
    ) -> None:
        super().__init__("head")
        self.config, self.stack = config, stack
        self.output_positions, self.pre_gathered = output_positions, pre_gathered
        self.final_norm, self.final_dropout = norm, final_dropout
        self.takes_pending = norm is not None

    @property
    def kept(self) -> Stack:
        """The tokens that it reads."""
        return self.stack.only(self.output_positions)

    def incoming_tokens(self, ctx: ForwardContext) -> TokenMeta:
        return (self.kept if self.pre_gathered else self.stack).tokens(ctx)

    def forward(self, states: States, ctx: ForwardContext) -> Loss | Tensor:  # type: ignore[override]
        return ctx.readout(self, states, ctx) if ctx.readout else self.losses(states, ctx)

    def losses(self, states: States, ctx: ForwardContext) -> Loss:
        raise NotImplementedError("This model has no head to train.")

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        x, _ = self.read(states, ctx)
        return x

    def read(self, states: States, ctx: ForwardContext) -> tuple[Tensor, TokenMeta]:
        """The stack's output at this head's tokens, [rows, count, width], on every rank; and those tokens."""
        (x, _), tokens = self.read_share(states, ctx), self.kept.whole_rows(ctx)
        return ctx.cp.gather(x, tokens.shape[1]), tokens

    def read_share(self, states: States, ctx: ForwardContext) -> tuple[Tensor, TokenMeta]:
        """`read`, but only this context peer's share of each row, for work that is done token by token."""
        kept = self.kept
        if self.final_norm:
            _, x = self.final_norm.after(self.stack.residual(states), states.pending, ctx.tp)
        else:
            x = self.stack.read(states)
        x, tokens = ctx.tp.gather(x, self.incoming_tokens(ctx).count), kept.tokens(ctx)
        if not self.pre_gathered:
            x = kept.select(x, ctx)
        if self.final_dropout:
            x = ops.dropout(x, ctx.drop("head.input", tokens.dropout_ids.flatten()))
        return x.view(*tokens.shape, -1), tokens

    def cost(self, work: Workload) -> Cost:
        return Cost()


def predictions(head: Head, states: States, ctx: ForwardContext) -> Tensor:
    """The `Readout` of what a head predicts."""
    return head.predict(states, ctx)


class LanguageHead(Head):
    """Predicts tokens. Logits are computed only at the targets, fused with the loss, over a sharded vocabulary."""

    input_scale = 1.0
    label_smoothing = z_loss = 0.0
    """The step sets them. They shape the gradient, and are not in the reported loss."""
    unsmoothed: int | None = None
    """A token id to which label smoothing gives nothing."""

    def __init__(
        self,
        config: ModelConfig,
        output: VocabParallelOutput,
        stack: Stack = SINGLE_STACK,
        output_positions: OutputPositions = targets,
        pre_gathered: bool = False,
        norm: Norm | None = None,
        final_dropout: bool = False,
    ) -> None:
        super().__init__(config, stack, output_positions, pre_gathered, norm, final_dropout)
        self.output = output
        self.teacher: TeacherOutput | None = None
        """Distillation sets it, and gives its input with each micro-batch that is to learn from it."""

    def transform(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        """What comes between the stack's output and the output layer."""
        return x if self.input_scale == 1 else x * self.input_scale

    def losses(self, states: States, ctx: ForwardContext) -> Loss:
        if type(self).loss is LanguageHead.loss:  # Another loss may need whole rows.
            return self._loss_of_share(self.read_share(states, ctx)[0], ctx)
        return self.loss(self.read(states, ctx)[0], ctx)

    def loss(self, x: Tensor, ctx: ForwardContext) -> Loss:
        """From the stack's output at the targets, as `read` gives it."""
        return self._loss_of_share(ctx.cp.share(x), ctx)

    def _loss_of_share(self, x: Tensor, ctx: ForwardContext) -> Loss:
        labels = ctx.cp.share(ctx.batch.labels, PADDING)
        x, weights = self.transform(x.flatten(0, 1), ctx), ctx.cp.share(ctx.loss_weights(TARGET)).flatten()
        options = {"label_smoothing": self.label_smoothing, "unsmoothed": self.unsmoothed, "z_loss": self.z_loss}
        if self.teacher and TEACHER in ctx.given:
            teacher = self.teacher.logits(ctx.given[TEACHER], ctx.cp.share(ctx.loss_weights(DISTILLATION)).flatten())
            total, *losses = self.output.distillation(x, labels.flatten(), weights, ctx.tp, teacher, **options)
        else:
            total, *losses = self.output.cross_entropy(x, labels.flatten(), weights, ctx.tp, **options)
        terms = zip((TARGET, DISTILLATION), losses, strict=False)
        return loss_of_shares(total, {term.name: each.view(labels.shape) for term, each in terms}, ctx)

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        """Logits, [rows, targets, vocabulary]."""
        rows, count = ctx.batch.targets.shape
        x, _ = self.read(states, ctx)
        # A head may read other tokens before the targets, as BERT's reads CLS.
        x = x[:, -count:].flatten(0, 1)
        return self.output.logits(self.transform(x, ctx), ctx.tp).view(rows, count, -1)

    def cost(self, work: Workload) -> Cost:
        size = work.targets * self.config.width
        # It keeps the input of its norm or transform, the output layer's input, and that input's gradient.
        return Cost(flops=2 * size * self.output.vocab_size, gathered=3 * size, exchanged=size)


class RowHead(Head):
    """The base of classifiers, which predict [rows, 1, classes]. As in transformers, one output is a regression."""

    def losses(self, states: States, ctx: ForwardContext) -> Loss:
        outputs, batch = self.predict(states, ctx), ctx.batch
        if outputs.shape[2] > 1:
            return ctx.loss(TARGET, cross_entropy(outputs, batch.labels))
        errors = outputs[:, :, 0].float() - batch.score[:, None]
        return ctx.loss(TARGET, torch.where(batch.labels >= 0, errors.square(), 0))


class ClassifierHead(RowHead):
    """Classifies each row by one of its tokens. Without `pooler_activation` there is no pooling layer, and no bias."""

    def __init__(
        self,
        params: ParamStore,
        config: ModelConfig,
        pooler_activation: Callable[[Tensor], Tensor] | None,
        norm: Norm | None = None,
        final_dropout: bool = False,
    ) -> None:
        super().__init__(config, output_positions=targets, pre_gathered=True, norm=norm, final_dropout=final_dropout)
        width, std, pools = config.width, config.weight_std, pooler_activation is not None
        self.pooler_activation = pooler_activation
        self.pooler = Linear(params / "pooler", width, width, std) if pools else None
        self.output = Linear(params / "task.classes", width, len(config.labels), std, bias=pools)

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        """Logits, [rows, targets, classes]."""
        x, tokens = self.read(states, ctx)
        if self.pooler and self.pooler_activation:
            pooled = self.pooler_activation(self.pooler(x.flatten(0, 1)))
            x = ops.dropout(pooled, ctx.drop("head.pooled", tokens.dropout_ids.flatten())).view(x.shape)
        logits: Tensor = self.output(x)
        return logits


class SpanHead(Head):
    """Extractive question answering. A row's labels are its answer's first and last token."""

    def __init__(
        self,
        params: ParamStore,
        config: ModelConfig,
        final_dropout: bool = False,
        norm: Norm | None = None,
        transform: HeadTransform | None = None,
    ) -> None:
        super().__init__(config, norm=norm, final_dropout=final_dropout)
        self.transform = transform
        self.output = Linear(params / "task.span", config.width, 2, config.weight_std)

    def losses(self, states: States, ctx: ForwardContext) -> Loss:
        return ctx.loss(TARGET, self.span_losses(states, ctx, ctx.batch.labels))

    def span_losses(self, states: States, ctx: ForwardContext, spans: Tensor) -> Tensor:
        """The cross-entropies of each row's given start and end, [rows, 2]."""
        return cross_entropy(self.predict(states, ctx), spans)

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        """Start and end logits, [rows, 2, length]."""
        x, tokens = self.read(states, ctx)
        if self.transform:
            x = self.transform(x.flatten(0, 1), ctx).view(x.shape)
        logits: Tensor = self.output(x).float().transpose(1, 2)
        return logits.masked_fill(tokens.document[:, None] < 0, EXCLUDED)
