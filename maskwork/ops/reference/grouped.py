"""Linear layers of which each run of rows has its own, as in a mixture of experts."""

from collections.abc import Sequence

import torch
from torch import Tensor


def grouped_linears(x: Tensor, weights: Sequence[Tensor], ends: Tensor, transposed: bool = False) -> tuple[Tensor, ...]:
    """For each weight [groups, out, in], every group's rows of `x [rows, in]` times the transpose of its own matrix.

    `ends`, in int32, has the row at which each group ends. The last is `rows`. A `transposed` weight is
    [groups, in, out]. Here every row meets every matrix, so that no shape depends on `ends`.
    """
    group = (torch.arange(len(x), device=x.device)[:, None] >= ends).sum(1)
    products = (torch.einsum("ri,gio->rgo", x, weight if transposed else weight.mT) for weight in weights)
    return tuple(each.gather(1, group[:, None, None].expand(-1, 1, each.shape[2]))[:, 0] for each in products)
