"""The step of `contrastive`: each query's negatives are the whole global batch's, by gradient caching.

A first pass keeps only the texts' vectors. The loss and its gradient are computed from all replicas' vectors. The usual
passes then carry each vector's gradient back through the model (Gao et al., 2021).
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.config import Config
from maskwork.config.methods.embedder import ContrastiveSettings, Pooling
from maskwork.errors import UserError
from maskwork.models import ForwardContext, Model
from maskwork.models.forward_context import MAIN
from maskwork.models.layers.base import States
from maskwork.models.layers.cost import Workload
from maskwork.models.layers.heads import Head
from maskwork.models.layers.stack import ENCODER
from maskwork.models.losses import TARGET, Loss
from maskwork.models.model import READOUT, Output
from maskwork.steps.contrastive_loss import Replicas, contrastive_loss
from maskwork.steps.step import Engine, Step


class ContrastiveStep(Step):
    """Trains an embedder on the rows of `objectives/contrastive.py`. A row's loss is reported at its query."""

    def __init__(self, model: Model, settings: Any = None) -> None:
        super().__init__(model, settings)
        self._objective, self._rows = ContrastiveSettings(), 0

    @classmethod
    def check(cls, phases: Sequence[Config]) -> None:
        first = phases[0]
        embedder = ContrastiveSettings.of(first.objective).embedder
        if embedder.pooling == "first" and first.model.is_causal:
            raise UserError("In a causal model the first token sees no other. Set objective.pooling to mean or last.")
        if first.data.pairs:
            raise UserError("data.pairs scores a language model, and an embedder is none. Leave it out.")
        for phase in phases:
            settings = ContrastiveSettings.of(phase.objective)
            if settings.embedder != embedder:
                raise UserError(
                    "An embedder's pooling and prompts hold for its whole run. To change them, start a second run with "
                    "model.init_from."
                )
            if max(settings.sizes, default=0) > first.model.width:
                raise UserError(f"objective.sizes cannot exceed the model's width, {first.model.width}.")
            if any(source.objective for source in (*phase.data.train, *phase.data.valid.values())):
                raise UserError("Under `contrastive`, a source takes no 'objective' of its own. Use a phase.")

    def begin_phase(self, config: Config) -> None:
        super().begin_phase(config)
        self._objective, self._rows = ContrastiveSettings.of(config.objective), config.batch.global_size

    def reads_ahead(self) -> Container[str]:
        return [MAIN]

    def waiting(self, work: Workload) -> float:
        """The vectors and their gradients, in fp32."""
        return 4 * work.targets * self.model.config.width

    def run(self, engine: Engine, micro_batches: Sequence[ForwardContext], learn: bool) -> list[Output]:
        if not learn:
            return self._validate(engine, micro_batches)
        if len(micro_batches[0].batch) == self._rows:  # It sees every negative, so one pass will do.
            return super().run(engine, [replace(micro_batches[0], readout=self.whole_loss)], learn)
        if vectors := self.read_ahead(engine, micro_batches, self.vectors):
            results = zip(micro_batches, *self._losses(engine, micro_batches, vectors), strict=True)
            micro_batches = [
                replace(ctx, given={"losses": losses, "gradients": gradients}, readout=self.cached_loss)
                for ctx, losses, gradients in results
            ]
        return super().run(engine, micro_batches, learn)

    def vectors(self, head: Head, states: States, ctx: ForwardContext) -> Tensor:
        assert self._objective.pooling
        return pooled(head, states, ctx, self._objective.pooling)

    def cached_loss(self, head: Head, states: States, ctx: ForwardContext) -> Loss:
        return _carrying(self.vectors(head, states, ctx), ctx.given["losses"], ctx.given["gradients"], ctx)

    def whole_loss(self, head: Head, states: States, ctx: ForwardContext) -> Loss:
        vectors = self.vectors(head, states, ctx)
        return _carrying(vectors, *contrastive_loss(vectors, ctx.batch.labels, self._objective), ctx)

    def _validate(self, engine: Engine, micro_batches: Sequence[ForwardContext]) -> list[Output]:
        outputs = engine.forward([replace(ctx, readout=self.vectors) for ctx in micro_batches])
        if not engine.model.head:
            return outputs
        losses, _ = self._losses(engine, micro_batches, [output.tensors[READOUT] for output in outputs])
        return [
            Output(None, output.terms | {TARGET.name: own}, {}) for output, own in zip(outputs, losses, strict=True)
        ]

    def _losses(
        self, engine: Engine, micro_batches: Sequence[ForwardContext], vectors: list[Tensor]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """`contrastive_loss` of this replica's rows, by micro-batch."""
        batches = [ctx.batch for ctx in micro_batches]
        replicas = Replicas(batches[0].first_row, engine.gather_rows, engine.sum_over_replicas)
        hashes, sizes = torch.cat([batch.labels for batch in batches]), list(map(len, batches))
        losses, gradients = contrastive_loss(torch.cat(vectors), hashes, self._objective, replicas)
        return losses.split(sizes), gradients.split(sizes)


def _carrying(vectors: Tensor, losses: Tensor, gradients: Tensor, ctx: ForwardContext) -> Loss:
    """A loss with these values, whose backward pass gives the vectors these gradients."""
    return ctx.loss(TARGET, losses + ((vectors - vectors.detach()) * gradients).sum(2))


def pooled(head: Head, states: States, ctx: ForwardContext, pooling: Pooling) -> Tensor:
    """A vector for each target, in fp32 [rows, targets, width]: its token's, or the mean from there to its text's end.

    Of an encoder-decoder, the encoder's states are pooled.
    """
    (x, _), batch = head.read(states, ctx), ctx.batch
    if batch.decoder:  # The decoder's gradients are zero.
        x = ctx.tp.part_of_grad(ENCODER.gather(states.hidden, ctx).float()) + 0 * x[:, :1]
    if pooling != "mean":
        return x.gather(1, batch.targets[:, :, None].expand(-1, -1, x.shape[2])).float()
    document, first = batch.inputs.document, batch.targets[:, :, None]
    is_own = document[:, None] == document.gather(1, batch.targets)[:, :, None]
    is_pooled = is_own & (torch.arange(document.shape[1], device=document.device) >= first)
    return F.normalize(is_pooled.float(), p=1, dim=2) @ x.float()
