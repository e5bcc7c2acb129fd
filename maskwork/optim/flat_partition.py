"""ZeRO gives each rank flat slices of the parameters. This maps them back to names and boxes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from torch import Tensor

from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.param_spec import Box, ParamSpec, Unit

WEIGHTS = "weights"


class Piece(NamedTuple):
    """A view of one box of a parameter, or of its optimizer state, as a checkpoint stores it."""

    name: str
    box: Box
    values: Tensor
    owned: bool
    """Whether this rank is the one that saves it."""


class Cuts(NamedTuple):
    """How ZeRO cuts a parameter's flattened shard. It lies at `first` in a vector, of which a replica has `share`.

    The replicas are those of the parameter's `gradient_group`.
    """

    size: int
    first: int
    share: int

    def holders(self) -> range:
        """The replicas that hold some of it."""
        return range(self.first // self.share, -(-(self.first + self.size) // self.share))

    def held_by(self, replica: int) -> range:
        return range(max(0, replica * self.share - self.first), min(self.size, (replica + 1) * self.share - self.first))


@dataclass(frozen=True)
class ParamFragment:
    """Elements from `start` of this rank's share of a parameter, which lie at `span` in the flat slice."""

    spec: ParamSpec
    start: int
    span: slice
    owned: bool
    """False for a copy of what a tensor peer or an earlier stage holds."""
    expert: int = 0
    """Set by `by_unit`."""

    @property
    def unit(self) -> Unit:
        return Unit(self.spec.name, self.expert)

    @property
    def length(self) -> int:
        return int(self.span.stop - self.span.start)

    def by_unit(self, mesh: Mesh) -> Iterator["ParamFragment"]:
        """Itself, or for a stack of experts a fragment for each that it has a part of."""
        if not self.spec.is_by_expert:
            yield self
            return
        shard, shift = self.spec.shard(mesh), self.span.start - self.start
        for row in range(shard.rows):
            start, stop = max(self.start, row * shard.columns), min(self.start + self.length, (row + 1) * shard.columns)
            if start < stop:
                yield replace(self, start=start, span=slice(start + shift, stop + shift), expert=shard.row + row)

    def boxes(self, mesh: Mesh) -> Iterator[tuple[int, Box]]:
        """Its boxes of the whole tensor, each with its offset in the fragment."""
        return self.spec.boxes(mesh, self.start, self.length)

    def pieces(self, values: Tensor, mesh: Mesh) -> Iterator[Piece]:
        """Views of `values`, which has one for each of the fragment's elements."""
        for offset, box in self.boxes(mesh):
            yield Piece(self.spec.name, box, values[offset : offset + box.size].view(box.rows, box.columns), self.owned)


@dataclass(frozen=True)
class FlatPartition:
    """This rank's slice of the fp32 master weights of a group of parameters. Only ZeRO-3 makes several."""

    master: Tensor
    fragments: list[ParamFragment]
    mesh: Mesh
    cuts: dict[str, Cuts] = field(default_factory=dict)
    """For every parameter of the group."""
    state: dict[str, list[Piece]] = field(default_factory=dict)
    """The optimizer's state, by kind."""

    @property
    def grad(self) -> Tensor:
        """The gradient of `master`, which it has during a step. An update may overwrite it."""
        assert self.master.grad is not None
        return self.master.grad

    @cached_property
    def by_unit(self) -> list[ParamFragment]:
        """The fragments, cut between experts."""
        return [part for fragment in self.fragments for part in fragment.by_unit(self.mesh)]

    def pieces(self, kind: str, owned_only: bool = False) -> Iterator[tuple[str, Box, Tensor]]:
        """Views of the weights, or of one kind of state."""
        pieces: Iterable[Piece] = self._weights() if kind == WEIGHTS else self.state[kind]
        return ((name, box, values) for name, box, values, owned in pieces if owned or not owned_only)

    def owned_parts(self, flat: Tensor) -> dict[Unit, Tensor]:
        """The parts of the weights, or of their gradient, that this rank counts in a sum over ranks."""
        return {each.unit: flat[each.span] for each in self.by_unit if each.owned and each.length}

    def _weights(self) -> Iterator[Piece]:
        for fragment in self.fragments:
            yield from fragment.pieces(self.master.detach()[fragment.span], self.mesh)
