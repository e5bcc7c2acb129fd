"""From a rank's rows of a global batch to that batch's loss. Training, validation and `evaluate lm` share this."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from maskwork.collation import COUNTS, Totals
from maskwork.data_pipeline.loader.mixture import LocalBatch, MixtureComponent
from maskwork.distributed.context import DistContext
from maskwork.models import ForwardContext, Model
from maskwork.models.memory import RecurrentMemory
from maskwork.models.model import Output
from maskwork.steps import Engine, Step
from maskwork.steps.reporting import SummedLosses, sum_losses
from maskwork.training.host_batches import BatchPacker, HostBatch

Passes = tuple[list[ForwardContext], list[Output]]


def empty_memory(model: Model, rows: range, device: torch.device, dtype: torch.dtype) -> RecurrentMemory | None:
    """Only in pretraining does a row continue the one before it."""
    return RecurrentMemory(model.memory_shapes, rows, device, dtype) if model.config.head == "lm" else None


@dataclass(frozen=True)
class StepRunner:
    """Gives a step this rank's rows as micro-batches, and sums its losses over all ranks."""

    step: Step
    engine: Engine
    world: DistContext
    rows: range
    """This rank's rows of the global batch."""
    micro_size: int
    components: Sequence[MixtureComponent]
    fixed_up_to: int | None = None
    """As for `StackedRows.pack`."""
    by_length: bool = False
    """As for `BatchPacker`."""

    @property
    def packer(self) -> BatchPacker:
        return BatchPacker(
            self.rows, self.micro_size, len(self.components), self.world.device, self.fixed_up_to, self.by_length
        )

    def count(self, batch: HostBatch | None) -> Totals:
        """This rank's part of the global batch's counts. Of the ranks that read the same rows, one counts them."""
        if batch and self.engine.tp.rank == 0 and self.engine.model.head:
            return batch.counts
        return {name: np.zeros(len(self.components)) for name in COUNTS}

    def run(self, batch: HostBatch, counts: Totals, memory: RecurrentMemory | None, number: int | None) -> Passes:
        """Launch the passes of training step `number`, or of a validation if that is None."""
        on_device = (packed.to(self.world.device) for packed in batch.micro_batches)
        micro_batches = self.step.micro_batches(self.engine, on_device, counts, memory, number)
        return micro_batches, self.step.run(self.engine, micro_batches, learn=number is not None)

    def reduce_losses(self, batch: HostBatch, counts: Totals, passes: Passes) -> SummedLosses:
        """Each stage has its own part of the losses, and tensor peers have the same."""
        micro_batches, outputs = passes
        own = outputs if self.engine.tp.rank == 0 else []
        sums = sum_losses(self.step.terms, micro_batches, own, batch.components, len(self.components))
        return SummedLosses(self.step.terms, counts, self.world.sum(sums))

    def validate(self, batches: Iterable[LocalBatch]) -> SummedLosses | None:
        """The loss on held-out batches, which have a memory of their own. None if they have no targets."""
        memory, total = empty_memory(self.engine.model, self.rows, self.world.device, self.engine.dtype), None
        for batch in map(self.packer.pack, batches):
            counts = self.world.sum(self.count(batch))
            if not counts["targets"].any():
                continue
            losses = self.reduce_losses(batch, counts, self.run(batch, counts, memory, number=None))
            total = total + losses if total else losses
            if memory:
                memory.commit()
        return total
