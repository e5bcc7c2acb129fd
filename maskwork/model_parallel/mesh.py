"""The ranks of a job as a grid of named axes, and the groups of ranks that work together for each purpose.

Code asks for a group by its purpose, such as `mesh.rows` or `mesh.gradients`, and not by its axes. Several purposes
may have the same ranks. A new axis is added to `Axis` and to the purposes that span it, and nowhere else.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, get_args

from maskwork.config.training import ParallelConfig

Axis = Literal["pipeline", "data", "expert", "context", "tensor"]
AXES: tuple[Axis, ...] = get_args(Axis)
"""The order of ranks. Pipeline stages are furthest apart. Tensor peers are neighbours, so that they share a node.

The replicas lie along `data` and `expert`. Those along `expert` hold different experts.
"""


@dataclass(frozen=True)
class Mesh:
    """The size of each axis, and one rank's place in the grid. The default is a single process."""

    sizes: Mapping[Axis, int] = field(default_factory=dict, hash=False)
    """An axis that is left out has size 1."""
    rank: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", {axis: self.sizes.get(axis, 1) for axis in AXES})

    @classmethod
    def of(cls, parallel: ParallelConfig, ranks: int, rank: int = 0) -> "Mesh":
        """Data parallelism takes the ranks that remain. If the settings do not fit them, `size` is not `ranks`."""
        sizes: dict[Axis, int] = {
            "pipeline": parallel.pipeline,
            "expert": parallel.expert,
            "context": parallel.context,
            "tensor": parallel.tensor,
        }
        return cls(sizes | {"data": max(1, ranks // math.prod(sizes.values()))}, rank)

    @property
    def size(self) -> int:
        return math.prod(self.sizes.values())

    def at(self, rank: int) -> "Mesh":
        """The same grid, as another rank sees it."""
        return replace(self, rank=rank)

    def along(self, *axes: Axis) -> "Group":
        """The ranks whose places differ from this one's only on these axes."""
        return Group(self, tuple(axis for axis in AXES if axis in axes))

    def across(self, group: "Group") -> "Group":
        """One rank of each group like this one: those with the same index in theirs."""
        return self.along(*(axis for axis in AXES if axis not in group.axes))

    @property
    def tensor(self) -> "Group":
        """The ranks that share each layer."""
        return self.along("tensor")

    @property
    def context(self) -> "Group":
        """The ranks that share out each row's tokens. They read the same rows, and hold the same weights."""
        return self.along("context")

    @property
    def experts(self) -> "Group":
        """The ranks that share out each layer's experts. They have different rows, and send each other tokens."""
        return self.along("expert")

    @property
    def pipeline(self) -> "Group":
        """One rank of each pipeline stage. `index` is this rank's stage."""
        return self.along("pipeline")

    @property
    def rows(self) -> "Group":
        """The ranks that share out the rows of the global batch: one of each replica."""
        return self.along("data", "expert")

    @property
    def replica(self) -> "Group":
        """The ranks that work on the same rows: all stages, with their context and tensor ranks."""
        return self.across(self.rows)

    @property
    def stage(self) -> "Group":
        """All ranks of this pipeline stage."""
        return self.across(self.pipeline)

    @property
    def gradients(self) -> "Group":
        """The ranks that hold the same weights and sum their gradients. ZeRO shares its partitions out over them."""
        return self.along("data", "expert", "context")

    @property
    def expert_gradients(self) -> "Group":
        """The same for the experts' weights: those of `gradients` that hold the same experts."""
        return self.along("data", "context")


@dataclass(frozen=True)
class Group:
    """Some ranks of a mesh, as one of them sees them. `ProcessGroups` gives the group that collectives take."""

    mesh: Mesh
    axes: tuple[Axis, ...]

    @property
    def size(self) -> int:
        return math.prod(self.mesh.sizes[axis] for axis in self.axes)

    @property
    def index(self) -> int:
        """This rank's place in the group."""
        index = 0
        for axis in self.axes:
            index = index * self.mesh.sizes[axis] + self._place(axis)
        return index

    def member(self, index: int) -> Mesh:
        """The mesh as the member with this index sees it."""
        rank = self.mesh.rank
        for axis in reversed(self.axes):
            index, place = divmod(index, self.mesh.sizes[axis])
            rank += (place - self._place(axis)) * self._stride(axis)
        return self.mesh.at(rank)

    def everywhere(self) -> list[list[int]]:
        """The members of this group and of every other along the same axes."""
        across = self.mesh.at(0).across(self)
        starts = (across.member(index).rank for index in range(across.size))
        offsets = [self.mesh.at(0).along(*self.axes).member(index).rank for index in range(self.size)]
        return [[start + offset for offset in offsets] for start in starts]

    def share(self, count: int) -> range:
        """This rank's part of so many things, such as the rows of a batch. Parts differ by at most one."""
        return range(count * self.index // self.size, count * (self.index + 1) // self.size)

    def _stride(self, axis: Axis) -> int:
        return math.prod(self.mesh.sizes[inner] for inner in AXES[AXES.index(axis) + 1 :])

    def _place(self, axis: Axis) -> int:
        return self.mesh.rank // self._stride(axis) % self.mesh.sizes[axis]
