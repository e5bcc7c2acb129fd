"""Which part of the vocabulary a rank's output layer holds, and a teacher's output layer over the same part."""

from dataclasses import dataclass

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class VocabShard:
    """This rank's rows of the output layer: ids from `start`. Those at or past `size` are padding."""

    start: int
    size: int
    group: "dist.ProcessGroup | None"

    def real_rows(self, rows: int) -> int:
        """How many of this rank's rows stand for ids."""
        return max(0, min(rows, self.size - self.start))


@dataclass(frozen=True)
class TeacherLogits:
    """A teacher's logits, not yet multiplied out. Its table has the student's rows, and may have another width."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    size: int
    """The ids that it knows, which are at most the student's. Any others have a probability of zero."""
    temperature: float
    loss_weights: Tensor
    """What each row's divergence is multiplied by."""
