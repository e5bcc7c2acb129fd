"""A point in a phase's data from which its batches can be made."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from maskwork.data_pipeline.loader.mixture import LocalBatch, Mixture


@dataclass(frozen=True)
class Waypoint:
    """The stored states of all rows after the batch `after`. The mixture's lanes are dealt as they were then."""

    mixture: Mixture
    after: int
    cursors: NDArray[np.int64]
    skip: Sequence[tuple[int, int]]

    def moved_to(self, after: int) -> "Waypoint":
        """The point after a later batch. How far a row moves depends on its text, so that text is read."""
        cursors = self.cursors
        batches = self.mixture.read_through(range(len(cursors)), self.after, cursors, self.skip)
        for batch in islice(batches, after - self.after):
            cursors = batch.cursors
        return replace(self, after=after, cursors=cursors)

    def next_batch(self, rows: range) -> LocalBatch:
        return next(self.mixture.batches(rows, self.after, self.cursors[rows.start : rows.stop]))
