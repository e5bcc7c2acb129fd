"""Making each step's line of batches.jsonl. What rank 0 needs for it comes up the ranks' tree."""

import heapq
import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskwork.checkpoint.format import TrainState
from maskwork.config import Config
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.loader.positions import DataPosition
from maskwork.distributed.context import DistContext
from maskwork.distributed.devices import ranks_on_this_node
from maskwork.monitoring.batch_log import BatchLine, Opening, SourceState
from maskwork.training.host_batches import HostBatch
from maskwork.training.lane_state import LaneState

WAYPOINT_BATCHES = 50
"""A preview replays at most so many, and any that its step passed over. Waypoints add about as much to the run's
folder as the losses by source do."""
_HIGHEST_ROWS = 8


class _Rows(NamedTuple):
    """What a line says of some of the global batch's rows."""

    highest: list[tuple[int, float]]
    """The rows with the highest losses, each with its loss."""
    checksum: int
    cursors: NDArray[np.int64]
    """Empty but at a waypoint."""

    def then(self, later: "_Rows") -> "_Rows":
        cursors = np.vstack((self.cursors, later.cursors))
        return _Rows(_highest([*self.highest, *later.highest]), self.checksum + later.checksum, cursors)


def _highest(losses: Iterable[tuple[int, float]]) -> list[tuple[int, float]]:
    return heapq.nlargest(_HIGHEST_ROWS, losses, key=lambda each: each[1])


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
        """`lanes` and `state` are the trainer's own. Of a replica's ranks, one that has its losses `speaks`."""
        self._config, self._mixture, self._lanes, self._state = config, mixture, lanes, state
        self._world, self._speaks, self._write = world, speaks, write
        self._opening_at = self._waypoint_at = state.step + 1
        self._waypoint_after = state.batches

    def record(self, batch: HostBatch, losses: NDArray[np.float64]) -> None:
        """All ranks call it before the trainer's state moves on, with the summed loss of each of their rows."""
        if self._config.task:
            return
        state, step = self._state, self._state.step + 1
        if state.batches - self._waypoint_after >= WAYPOINT_BATCHES:
            self._waypoint_at, self._waypoint_after = step, state.batches
        rows = self._world.collective.reduce(self._own_rows(batch, losses, step == self._waypoint_at), _Rows.then)
        if rows is None:
            return
        line = BatchLine(
            step=step,
            batch=batch.number,
            checksum=rows.checksum,
            highest=[(row, float(f"{loss:.5g}") if loss < math.inf else None) for row, loss in rows.highest if loss],
            waypoint_at=self._waypoint_at,
            opening_at=self._opening_at,
            opening=self._opening() if step == self._opening_at else None,
        )
        if step == self._waypoint_at:
            line.after, line.cursors = self._waypoint_after, rows.cursors.T.ravel()
        self._write(line)

    def _own_rows(self, batch: HostBatch, losses: NDArray[np.float64], at_waypoint: bool) -> _Rows:
        cursors = self._lanes.cursors if self._speaks and at_waypoint else self._lanes.cursors[:0]
        if not self._speaks:
            return _Rows([], 0, cursors)
        means = np.where(np.isfinite(losses), losses / np.maximum(1, batch.divisors), math.inf)
        return _Rows(_highest(zip(self._lanes.rows, means.tolist(), strict=True)), batch.checksum, cursors)

    def _opening(self) -> Opening:
        folder = ""
        with suppress(OSError):  # It may have been removed.
            folder = bytes(Path.cwd()).decode(errors="replace")
        return Opening(
            folder=folder,
            ranks=self._world.size,
            local_ranks=ranks_on_this_node(),
            held_out_by_position=self._state.held_out_by_position,
            sources=[
                SourceState(fingerprint=each.fingerprint, position=DataPosition(each.name, each.deal).stored())
                for each in self._mixture.sources
            ],
        )
