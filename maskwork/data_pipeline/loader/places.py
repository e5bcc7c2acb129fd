"""How far a source has been read, in a form that does not depend on the number of lanes.

An offset counts a source's tokens, or its examples, through all epochs: the second epoch follows the first.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class Located(NamedTuple):
    """An offset, and how much of its range lies before it and from it on."""

    offset: int
    before: int
    onward: int


class Ranges:
    """Ranges of offsets, in order, that are read as one sequence."""

    def __init__(self, bounds: ArrayLike = ()) -> None:
        """Each row of `bounds` is a start and a stop. Empty ranges are dropped."""
        rows = np.asarray(bounds, np.int64).reshape(-1, 2)
        rows = rows[rows[:, 0] < rows[:, 1]]
        self.bounds: NDArray[np.int64] = rows[rows[:, 0].argsort()]
        self._firsts = np.concatenate(([0], np.cumsum(self.bounds[:, 1] - self.bounds[:, 0])))
        """The index in the sequence at which each range begins, and then the sequence's length."""

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def locate(self, index: int) -> Located:
        number = int(self._firsts.searchsorted(index, "right")) - 1
        (start, stop), before = self.bounds[number].tolist(), index - int(self._firsts[number])
        return Located(start + before, before, stop - start - before)

    def offsets(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        numbers = self._firsts.searchsorted(indices, "right") - 1
        offsets: NDArray[np.int64] = self.bounds[numbers, 0] + indices - self._firsts[numbers]
        return offsets

    def between(self, first: int, stop: int) -> NDArray[np.int64]:
        """The bounds of the part of the sequence from index `first` up to `stop`."""
        if first >= stop:
            return self.bounds[:0]
        low, high = self._firsts.searchsorted((first, stop - 1), "right") - 1
        bounds = self.bounds[low : high + 1].copy()
        bounds[0, 0], bounds[-1, 1] = self.locate(first).offset, self.locate(stop - 1).offset + 1
        return bounds


@dataclass(frozen=True)
class Deal:
    """What a source's lanes were given when they were cut: all that was unread."""

    number: int = 0
    """How often they had been cut before."""
    start: int = 0
    """The offset from which on nothing had been read."""
    left: Ranges = field(default_factory=Ranges)
    """What earlier lanes left unread before that offset. The new lanes share it out, and read it first."""


@dataclass(frozen=True)
class Place:
    """A source's deal. If its lanes have ended, also each one's last cursor, and whether it read backwards."""

    origin: str
    """Where the source lay."""
    deal: Deal = field(default_factory=Deal)
    cursors: tuple[int, ...] = ()
    backward: tuple[bool, ...] = ()

    def stored(self) -> NDArray[np.int64]:
        deal = self.deal
        parts = ((deal.number, deal.start, len(self.cursors)), self.cursors, self.backward, deal.left.bounds.ravel())
        return np.concatenate([np.asarray(part, np.int64) for part in parts])

    @classmethod
    def from_stored(cls, origin: str, stored: NDArray[np.int64]) -> "Place":
        number, start, lanes = stored[:3].tolist()
        cursors, backward, bounds = np.split(stored[3:], (lanes, 2 * lanes))
        return cls(origin, Deal(number, start, Ranges(bounds)), tuple(cursors.tolist()), tuple(map(bool, backward)))
