"""batches.jsonl: what it takes to make any step's rows again, without reading the data from its start.

Each step has a short line. A *waypoint* is a line that also has every row's cursors, from which the steps up to the
next waypoint can be replayed. The first line of each job and phase is a waypoint with an `Opening`, which gives the
cursors their meaning. A line names the others that it needs by their steps, and lines are found by bisection.
"""

import base64
import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

from maskwork.io.files import Appender, make_durable
from maskwork.io.manifest import VersionedModel, parse
from maskwork.runs.layout import BATCHES, RunFiles
from maskwork.runs.run import Run


def _packed(numbers: NDArray[np.int64]) -> str:
    """Byte by byte of the numbers, as neighbouring cursors differ only in their lowest."""
    planes = np.ascontiguousarray(numbers, "<i8").view(np.uint8).reshape(-1, 8).T
    return base64.b64encode(zlib.compress(planes.tobytes(), 1)).decode()


def _unpacked(value: str | NDArray[np.int64]) -> NDArray[np.int64]:
    if isinstance(value, np.ndarray):
        return value
    try:
        planes = np.frombuffer(zlib.decompress(base64.b64decode(value)), np.uint8).reshape(8, -1)
    except zlib.error as error:
        raise ValueError(error) from None
    return planes.T.copy().view("<i8").ravel()


Numbers = Annotated[NDArray[np.int64], PlainValidator(_unpacked), PlainSerializer(_packed)]


class SourceState(VersionedModel):
    """A source as a phase's lanes read it."""

    fingerprint: str
    position: Numbers
    """Its deal, as `DataPosition.stored` has it."""


class Opening(VersionedModel):
    """What holds from a step on, until the job or its phase ends."""

    folder: str
    """The job's working folder, from which relative paths count."""
    ranks: int
    local_ranks: int
    """How many of them ran on rank 0's machine."""
    held_out_by_position: bool
    sources: list[SourceState]


class BatchLine(VersionedModel):
    step: int
    batch: int
    """The step, plus the batches that have been passed over."""
    checksum: int
    """Of the rows' tokens and labels, by which rows that are made again are known to be the same."""
    highest: list[tuple[int, float | None]]
    """The rows with the highest losses, each with its mean loss per target. None is a loss that is not finite."""
    waypoint_at: int
    opening_at: int
    after: int | None = None
    """Of a waypoint: the batch before this step's, and before any that were passed over."""
    cursors: Numbers | None = None
    """Of a waypoint: the stored states of all rows after that batch, column after column."""
    opening: Opening | None = None


def line_up_to(run: Run, step: int) -> BatchLine | None:
    """The run's line of this step, or else its last before it."""
    text = run.batch_line(step)
    return parse(BatchLine, text, f"{run.name}/{BATCHES}") if text else None


def last_line(run: Run) -> BatchLine | None:
    return line_up_to(run, sys.maxsize)


def latest_opening(run: Run) -> Opening | None:
    """That of the last job that has made a step."""
    last = last_line(run)
    opened = line_up_to(run, last.opening_at) if last else None
    return opened.opening if opened else None


def highest_losses(run: Path) -> Iterator[tuple[int, float, bool]]:
    """Each step, its highest loss of a row, and whether it has an `Opening`. Lines without one are left out."""
    with suppress(FileNotFoundError), RunFiles(run).batches.open("rb") as file:
        for text in file:
            with suppress(ValueError, LookupError, TypeError):
                line = json.loads(text)
                yield int(line["step"]), float(line["highest"][0][1]), "opening" in line


class BatchLog:
    """Appends the lines, on rank 0. While the disk is full, it keeps them for later."""

    def __init__(self, run: Path) -> None:
        self._file = Appender(RunFiles(run).batches)

    def add(self, line: BatchLine) -> None:
        values = line.model_dump(mode="json", exclude_none=True)
        self._file.unwritten += json.dumps(values, separators=(",", ":")).encode() + b"\n"
        self._file.write()

    def sync(self) -> None:
        self._file.write()
        if self._file.file:
            make_durable(self._file.path)

    def close(self) -> None:
        with closing(self._file):
            self._file.write()
