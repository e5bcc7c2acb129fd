"""Making some rows of each batch, in this process or shared out over workers.

A row depends only on its own cursors and on the batch's number. So any number of workers make the same rows, and that
number may change between any two batches.
"""

import logging
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskwork.collation import StackedRows
from maskwork.data_pipeline.loader.mixture import LocalBatch, Mixture
from maskwork.data_pipeline.loader.workers.process import Parent, Worker
from maskwork.distributed.devices import ranks_on_this_node

logger = logging.getLogger(__name__)

_MOST_WORKERS = 16
_LATE_BATCHES, _LATE_SECONDS = 8, 0.25
"""Workers are behind once so many batches in a row, and so long a wait, have passed. Filling a queue takes fewer."""


class Share(NamedTuple):
    """Consecutive rows of one batch: a `LocalBatch` whose examples are stacked."""

    number: int
    components: list[int]
    cursors: NDArray[np.int64]
    rows: StackedRows

    @classmethod
    def of(cls, batch: LocalBatch) -> "Share":
        return cls(batch.number, batch.components, batch.cursors, StackedRows.of(batch.examples))

    @classmethod
    def joined(cls, shares: Iterable["Share | None"]) -> "Share":
        """None stands for a rank that has no rows to make."""
        first, *others = filter(None, shares)
        if not others:
            return first
        numbers, components, cursors, rows = zip(first, *others, strict=True)
        return cls(numbers[0], np.concatenate(components).tolist(), np.concatenate(cursors), StackedRows.joined(rows))


@dataclass(frozen=True)
class RowRequest:
    """Which rows to make, and from where on: the arguments of `Mixture.batches`."""

    rows: range
    after: int
    cursors: NDArray[np.int64]
    skip: Sequence[tuple[int, int]] = ()

    def divided(self, parts: int) -> list["RowRequest"]:
        """With more parts than rows, some are empty."""
        edges = [len(self.rows) * part // parts for part in range(parts + 1)]
        return [replace(self, rows=self.rows[a:b], cursors=self.cursors[a:b]) for a, b in pairwise(edges)]

    def shares(self, mixture: Mixture) -> Iterator[Share]:
        """The rows of each batch, made in this process. None come if there are no rows."""
        return map(Share.of, mixture.batches(self.rows, self.after, self.cursors, self.skip) if self.rows else ())


def most_workers() -> int:
    """A rank's share of the host's CPUs. Its own counts too, as it idles while it waits for rows."""
    return max(1, min(_MOST_WORKERS, len(os.sched_getaffinity(0)), (os.cpu_count() or 1) // ranks_on_this_node()))


def shares_from_workers(
    mixture: Mixture, request: RowRequest, workers: int, most: int, on_retry: Callable[[], None]
) -> Generator[Share, None, None]:
    """`request.shares`, from so many workers at first. While they are behind their number doubles, up to `most`.

    Closing the iterator ends them.
    """
    most = min(most, len(request.rows))
    workers = min(workers, most)
    while workers:
        team: list[Worker] = []
        try:
            team.extend(Worker(partial(_make_rows, mixture, part), on_retry) for part in request.divided(workers))
            late_batches, late_seconds = 0, 0.0
            while workers == most or late_batches < _LATE_BATCHES or late_seconds < _LATE_SECONDS:
                is_late, started = not all(worker.has_sent() for worker in team), time.perf_counter()
                share = Share.joined([_take(worker) for worker in team])
                waited = time.perf_counter() - started
                late_batches, late_seconds = (late_batches + 1, late_seconds + waited) if is_late else (0, 0.0)
                request = replace(request, after=share.number, cursors=share.cursors)
                yield share
        finally:
            for worker in team:
                worker.close()
        workers = min(2 * workers, most)
        logger.info("The steps wait for their rows, so %d workers now make them.", workers)


def _take(worker: Worker) -> Share:
    share: Share = worker.receive()
    worker.send(None)
    return share


def _make_rows(mixture: Mixture, request: RowRequest, parent: Parent) -> None:
    """A worker's task. It makes the next share while the last waits to be taken."""
    mixture.reopen(parent.note_retry)
    for count, share in enumerate(request.shares(mixture)):
        if count:
            parent.receive()
        parent.send(share)
