"""A step's data, made ready on the host before the step: read, counted, cut into micro-batches and pinned."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from maskwork.collation import PackedBatch, StackedRows, Totals, count_rows
from maskwork.data_pipeline.loader.mixture import LocalBatch, Mixture
from maskwork.distributed.collective import Collective


@dataclass(frozen=True)
class HostBatch:
    """One replica's rows of a global batch. The first three fields are those of `LocalBatch`."""

    number: int
    components: list[int]
    cursors: NDArray[np.int64]
    counts: Totals
    micro_batches: list[PackedBatch]


@dataclass(frozen=True)
class BatchPacker:
    """Makes the host batches of one replica."""

    rows: range
    """The replica's rows of the global batch."""
    micro_size: int
    components: int
    """How many the mixture has."""
    device: torch.device

    def pack(self, batch: LocalBatch) -> HostBatch:
        return self._pack(batch.number, batch.components, batch.cursors, StackedRows.of(batch.examples))

    def shared_batches(
        self,
        mixture: Mixture,
        after: int,
        cursors: NDArray[np.int64],
        skip: Sequence[tuple[int, int]],
        peers: Collective,
    ) -> Iterator[HostBatch]:
        """The batches of `Mixture.batches`, of which each of the replica's ranks makes a share of the rows.

        Tensor and pipeline peers need the same rows. If each made them all, that would bound a large replica's step.
        """
        share = slice(len(self.rows) * peers.rank // peers.size, len(self.rows) * (peers.rank + 1) // peers.size)
        batches = mixture.batches(self.rows[share], after, cursors[share], skip)

        def next_share() -> tuple[int, list[int], NDArray[np.int64], StackedRows] | None:
            if not self.rows[share]:
                return None
            batch = next(batches)
            return batch.number, batch.components, batch.cursors, StackedRows.of(batch.examples)

        while True:
            numbers, components, states, rows = zip(*filter(None, peers.all_gather_result(next_share)), strict=True)
            joined = rows[0] if len(rows) == 1 else StackedRows.joined(rows)
            yield self._pack(numbers[0], np.concatenate(components).tolist(), np.concatenate(states), joined)

    def _pack(self, number: int, components: list[int], cursors: NDArray[np.int64], rows: StackedRows) -> HostBatch:
        on_gpu, size = self.device.type == "cuda", self.micro_size
        # A new thread starts on GPU 0, where pinning would open a second context.
        with torch.cuda.device(self.device) if on_gpu else nullcontext():
            micro_batches = [
                rows.pack(slice(start, start + size), self.rows.start + start, pinned=on_gpu)
                for start in range(0, len(rows), size)
            ]
        return HostBatch(number, components, cursors, count_rows(rows, components, self.components), micro_batches)
