"""A rank's place among the ranks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Axis:
    index: int = 0
    size: int = 1


@dataclass(frozen=True)
class Mesh:
    """Tensor peers are neighbours, so that they share a node; stages are furthest apart."""

    tensor: Axis = Axis()
    data: Axis = Axis()
    pipeline: Axis = Axis()

    @classmethod
    def of(cls, rank: int, ranks: int, tensor: int, pipeline: int) -> "Mesh":
        data = ranks // (tensor * pipeline)
        return cls(
            Axis(rank % tensor, tensor), Axis(rank // tensor % data, data), Axis(rank // (tensor * data), pipeline)
        )

    def rows(self, global_size: int) -> range:
        """This rank's rows of the global batch."""
        share = global_size // self.data.size
        return range(self.data.index * share, (self.data.index + 1) * share)
