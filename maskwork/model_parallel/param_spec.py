"""Each parameter's one name and one description, from which every layout derives its share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from maskwork.model_parallel.mesh import Mesh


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
        """The intersection, which may be empty."""
        row = max(self.row, other.row)
        column = max(self.column, other.column)
        rows = min(self.row + self.rows, other.row + other.rows) - row
        columns = min(self.column + self.columns, other.column + other.columns) - column
        return Box(row, max(0, rows), column, max(0, columns))

    def cut(self, start: int, length: int) -> Iterator[tuple[int, "Box"]]:
        """A range of this box's elements, counted row by row, as boxes, each with its offset in the range.

        There are at most three: the rest of a row, whole rows, and the beginning of a row.
        """
        at, end = start, start + length
        while at < end:
            row, column = divmod(at, self.columns)
            if column == 0 and end - at >= self.columns:
                box = Box(self.row + row, (end - at) // self.columns, self.column, self.columns)
            else:
                box = Box(self.row + row, 1, self.column + column, min(end - at, self.columns - column))
            yield at - start, box
            at += box.size

    def slices(self, within: "Box | None" = None) -> tuple[slice, slice]:
        """Indices of this box in the whole matrix, or in a matrix that holds only `within`."""
        row, column = (self.row - within.row, self.column - within.column) if within else (self.row, self.column)
        return slice(row, row + self.rows), slice(column, column + self.columns)


@dataclass(frozen=True)
class ParamSpec:
    """A parameter as it is stored: its name, whole shape, sharding and first values, the same on every layout."""

    name: str
    shape: tuple[int, ...]
    tp_dim: int | None
    """The dimension, 0 or 1, that the tensor group shares out. Rows are padded to a multiple of its size."""
    std: float
    mean: float
    decays: bool
    """Whether weight decay applies."""
    shard_multiple: int = 1
    """Each shard's rows are padded to a multiple of this."""
    is_linear_map: bool = False
    """Whether it is a matrix that multiplies activations, and not a table of vectors."""

    @property
    def size(self) -> int:
        """How many values the whole parameter has."""
        return math.prod(self.shape)

    def local_shape(self, tp_size: int) -> tuple[int, ...]:
        """The shape of one tensor rank's shard, padding included."""
        shape = list(self.shape)
        if self.tp_dim is not None:
            shape[self.tp_dim] = math.ceil(shape[self.tp_dim] / tp_size)
        shape[0] += -shape[0] % self.shard_multiple
        return tuple(shape)

    def shard(self, mesh: Mesh) -> Box:
        """Where a rank's shard lies in the whole tensor. Its padding reaches past the last row."""
        box = Box.whole(self.local_shape(mesh.tp_size))
        if self.tp_dim == 0:
            return box._replace(row=mesh.tp_rank * box.rows)
        if self.tp_dim == 1:
            return box._replace(column=mesh.tp_rank * box.columns)
        return box

    def boxes(self, mesh: Mesh, start: int, length: int) -> Iterator[tuple[int, Box]]:
        """A range of a rank's flattened shard as boxes, each with its offset in the range. Padding is left out."""
        for offset, box in self.shard(mesh).cut(start, length):
            if (real := box.overlap(Box.whole(self.shape))).size:
                yield offset, real
