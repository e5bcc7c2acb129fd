"""Making each step's line of batches.jsonl. What rank 0 needs for it travels in the step's sum of the losses."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from maskwork.checkpoint.format import TrainState
from maskwork.collation import Totals
from maskwork.config import Config
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.loader.positions import DataPosition
from maskwork.distributed.context import DistContext
from maskwork.models.losses import TARGET
from maskwork.monitoring.batch_log import BatchLine, Opening, SourceState
from maskwork.training.host_batches import HostBatch
from maskwork.training.lane_state import LaneState

WAYPOINT_BATCHES = 50
"""A preview replays at most so many, and any that its step passed over. Waypoints add about as much to the run's
folder as the losses by source do."""
_HIGHEST_ROWS = 8
_LOSSES, _CHECKSUM, _CURSORS = "losses by row", "checksum of the rows", "cursors by row"


class BatchRecorder:
    """One job's part of one phase. All ranks have one. Fine-tuning records nothing: its rows are a task's examples."""

    def __init__(
        self,
        config: Config,
        mixture: Mixture,
        lanes: LaneState,
        state: TrainState,
        world: DistContext,
        speaks: bool,
        write: Callable[[BatchLine], None],
    ) -> None:
        """`lanes` and `state` are the trainer's own. Of the ranks that read the same rows, one `speaks` for them."""
        self._config, self._mixture, self._lanes, self._state = config, mixture, lanes, state
        self._world, self._speaks, self._write = world, speaks, write
        self._opening_at = self._waypoint_at = state.step + 1
        self._waypoint_after = state.batches

    def share(self, batch: HostBatch, by_row: Totals) -> Totals:
        """This rank's part of the step's line, to be summed over all. `by_row` has its sums of each loss term."""
        if self._config.task:
            return {}
        state, losses = self._state, by_row.get(TARGET.name, np.zeros(len(batch.divisors)))
        share = {
            _LOSSES: self._among_all_rows(losses / np.maximum(1, batch.divisors)),
            _CHECKSUM: np.array([batch.checksum * self._speaks], np.float64),
        }
        if state.batches - self._waypoint_after >= WAYPOINT_BATCHES:
            self._waypoint_at, self._waypoint_after = state.step + 1, state.batches
        if self._waypoint_at == state.step + 1:
            share[_CURSORS] = self._among_all_rows(self._lanes.cursors * self._speaks).T.ravel()
        return share

    def record(self, batch: HostBatch, sums: Totals) -> None:
        """With the sums of all ranks' shares, before the trainer's state moves on."""
        if self._config.task or self._world.rank:
            return
        step, losses = self._state.step + 1, np.where(np.isfinite(sums[_LOSSES]), sums[_LOSSES], math.inf)
        highest = [row for row in np.argsort(-losses, kind="stable")[:_HIGHEST_ROWS].tolist() if losses[row]]
        line = BatchLine(
            step=step,
            batch=batch.number,
            checksum=int(sums[_CHECKSUM][0]),
            highest=[(row, float(f"{losses[row]:.5g}") if losses[row] < math.inf else None) for row in highest],
            waypoint_at=self._waypoint_at,
            opening_at=self._opening_at,
            opening=self._opening() if step == self._opening_at else None,
        )
        if step == self._waypoint_at:
            line.after, line.cursors = self._waypoint_after, sums[_CURSORS].astype(np.int64)
        self._write(line)

    def _among_all_rows(self, own: NDArray[np.int64] | NDArray[np.float64]) -> NDArray[np.float64]:
        """Values of this rank's rows, with zeros for the other rows of the global batch."""
        rows, values = self._lanes.rows, np.zeros((self._config.batch.global_size, *own.shape[1:]))
        values[rows.start : rows.stop] = own
        return values

    def _opening(self) -> Opening:
        folder = ""
        with suppress(OSError):  # It may have been removed.
            folder = bytes(Path.cwd()).decode(errors="replace")
        return Opening(
            folder=folder,
            ranks=self._world.size,
            local_ranks=int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1),
            held_out_by_position=self._state.held_out_by_position,
            sources=[
                SourceState(fingerprint=each.fingerprint, position=DataPosition(each.name, each.deal).stored())
                for each in self._mixture.sources
            ],
        )
