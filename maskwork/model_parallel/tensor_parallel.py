"""The collectives of tensor and sequence parallelism, on activations [tokens, channels].

A "region" runs from a column-parallel layer to the row-parallel one after it, as in Megatron: there every rank has all
tokens and a share of the channels. Between regions it has all channels, and all tokens or, with sequence parallelism,
a contiguous share of them.
"""

import functools
import math
import warnings
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from maskwork.io.imports import without_trackers


@functools.cache
def megatron_mappings() -> ModuleType:
    """megatron-core's collectives. Importing them takes seconds, and a tensor group of one needs none."""
    with warnings.catch_warnings(), without_trackers():
        # It warns that Transformer Engine and apex are missing. The collectives use neither.
        warnings.simplefilter("ignore")
        from megatron.core.tensor_parallel import mappings
    module: ModuleType = mappings
    return module


@dataclass(frozen=True)
class TensorParallel:
    """A tensor-parallel group, as one of its ranks sees it. In a group of one, nothing is sent.

    Sequence parallelism pads the tokens to a multiple of the group's size. `num_tokens` is their number without that.
    """

    rank: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None
    sequence_parallel: bool = False
    sequence_parallel_params: dict[int, Tensor] | None = None
    """If given, `sync_grad_in_sp` only notes its parameters here, and the engine sums their gradients once a step."""

    def copy_to_tp_region(self, x: Tensor, num_tokens: int, grad_sum: "GradSum | None" = None) -> Tensor:
        """All tokens, for column-parallel layers. The backward pass sums the ranks' gradients.

        A caller that starts that sum early passes its own `grad_sum`.
        """
        if self.size == 1:
            return x
        copied: Tensor = _CopyToRegion.apply(x, num_tokens, grad_sum or GradSum(self))
        return copied

    def reduce_from_tp_region(self, x: Tensor) -> Tensor:
        """The sum of the ranks' partial results."""
        if self.sequence_parallel:
            return self._map("reduce_scatter_to_sequence_parallel_region", self._padded(x))
        return self._map("reduce_from_tensor_model_parallel_region", x)

    def gather(self, x: Tensor, num_tokens: int) -> Tensor:
        """All tokens, for work that every rank repeats."""
        if not self.sequence_parallel:
            return x
        return self._map("gather_from_sequence_parallel_region", x, tensor_parallel_output_grad=False)[:num_tokens]

    def scatter(self, x: Tensor) -> Tensor:
        """This rank's tokens: the inverse of `gather`. It takes integers too."""
        return self._map("scatter_to_sequence_parallel_region", self._padded(x)) if self.sequence_parallel else x

    def gather_channels(self, x: Tensor) -> Tensor:
        """The whole output of a column-parallel layer."""
        return self._map("gather_from_tensor_model_parallel_region", x)

    def share_channels(self, x: Tensor) -> Tensor:
        """Every rank's channels, within a region. Each rank uses them differently, so their gradients are summed."""
        return self._map("all_gather_last_dim_from_tensor_parallel_region", x)

    def sync_grad(self, parameter: Tensor) -> Tensor:
        """Sums the gradient of a parameter that every rank holds, but that meets only this rank's heads."""
        if self.sequence_parallel:
            return self.sync_grad_in_sp(parameter)
        return self._map("copy_to_tensor_model_parallel_region", parameter)

    def sync_grad_in_sp(self, parameter: Tensor) -> Tensor:
        """Sums the gradient of a parameter that every rank holds, but that meets only this rank's tokens."""
        if not self.sequence_parallel:
            return parameter
        if self.sequence_parallel_params is None:
            return self._map("copy_to_tensor_model_parallel_region", parameter)
        self.sequence_parallel_params[id(parameter)] = parameter
        return parameter

    def part_of_grad(self, x: Tensor) -> Tensor:
        """`x` with an equal part of its gradient, for work within a region that every rank repeats."""
        return x if self.size == 1 else x.detach().lerp(x, 1 / self.size)

    def sum_in_place(self, tensors: list[Tensor]) -> None:
        """Sum small tensors over the group, in one all-reduce."""
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        dist.all_reduce(flat, group=self.group)
        sums = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(tensors, [part.view_as(tensor) for part, tensor in zip(sums, tensors, strict=True)])

    def local_tokens(self, num_tokens: int) -> int:
        """How many tokens a rank holds between regions."""
        return math.ceil(num_tokens / self.size) if self.sequence_parallel else num_tokens

    def without_sp(self) -> "TensorParallel":
        """The same group, for layers in which every rank holds all tokens."""
        return replace(self, sequence_parallel=False) if self.sequence_parallel else self

    def _padded(self, x: Tensor) -> Tensor:
        extra = -len(x) % self.size
        return F.pad(x, (0, 0) * (x.dim() - 1) + (0, extra)) if extra else x

    def _map(self, mapping: str, x: Tensor, **options: bool) -> Tensor:
        if self.size == 1:
            return x
        # megatron reduces in place, and so would lose the sum of a tensor that is not contiguous.
        result: Tensor = getattr(megatron_mappings(), mapping)(x.contiguous(), group=self.group, **options)
        return result


class GradSum:
    """The group's sum of the gradient that leaves a region. Once started, it runs beside the weights' gradients."""

    def __init__(self, tp: TensorParallel) -> None:
        self.tp = tp
        self._under_way: tuple[Any, Tensor] | None = None

    def start(self, grad: Tensor) -> None:
        """`grad` may be overwritten."""
        tp = self.tp
        if tp.sequence_parallel:
            total = grad.new_empty(tp.local_tokens(len(grad)), *grad.shape[1:])
            transfer = dist.reduce_scatter_tensor(total, tp._padded(grad), group=tp.group, async_op=True)
        else:
            total, transfer = grad, dist.all_reduce(grad, group=tp.group, async_op=True)
        self._under_way = transfer, total

    def finish(self, grad: Tensor) -> Tensor:
        if self._under_way is None:
            self.start(grad.contiguous())
        assert self._under_way
        (transfer, total), self._under_way = self._under_way, None
        transfer.wait()
        return total


class _CopyToRegion(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, num_tokens: int, grad_sum: GradSum) -> Tensor:
        ctx.grad_sum = grad_sum
        return grad_sum.tp.gather(x, num_tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.grad_sum.finish(grad), None, None
