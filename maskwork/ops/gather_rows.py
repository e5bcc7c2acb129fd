"""Rows of a large table, without a gradient of the table's size for each micro-batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def summed_grad(parameter: Tensor) -> Tensor | None:
    """The gradient that an earlier micro-batch has left, if the next may be added straight to it.

    A separate sum costs as much as a small micro-batch's product. In 16 bits DeepSpeed may move the gradient
    elsewhere at any time.
    """
    return parameter.grad if parameter.dtype == torch.float32 and parameter.is_leaf else None


def gather_rows(table: Tensor, ids: Tensor) -> Tensor:
    """`table[ids]`, for a vector of ids. Where the table has an fp32 gradient, only these rows are added to it.

    A GPU adds repeated ids in any order, so this is not for a table whose copies must stay bit-equal unsummed.
    """
    main_grad = getattr(table, "main_grad", None)
    if main_grad is None and table.dtype != torch.float32:
        return F.embedding(ids, table)
    rows: Tensor = _GatherRows.apply(table, ids, main_grad)
    return rows


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor, main_grad: Tensor | None) -> Tensor:
        ctx.shape, ctx.main_grad = table.shape, main_grad
        ctx.save_for_backward(table, ids)
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        table, ids = ctx.saved_tensors
        total = summed_grad(table) if ctx.main_grad is None else ctx.main_grad
        if total is None:
            return grad.new_zeros(ctx.shape).index_add_(0, ids, grad), None, None
        total.index_add_(0, ids, grad.float())
        return None, None, None
