"""From a rank's rows of a global batch to that batch's loss. Training, validation and `evaluate lm` share this."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from maskwork.batch import LOSS_TERMS
from maskwork.config import Config
from maskwork.data_pipeline.loader.mixture import LocalBatch, MixtureComponent
from maskwork.distributed.context import DistContext
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.models import ForwardContext, Model
from maskwork.models.cache import RecurrentMemory
from maskwork.models.layers.heads import Loss
from maskwork.training.host_batches import BatchPacker, HostBatch
from maskwork.training.losses import COUNTED, LossAccumulator, Totals, sum_losses


def empty_memory(model: Model, rows: range, device: torch.device, dtype: torch.dtype) -> RecurrentMemory | None:
    """Only in pretraining does a row go on from the one before it."""
    return RecurrentMemory(model.memory_shapes, rows, device, dtype) if model.config.head == "lm" else None


@dataclass(frozen=True)
class BatchRunner:
    """Cuts a rank's rows into micro-batches, and sums their losses over all ranks."""

    config: Config
    world: DistContext
    model: Model
    """This rank's pipeline stage."""
    dtype: torch.dtype
    tp: TensorParallel
    rows: range
    """This rank's rows of the global batch."""
    micro_size: int
    components: Sequence[MixtureComponent]

    @property
    def reports(self) -> bool:
        """Whether this rank speaks for its rows. Its tensor and pipeline peers read the same ones."""
        return self.tp.rank == 0 and self.model.head is not None

    @property
    def packer(self) -> BatchPacker:
        return BatchPacker(self.rows, self.micro_size, len(self.components), self.world.device)

    def count(self, batch: HostBatch | None) -> Totals:
        """This rank's part of the global batch's counts."""
        return batch.counts if batch and self.reports else {name: np.zeros(len(self.components)) for name in COUNTED}

    def micro_batches(
        self, batch: HostBatch, counts: Totals, memory: RecurrentMemory | None, step: int | None
    ) -> list[ForwardContext]:
        """The forward context of each micro-batch: for training step `step`, or for validation if that is None."""
        config, training = self.config, step is not None
        return [
            ForwardContext(
                packed.to(self.world.device),
                self.tp,
                training,
                dropout=config.model.dropout if training else 0.0,
                seed=config.seed,
                step=step or 0,
                loss_counts={term: float(counts[term].sum()) for term in LOSS_TERMS},
                label_smoothing=config.optimizer.label_smoothing,
                z_loss=config.optimizer.z_loss,
                memory=memory,
            )
            for packed in batch.micro_batches
        ]

    def reduce_losses(
        self, batch: HostBatch, counts: Totals, micro_batches: Sequence[ForwardContext], losses: Sequence[Loss]
    ) -> LossAccumulator:
        sums = sum_losses(micro_batches, losses if self.reports else (), batch.components, len(self.components))
        return LossAccumulator(self.components, counts, self.world.sum(sums))

    def validate(
        self, batches: Iterable[LocalBatch], forward: Callable[[Sequence[ForwardContext]], list[Loss]]
    ) -> LossAccumulator | None:
        """The loss on held-out batches, which have a memory of their own. None if they have no targets."""
        memory, total = empty_memory(self.model, self.rows, self.world.device, self.dtype), None
        for batch in map(self.packer.pack, batches):
            counts = self.world.sum(self.count(batch))
            if not counts["target"].any():
                continue
            micro_batches = self.micro_batches(batch, counts, memory, step=None)
            losses = self.reduce_losses(batch, counts, micro_batches, forward(micro_batches))
            total = total + losses if total else losses
            if memory:
                memory.commit()
        return total
