"""ZeRO gives each rank flat slices of the parameters. This maps them back to names and boxes."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.param_spec import Box, ParamSpec

WEIGHTS = "weights"


@dataclass(frozen=True)
class ParamFragment:
    """Elements from `start` of this rank's share of a parameter, which lie at `span` in the flat slice."""

    spec: ParamSpec
    start: int
    span: slice
    owned: bool
    """False for a copy of what a tensor peer or an earlier stage holds."""


@dataclass(frozen=True)
class FlatPartition:
    master: Tensor
    fragments: list[ParamFragment]
    mesh: Mesh
    state: dict[str, Tensor] = field(default_factory=dict)

    def pieces(self, kind: str, owned_only: bool = False) -> Iterator[tuple[str, Box, Tensor]]:
        """Views of the weights, or of one moment."""
        values = self.master.detach() if kind == WEIGHTS else self.state[kind]
        for fragment in self.fragments:
            if fragment.owned or not owned_only:
                held = values[fragment.span]
                for offset, box in fragment.spec.boxes(self.mesh, fragment.start, len(held)):
                    yield (fragment.spec.name, box, held[offset : offset + box.size].view(box.rows, box.columns))
