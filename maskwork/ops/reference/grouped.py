"""Linear layers of which each run of rows has its own, as in a mixture of experts."""

from collections.abc import Sequence

import torch
from torch import Tensor


def grouped_linears(x: Tensor, weights: Sequence[Tensor], ends: Tensor, transposed: bool = False) -> tuple[Tensor, ...]:
    """For each weight [groups, out, in], every group's rows of `x [rows, in]` times the transpose of its own matrix.

    `ends`, in int32, has the row at which each group ends. The last is `rows`. A `transposed` weight is
    [groups, in, out].
    """
    groups = x.tensor_split(ends[:-1].tolist())
    return tuple(
        torch.cat([rows @ (matrix if transposed else matrix.T) for rows, matrix in zip(groups, weight, strict=True)])
        for weight in weights
    )
