"""Which part of the vocabulary a rank's output layer holds."""

from dataclasses import dataclass

import torch.distributed as dist


@dataclass(frozen=True)
class VocabShard:
    """This rank's rows of the output layer: ids from `start`. Those at or past `size` are padding."""

    start: int
    size: int
    group: "dist.ProcessGroup | None"
