"""A rank's place on the three axes of parallelism: tensor (tp), data (dp) and pipeline (pp)."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mesh:
    """This rank's index on each axis, and the axes' sizes. The default is a single process."""

    tp_rank: int = 0
    tp_size: int = 1
    dp_rank: int = 0
    dp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1

    @classmethod
    def of(cls, rank: int, world_size: int, tp_size: int, pp_size: int) -> "Mesh":
        """Tensor peers are neighbours, so that they share a node. Pipeline stages are furthest apart."""
        dp_size = world_size // (tp_size * pp_size)
        tensor_group, tp_rank = divmod(rank, tp_size)
        pp_rank, dp_rank = divmod(tensor_group, dp_size)
        return cls(tp_rank, tp_size, dp_rank, dp_size, pp_rank, pp_size)

    def rows(self, global_size: int) -> range:
        """This rank's rows of the global batch."""
        share = global_size // self.dp_size
        return range(self.dp_rank * share, (self.dp_rank + 1) * share)
