"""The last layer of a model: it predicts, and turns predictions into a loss."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.parameters import Parameters
from maskwork.models.forward_pass import Pass
from maskwork.models.layers import Cost, Layer, Linear, Norm, Workload
from maskwork.models.streams import Readout, States, Stream, StreamOf, input_stream, picked, targets


class Loss(NamedTuple):
    total: Tensor
    """This micro-batch's part of the step's loss."""
    by_target: Tensor
    """Plain cross-entropies, [rows, targets]; zero where there is no label."""
    by_pair: Tensor | None = None
    """The same for `pair_label`, [rows]."""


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

    def entering(self, run: Pass) -> Stream:
        return run.once(picked, self.stream, self.readout)[0] if self.narrowed else run.once(self.stream)

    def forward(self, states: States, run: Pass) -> Loss:  # type: ignore[override]
        raise NotImplementedError("This model has no head to train.")

    def predict(self, states: States, run: Pass) -> Tensor:
        return self.read(states, run)[0]

    def read(self, states: States, run: Pass) -> tuple[Tensor, Stream]:
        """The backbone's output at the columns that this head reads, [rows, columns, width], on every rank."""
        stream, rows = run.once(self.stream), None
        if self.readout:
            stream, rows = run.once(picked, self.stream, self.readout)
        x = run.tensor.gather(states[-1], self.entering(run).tokens)
        if rows is not None and not self.narrowed:
            x = x.index_select(0, rows)
        if self.final_norm:
            x = self.final_norm(x, run.whole())
        if self.final_dropout:
            x = ops.dropout(x, run.drop("head.input", stream.places.flatten()))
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

    def transform(self, x: Tensor, run: Pass) -> Tensor:
        return x if self.scale == 1 else x * self.scale

    def forward(self, states: States, run: Pass) -> Loss:  # type: ignore[override]
        return self.loss(self.read(states, run)[0], run)

    def loss(self, x: Tensor, run: Pass) -> Loss:
        whole, labels = run.whole(), run.batch.labels
        x = whole.tensor.enter(self.transform(x.flatten(0, 1), whole), labels.numel())
        total, entropies = ops.linear_cross_entropy(
            x,
            self.table,
            self.bias,
            labels.flatten(),
            torch.full((len(x),), run.target_weight, device=x.device),
            vocab=ops.VocabShard(run.tensor.index * len(self.table), self.config.vocab_size or 0, run.tensor.group),
            label_smoothing=run.label_smoothing,
            unsmoothed=self.unsmoothed,
            z_loss=run.z_loss,
        )
        return Loss(total, entropies.view(labels.shape))

    def predict(self, states: States, run: Pass) -> Tensor:
        """Logits, [rows, targets, vocabulary]."""
        x = self.read(states, run)[0][:, -run.batch.targets.shape[1] :]
        logits: Tensor = ops.linear(self.transform(x.flatten(0, 1), run.whole()), self.table, self.bias)
        return run.tensor.gather_channels(logits)[:, : self.config.vocab_size].view(*x.shape[:2], -1)

    def cost(self, work: Workload) -> Cost:
        rows = work.targets * self.config.width
        return Cost(flops=2 * rows * (self.config.vocab_size or 0), gathered=3 * rows, exchanged=rows)


class ClassifierHead(Head):
    """Reads one token per row."""

    def __init__(
        self,
        make: Parameters,
        config: ModelConfig,
        squash: Callable[[Tensor], Tensor] | None,
        norm: Norm | None = None,
        final_dropout: bool = False,
    ) -> None:
        """Without `squash` there is no pooling layer, and no bias."""
        super().__init__(config, input_stream, targets, True, norm, final_dropout)
        self.squash = squash
        self.pooler = Linear(make / "pooler", config.width, config.width, config.init_std) if squash else None
        self.output = Linear(
            make / "task.classes", config.width, len(config.labels), config.init_std, bias=bool(squash)
        )

    def forward(self, states: States, run: Pass) -> Loss:  # type: ignore[override]
        losses = cross_entropy(self.predict(states, run), run.batch.labels)
        return Loss(losses.sum() * run.target_weight, losses.detach())

    def predict(self, states: States, run: Pass) -> Tensor:
        """Logits, [rows, 1, classes]."""
        x, stream = self.read(states, run)
        if self.pooler and self.squash:
            x = ops.dropout(self.squash(self.pooler(x[:, 0])), run.drop("head.pooled", stream.places[:, 0]))[:, None]
        logits: Tensor = self.output(x)
        return logits
