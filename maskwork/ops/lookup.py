"""Rows of an embedding table."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.ops.matmul import sums_in_place


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    """`table[ids]`, for a vector of ids."""
    rows: Tensor = _Rows.apply(table, ids) if table.is_cpu and table.dtype == torch.float32 else F.embedding(ids, table)
    return rows


class _Rows(torch.autograd.Function):
    """Once a micro-batch has left a gradient, later ones add only their rows to it, not a table of zeros."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.shape = table.shape
        ctx.save_for_backward(table, ids)
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        table, ids = ctx.saved_tensors
        if not sums_in_place(table):
            return grad.new_zeros(ctx.shape).index_add_(0, ids, grad), None
        table.grad.index_add_(0, ids, grad)
        return None, None
