"""The op `grouped_linears`: torch's grouped products on a GPU, and otherwise a back end's product for each group."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork.ops.main_grad import main_grads
from maskwork.ops.matmul import Matmul

_ALIGNMENT = 16
"""Bytes. `grouped_mm` refuses other strides and addresses."""
_MOST_GROUPS = 1023
"""Its kernel refuses more."""


def grouped_products_wait(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the host waits for a GPU's groups, so that no CUDA graph can hold their products.

    torch has a grouped kernel only for bf16 on compute capabilities 9 and 10. Otherwise `grouped_mm` copies the ends
    to the host, and multiplies group by group.
    """
    return dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] not in (9, 10)


def _spoils_empty_groups(device: torch.device) -> bool:
    """After Hopper, a sum over no rows gives whatever the kernel's accumulator held (pytorch#172439)."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] > 9


class GroupedMatmul:
    """The op `grouped_linears`, on a back end's products. The `plain` one never takes `grouped_mm`."""

    def __init__(self, matmul: Matmul, plain: bool = False) -> None:
        self.matmul, self.plain = matmul, plain

    def grouped_linears(
        self, x: Tensor, weights: Sequence[Tensor], ends: Tensor, transposed: bool = False
    ) -> tuple[Tensor, ...]:
        aligned = not any(size * x.itemsize % _ALIGNMENT for weight in weights for size in weight.shape[1:])
        at_once = x.is_cuda and not self.plain and aligned and len(x) and len(ends) <= _MOST_GROUPS
        groups = _AllAtOnce(ends) if at_once else _OneByOne(ends, self.matmul)
        outputs: tuple[Tensor, ...] = _GroupedLinears.apply(groups, self.matmul, transposed, x, *weights)
        return outputs


class _AllAtOnce:
    """One `grouped_mm` for all groups. Every row is in a group, so it leaves none unwritten."""

    def __init__(self, ends: Tensor) -> None:
        self.ends = ends

    def product(self, x: Tensor, matrices: Tensor, total: Tensor | None = None) -> Tensor:
        """Each group's rows times its matrix, added to `total` in place if there is one."""
        if matrices.data_ptr() % _ALIGNMENT:  # ZeRO-3 pads a gathered weight only to a multiple of its ranks.
            matrices = matrices.clone()
        out = F.grouped_mm(x.contiguous(), matrices, offs=self.ends)
        return out if total is None else total.add_(out)

    def outer_product(self, left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
        """`left.T @ right` over each group's rows, added in place to any `total`, which may be of a wider type."""
        out = F.grouped_mm(left.contiguous().T, right.contiguous(), offs=self.ends)
        if _spoils_empty_groups(out.device):
            out.masked_fill_(self.ends.diff(prepend=self.ends.new_zeros(1)).view(-1, 1, 1) == 0, 0)
        return out if total is None else total.add_(out)


class _OneByOne:
    """The same, for sizes that `grouped_mm` refuses, and on a CPU, where it is a loop too but cannot sum in place."""

    def __init__(self, ends: Tensor, matmul: Matmul) -> None:
        self.count, self.matmul = len(ends), matmul
        spans = enumerate(pairwise([0, *ends.tolist()]))
        self.rows = {group: slice(start, end) for group, (start, end) in spans if end > start}

    def product(self, x: Tensor, matrices: Tensor, total: Tensor | None = None) -> Tensor:
        total = x.new_zeros(len(x), matrices.shape[2]) if total is None else total
        for group, rows in self.rows.items():
            self.matmul.input_gradient(x[rows], matrices[group], total[rows])
        return total

    def outer_product(self, left: Tensor, right: Tensor, total: Tensor | None) -> Tensor:
        total = left.new_zeros(self.count, left.shape[1], right.shape[1]) if total is None else total
        for group, rows in self.rows.items():
            self.matmul.weight_gradient(left[rows], right[rows], total[group])
        return total


class _GroupedLinears(torch.autograd.Function):
    """Unlike torch's, it adds to `main_grad`, and saves the weights and not views, so that ZeRO-3 can free them."""

    @staticmethod
    def forward(
        ctx: Any, groups: _AllAtOnce | _OneByOne, matmul: Matmul, transposed: bool, x: Tensor, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.groups, ctx.matmul, ctx.transposed, ctx.main_grads = groups, matmul, transposed, main_grads(*weights)
        ctx.save_for_backward(x, *weights)
        return tuple(groups.product(x, weight if transposed else weight.mT) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        x_needed, *needed = ctx.needs_input_grad[3:]
        grad_x, grad_weights = None, list[Tensor | None]()
        for grad, weight, main_grad, wanted in zip(grads, weights, ctx.main_grads, needed, strict=True):
            if x_needed:
                grad_x = ctx.groups.product(grad, weight.mT if ctx.transposed else weight, grad_x)
            total = ctx.matmul.summed_grad(weight) if main_grad is None else main_grad
            factors = (x, grad) if ctx.transposed else (grad, x)
            result = ctx.groups.outer_product(*factors, total) if wanted else None
            grad_weights.append(result if total is None else None)
        return None, None, None, grad_x, *grad_weights
