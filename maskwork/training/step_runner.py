"""From a rank's rows of a global batch to that batch's loss. Training, validation and `evaluate lm` share this."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from maskwork.collation import COUNTS, Totals
from maskwork.data_pipeline.loader.mixture import LocalBatch, MixtureComponent
from maskwork.distributed.context import DistContext
from maskwork.models import ForwardContext
from maskwork.models.losses import TARGET, Tally
from maskwork.models.memory import RecurrentMemory
from maskwork.models.model import Output
from maskwork.steps import Engine, Step
from maskwork.steps.reporting import SummedLosses, sum_losses
from maskwork.training.host_batches import BatchPacker, HostBatch

Passes = tuple[list[ForwardContext], list[Output]]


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
    uneven: bool = False
    """These two as for `BatchPacker`."""

    @property
    def packer(self) -> BatchPacker:
        shapes = self.fixed_up_to, self.by_length, self.uneven
        return BatchPacker(self.rows, self.micro_size, len(self.components), self.world.device, *shapes)

    @property
    def speaks(self) -> bool:
        """Whether this is the one rank of its replica that reports for their rows. It has the head."""
        return self.engine.tp.rank == self.engine.cp.rank == 0 and bool(self.engine.model.head)

    def count(self, batch: HostBatch | None) -> Totals:
        """This rank's part of the global batch's counts."""
        if batch and self.speaks:
            return batch.counts
        return {name: np.zeros(len(self.components)) for name in COUNTS}

    def run(self, batch: HostBatch, counts: Totals, memory: RecurrentMemory | None, number: int | None) -> Passes:
        """Launch the passes of training step `number`, or of a validation if that is None."""
        return self._passes(batch, counts, memory, number, learn=number is not None)

    def tally(
        self, batch: HostBatch, counts: Totals, memory: RecurrentMemory | None, number: int
    ) -> dict[str, list[int]]:
        """What training step `number` will tally, from its passes without gradients. Most models tally nothing."""
        if not any(isinstance(term, Tally) for term in self.step.terms.values()):
            return {}
        return self.reduce_losses(batch, counts, self._passes(batch, counts, memory, number, learn=False)).tallies

    def _passes(
        self, batch: HostBatch, counts: Totals, memory: RecurrentMemory | None, number: int | None, learn: bool
    ) -> Passes:
        on_device = (packed.to(self.world.device) for packed in batch.micro_batches)
        micro_batches = self.step.micro_batches(self.engine, on_device, counts, memory, number)
        return micro_batches, self.step.run(self.engine, micro_batches, learn)

    def reduce_losses(self, batch: HostBatch, counts: Totals, passes: Passes) -> SummedLosses:
        """Each stage has its own part of the losses, tensor peers have the same, and context peers' are averaged."""
        micro_batches, outputs = passes
        own = outputs if self.engine.tp.rank == 0 else []
        parts, size = sum_losses(self.step.terms, micro_batches, own), len(self.components)
        by_row = {name: part / self.engine.cp.size for name, part in parts.items()}
        tallies = {name: by_row.pop(name) for name, term in self.step.terms.items() if isinstance(term, Tally)}
        sums = {name: np.bincount(batch.components, values, size) for name, values in by_row.items()}
        own_rows = parts.get(TARGET.name, np.zeros(len(batch.places)))[batch.places]
        return SummedLosses(self.step.terms, counts, self.world.sum({**sums, **tallies}), own_rows)

    def validate(self, batches: Iterable[LocalBatch]) -> SummedLosses | None:
        """The loss on held-out batches, which have a memory of their own. None if they have no targets."""
        engine = self.engine
        memory, total = engine.model.empty_memory(self.rows, engine.device, engine.dtype, engine.cp), None
        for batch in map(self.packer.pack, batches):
            counts = self.world.sum(self.count(batch))
            if not counts["targets"].any():
                continue
            losses = self.reduce_losses(batch, counts, self.run(batch, counts, memory, number=None))
            total = total + losses if total else losses
            if memory:
                memory.commit()
        return total
