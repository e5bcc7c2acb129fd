"""Ranges of offsets that are read as one sequence."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Bounds = NDArray[np.int64]
"""A row for each range: its start and its stop."""


class Located(NamedTuple):
    """An offset, and how much of its range lies before it and from it on."""

    offset: int
    before: int
    onward: int

    def within(self, before: int, onward: int) -> "Located":
        return Located(self.offset, min(self.before, before), min(self.onward, onward))


class Ranges:
    """Ranges that do not overlap, in the order given. Empty ones are dropped, and those that touch become one."""

    def __init__(self, bounds: ArrayLike = ()) -> None:
        rows = np.asarray(bounds, np.int64).reshape(-1, 2)
        rows = rows[rows[:, 0] < rows[:, 1]]
        edges = np.ones(rows.shape, np.bool_)
        edges[1:, 0] = edges[:-1, 1] = rows[1:, 0] != rows[:-1, 1]
        self.bounds: Bounds = rows[edges].reshape(-1, 2)
        self._firsts = np.concatenate(([0], np.cumsum(self.bounds[:, 1] - self.bounds[:, 0])))
        """The index in the sequence at which each range begins, and then the sequence's length."""

    @classmethod
    def rising(cls, bounds: ArrayLike) -> "Ranges":
        rows = np.asarray(bounds, np.int64).reshape(-1, 2)
        return cls(rows[rows[:, 0].argsort()])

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

    def between(self, first: int, stop: int) -> Bounds:
        """The part of the sequence from index `first` up to `stop`."""
        if first >= stop:
            return self.bounds[:0]
        low, high = self._firsts.searchsorted((first, stop - 1), "right") - 1
        bounds = self.bounds[low : high + 1].copy()
        bounds[0, 0], bounds[-1, 1] = self.locate(first).offset, self.locate(stop - 1).offset + 1
        return bounds

    def around(self, first: int, size: int) -> Bounds:
        """`size` indices from `first` on, which continue at the sequence's beginning after its end."""
        return np.concatenate(
            (self.between(first, min(first + size, len(self))), self.between(0, first + size - len(self)))
        )

    def holds(self, offsets: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Of rising ranges: whether each offset lies in one."""
        inside: NDArray[np.bool_] = self.bounds.ravel().searchsorted(offsets, "right") % 2 == 1
        return inside

    def index_of(self, offset: int) -> int:
        """Of rising ranges: the index of an offset that lies in one."""
        number = int(self.bounds.ravel().searchsorted(offset, "right")) // 2
        return int(self._firsts[number] + offset - self.bounds[number, 0])

    def indices_of(self, part: "Ranges") -> Bounds:
        """Where in the sequence some rising ranges of its offsets are."""
        pieces = cut_at(self.bounds, part.bounds)
        pieces = pieces[part.holds(pieces[:, 0])]
        order = self.bounds[:, 0].argsort()
        numbers = order[self.bounds[order, 0].searchsorted(pieces[:, 0], "right") - 1]
        indices: Bounds = pieces + (self._firsts[numbers] - self.bounds[numbers, 0])[:, None]
        return indices


def cut_at(*edges: ArrayLike) -> Bounds:
    """The ranges from each of all these offsets to the next."""
    points = np.unique(np.concatenate([np.asarray(each, np.int64).ravel() for each in edges]))
    return np.stack((points[:-1], points[1:]), 1)
