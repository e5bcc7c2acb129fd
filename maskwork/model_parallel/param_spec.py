"""Each parameter's one name and one description, from which every layout derives its share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from maskwork.model_parallel.mesh import Axis


class Box(NamedTuple):
    """A rectangle of a tensor, seen as a matrix whose rows are its first dimension."""

    row: int
    rows: int
    column: int
    columns: int

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls(0, shape[0], 0, math.prod(shape[1:]))

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def overlap(self, other: "Box") -> "Box":
        row = max(self.row, other.row)
        column = max(self.column, other.column)
        rows = min(self.row + self.rows, other.row + other.rows) - row
        columns = min(self.column + self.columns, other.column + other.columns) - column
        return Box(row, max(0, rows), column, max(0, columns))

    def slices(self, within: "Box | None" = None) -> tuple[slice, slice]:
        row, column = (self.row - within.row, self.column - within.column) if within else (self.row, self.column)
        return slice(row, row + self.rows), slice(column, column + self.columns)


@dataclass(frozen=True)
class ParamSpec:
    name: str
    shape: tuple[int, ...]
    split: int | None
    """The dimension, 0 or 1, that the tensor group shares out. Rows are padded to a multiple of its size."""
    std: float
    mean: float
    decays: bool

    def local_shape(self, ranks: int) -> tuple[int, ...]:
        return tuple(-(-size // ranks) if dim == self.split else size for dim, size in enumerate(self.shape))

    def shard(self, tensor: Axis) -> Box:
        """A rank's share, padding included."""
        _, rows, _, columns = Box.whole(self.local_shape(tensor.size))
        return Box(tensor.index * rows * (self.split == 0), rows, tensor.index * columns * (self.split == 1), columns)

    def boxes(self, tensor: Axis, start: int, length: int) -> Iterator[tuple[int, Box]]:
        """A flat range of a rank's share as at most three boxes, each with its offset in the range.

        Padding is left out.
        """
        shard, at, end = self.shard(tensor), start, start + length
        while at < end:
            row, column = divmod(at, shard.columns)
            rows = 0 if column else (end - at) // shard.columns
            box = Box(
                shard.row + row,
                rows or 1,
                shard.column + column,
                shard.columns if rows else min(end - at, shard.columns - column),
            )
            if (real := box.overlap(Box.whole(self.shape))).size:
                yield at - start, real
            at += box.size
