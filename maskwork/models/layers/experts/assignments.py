"""From tokens to a row for each of their experts, sorted by expert, and back.

Both ways only gather, in both passes. A scatter would add a token's rows in another order each time on a GPU.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Assignments:
    """Each pair of a token and one of its experts, in the order of the experts and then of the tokens."""

    def __init__(self, experts: Tensor, count: int) -> None:
        """`experts` is [tokens, experts per token], and the layer has `count` of them."""
        flat = experts.flatten()
        self.order = flat.short().argsort(stable=True)  # A GPU's radix sort takes a pass for each byte.
        """For each row, its place in the flattened `experts`."""
        self.tokens = self.order // experts.shape[1]
        """For each row, its token."""
        numbers = torch.arange(len(flat), device=flat.device)
        self.rows = torch.empty_like(flat).scatter_(0, self.order, numbers).view_as(experts)
        """For each token, its rows."""
        self.counts = flat.new_zeros(count).scatter_add_(0, flat, flat.new_ones(()).expand_as(flat))
        """The rows of each expert. `bincount` would make the host wait."""

    def repeat(self, x: Tensor) -> Tensor:
        """From [tokens, width] to [rows, width]."""
        rows: Tensor = _Repeat.apply(x, self)
        return rows

    def weighted_sum(self, rows: Tensor, weights: Tensor) -> Tensor:
        """From [rows, width] to [tokens, width], with `weights` in the shape of `experts`."""
        total: Tensor = _WeightedSum.apply(rows, weights, self)
        return total


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, assignments: Assignments) -> Tensor:
        ctx.rows = assignments.rows
        return x.index_select(0, assignments.tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return F.embedding_bag(ctx.rows, grad.contiguous(), mode="sum"), None


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, assignments: Assignments) -> Tensor:
        ctx.assignments, ctx.weights_dtype, weights = assignments, weights.dtype, weights.to(rows.dtype)
        ctx.save_for_backward(rows, weights)
        return F.embedding_bag(assignments.rows, rows.detach(), mode="sum", per_sample_weights=weights.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        (rows, weights), assignments = ctx.saved_tensors, ctx.assignments
        by_row = grad.index_select(0, assignments.tokens)
        grad_weights = (by_row * rows).sum(1, dtype=ctx.weights_dtype)[assignments.rows]
        return by_row.mul_(weights.view(-1, 1)[assignments.order]), grad_weights, None
