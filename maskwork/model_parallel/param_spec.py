"""Each parameter's one name and one description, from which every layout derives its share."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from maskwork.model_parallel.mesh import Axis, Group, Mesh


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


class Unit(NamedTuple):
    """What an update rule treats as one tensor: a parameter, or one expert's matrix in a stack."""

    name: str
    expert: int = 0


@dataclass(frozen=True)
class ParamSpec:
    """A parameter as it is stored: its name, whole shape, sharding and first values, the same on every layout."""

    name: str
    shape: tuple[int, ...]
    sharding: Mapping[Axis, int] = field(hash=False)
    """For each axis that shares it out, the dimension: 0 or 1. Rows are padded to make equal shares."""
    std: float
    mean: float
    decays: bool
    """Whether weight decay applies."""
    shard_multiple: int = 1
    """Each shard's rows are padded to a multiple of this."""
    is_linear_map: bool = False
    """Whether it is a matrix that multiplies activations, and not a table of vectors."""
    is_by_token: bool = False
    """Whether it has a row for each token id."""
    trainable: bool = True
    """A frozen parameter has no gradient, no master copy and no optimizer state."""
    saved: bool = True
    """Whether checkpoints hold it. They do not hold a teacher, which every job reads from its own files."""
    is_transposed: bool = False
    """Whether a linear map is stored as [inputs, outputs]."""

    @property
    def is_by_expert(self) -> bool:
        """Whether it is a stack of linear maps, one for each expert."""
        return "expert" in self.sharding

    @property
    def size(self) -> int:
        """How many values the whole parameter has."""
        return math.prod(self.shape)

    @property
    def units(self) -> list[Unit]:
        return [Unit(self.name, expert) for expert in range(self.shape[0] if self.is_by_expert else 1)]

    @property
    def unit_shape(self) -> tuple[int, ...]:
        return self.shape[1:] if self.is_by_expert else self.shape

    def local_shape(self, mesh: Mesh) -> tuple[int, ...]:
        """The shape of one rank's shard, padding included."""
        shape = list(self.shape)
        for axis, dim in self.sharding.items():
            shape[dim] = math.ceil(shape[dim] / mesh.sizes[axis])
        shape[0] += -shape[0] % self.shard_multiple
        return tuple(shape)

    def shard(self, mesh: Mesh) -> Box:
        """Where a rank's shard lies in the whole tensor. Its padding reaches past the last row."""
        box = Box.whole(self.local_shape(mesh))
        row, column = (self.shards(mesh, dim).index for dim in (0, 1))
        return box._replace(row=row * box.rows, column=column * box.columns)

    def shards(self, mesh: Mesh, dim: int) -> Group:
        """The ranks that share out this dimension."""
        return mesh.along(*(axis for axis, shared in self.sharding.items() if shared == dim))

    def gradient_group(self, mesh: Mesh) -> Group:
        """The ranks that hold this rank's shard and compute it other gradients, which they sum."""
        return mesh.along(*(axis for axis in mesh.gradients.axes if axis not in self.sharding))

    def copies(self, mesh: Mesh) -> Group:
        """The ranks of a stage that hold the same shard with the same gradient. The first counts it and saves it."""
        others = {*self.sharding, *self.gradient_group(mesh).axes}
        return mesh.along(*(axis for axis in mesh.stage.axes if axis not in others))

    def boxes(self, mesh: Mesh, start: int, length: int) -> Iterator[tuple[int, Box]]:
        """A range of a rank's flattened shard as boxes, each with its offset in the range. Padding is left out."""
        for offset, box in self.shard(mesh).cut(start, length):
            if (real := box.overlap(Box.whole(self.shape))).size:
                yield offset, real
