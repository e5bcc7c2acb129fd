"""Rows of an embedding table. Once a micro-batch has left a gradient, later ones add only their rows to it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.ops.cpu.matmul import summed_grad


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    rows: Tensor = _Embedding.apply(table, ids) if table.dtype == torch.float32 else F.embedding(ids, table)
    return rows


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, ids: Tensor) -> Tensor:
        ctx.shape = table.shape
        ctx.save_for_backward(table, ids)
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None]:
        table, ids = ctx.saved_tensors
        total = summed_grad(table)
        if total is None:
            return grad.new_zeros(ctx.shape).index_add_(0, ids, grad), None
        total.index_add_(0, ids, grad)
        return None, None
