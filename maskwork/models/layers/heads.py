"""The last layer of a model: it predicts, and turns predictions into a loss."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.forward_context import ForwardContext
from maskwork.models.layers.base import Cost, Layer, Linear, Norm, Workload
from maskwork.models.layers.token_meta import Readout, States, StreamOf, TokenMeta, input_stream, picked, targets


class Loss(NamedTuple):
    """What a head returns in training."""

    total: Tensor
    """This micro-batch's part of the step's loss."""
    terms: dict[str, Tensor]
    """By loss term, the unweighted losses [rows, targets], for reporting. Zero where there is no label."""

    @classmethod
    def of(cls, ctx: ForwardContext, term: str, losses: Tensor) -> "Loss":
        return cls((losses * ctx.loss_weights(term)).sum(), {term: losses.detach()})

    def plus(self, other: "Loss") -> "Loss":
        return Loss(self.total + other.total, self.terms | other.terms)


class Head(Layer):
    """By itself, it gives the backbone's output."""

    def __init__(
        self,
        config: ModelConfig,
        stream: StreamOf = input_stream,
        readout: Readout | None = None,
        narrowed: bool = False,
        norm: Norm | None = None,
        final_dropout: bool = False,
    ) -> None:
        """`narrowed` says that the last block has already kept only the columns of `readout`."""
        super().__init__("head")
        self.config, self.stream, self.readout, self.narrowed = config, stream, readout, narrowed
        self.final_norm, self.final_dropout = norm, final_dropout

    def entering(self, ctx: ForwardContext) -> TokenMeta:
        return ctx.cached(picked, self.stream, self.readout)[0] if self.narrowed else ctx.cached(self.stream)

    def forward(self, states: States, ctx: ForwardContext) -> Loss:  # type: ignore[override]
        raise NotImplementedError("This model has no head to train.")

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        return self.read(states, ctx)[0]

    def read(self, states: States, ctx: ForwardContext) -> tuple[Tensor, TokenMeta]:
        """The backbone's output at the columns that this head reads, [rows, columns, width], on every rank."""
        stream, rows = ctx.cached(self.stream), None
        if self.readout:
            stream, rows = ctx.cached(picked, self.stream, self.readout)
        x = ctx.tp.gather(states[-1], self.entering(ctx).tokens)
        if rows is not None and not self.narrowed:
            x = x.index_select(0, rows)
        if self.final_norm:
            x = self.final_norm(x, ctx.whole())
        if self.final_dropout:
            x = ops.dropout(x, ctx.drop("head.input", stream.places.flatten()))
        return x.view(*stream.places.shape, -1), stream

    def cost(self, work: Workload) -> Cost:
        return Cost()


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Over the last dimension; zero where the label is negative."""
    losses = F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten().clamp(min=0), reduction="none")
    return torch.where(labels >= 0, losses.view(labels.shape), 0)


class LanguageHead(Head):
    """Logits only at the targets, fused with the loss, over a sharded vocabulary."""

    scale = 1.0
    unsmoothed: int | None = None

    def project_with(self, table: Tensor, bias: Tensor | None) -> "LanguageHead":
        self.table, self.bias = table, bias
        return self

    def transform(self, x: Tensor, ctx: ForwardContext) -> Tensor:
        return x if self.scale == 1 else x * self.scale

    def forward(self, states: States, ctx: ForwardContext) -> Loss:  # type: ignore[override]
        return self.loss(self.read(states, ctx)[0], ctx)

    def loss(self, x: Tensor, ctx: ForwardContext) -> Loss:
        whole, labels = ctx.whole(), ctx.batch.labels
        x = whole.tp.copy_to_tp_region(self.transform(x.flatten(0, 1), whole), labels.numel())
        total, entropies = ops.linear_cross_entropy(
            x,
            self.table,
            self.bias,
            labels.flatten(),
            ctx.loss_weights("target").flatten(),
            vocab=ops.VocabShard(ctx.tp.index * len(self.table), self.config.vocab_size or 0, ctx.tp.group),
            label_smoothing=ctx.label_smoothing,
            unsmoothed=self.unsmoothed,
            z_loss=ctx.z_loss,
        )
        return Loss(total, {"target": entropies.view(labels.shape)})

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        """Logits, [rows, targets, vocabulary]."""
        x = self.read(states, ctx)[0][:, -ctx.batch.targets.shape[1] :]
        logits: Tensor = ops.linear(self.transform(x.flatten(0, 1), ctx.whole()), self.table, self.bias)
        return ctx.tp.gather_channels(logits)[:, : self.config.vocab_size].view(*x.shape[:2], -1)

    def cost(self, work: Workload) -> Cost:
        rows = work.targets * self.config.width
        return Cost(flops=2 * rows * (self.config.vocab_size or 0), gathered=3 * rows, exchanged=rows)


class ClassifierHead(Head):
    """Reads one token per row."""

    def __init__(
        self,
        params: ParamStore,
        config: ModelConfig,
        squash: Callable[[Tensor], Tensor] | None,
        norm: Norm | None = None,
        final_dropout: bool = False,
    ) -> None:
        """Without `squash` there is no pooling layer, and no bias."""
        super().__init__(config, input_stream, targets, True, norm, final_dropout)
        self.squash = squash
        self.pooler = Linear(params / "pooler", config.width, config.width, config.init_std) if squash else None
        self.output = Linear(
            params / "task.classes", config.width, len(config.labels), config.init_std, bias=bool(squash)
        )

    def forward(self, states: States, ctx: ForwardContext) -> Loss:  # type: ignore[override]
        losses = cross_entropy(self.predict(states, ctx), ctx.batch.labels)
        return Loss.of(ctx, "target", losses)

    def predict(self, states: States, ctx: ForwardContext) -> Tensor:
        """Logits, [rows, 1, classes]."""
        x, stream = self.read(states, ctx)
        if self.pooler and self.squash:
            x = ops.dropout(self.squash(self.pooler(x[:, 0])), ctx.drop("head.pooled", stream.places[:, 0]))[:, None]
        logits: Tensor = self.output(x)
        return logits
