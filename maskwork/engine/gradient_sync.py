"""The way from a backward pass to the update: the sums of the gradients, their norm and the clip.

A run takes one of two paths, which its plan chooses. `ZeroSync`, here, leaves the work to DeepSpeed. `BufferSync`, in
`grad_buffer.py`, does it in a few launches on one flat buffer.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.engine import patches
from maskwork.engine.parameters import StageParameters
from maskwork.engine.zero import Zero
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.optim.flat_partition import FlatPartition
from maskwork.optim.optimizer import Optimizer
from maskwork.optim.segments import runs
from maskwork.planning.gradient_path import needs_buckets


class UpdateResult(NamedTuple):
    grad_norm: float
    """Before clipping."""
    applied: bool


class GradientSync(ABC):
    """A step calls `forward` and `backward` for each micro-batch, then `finish`, then `update`, on all ranks."""

    _tied: list[tuple[Tensor, dist.ProcessGroup]]

    @staticmethod
    def parameter_groups(ordered: Sequence[Tensor], stage: StageParameters, bucket_size: int) -> list[list[Tensor]]:
        """ZeRO flattens each group and shares it out. By default there is only one.

        DeepSpeed's own step sums a norm for each group over all stages, and would hang if a stage had fewer.
        """
        return [list(ordered)]

    def __init__(self, zero: Zero, optimizer: Optimizer, tp: TensorParallel) -> None:
        self._zero, self._optimizer, self._tp, self._mesh = zero, optimizer, tp, zero.parameters.mesh
        self.on_gradients: Callable[[FlatPartition, float], None] = lambda partition, clipped_by: None
        """Is shown each partition's summed gradients, and what the clip has so far divided them by."""

    @abstractmethod
    def forward(self, *arguments: Any) -> Any:
        """Call the stage's module."""

    @abstractmethod
    def backward(self, loss: Tensor, last: bool) -> None:
        """One micro-batch's backward pass. The losses of all micro-batches and replicas are parts of one sum."""

    def complete(self, parameters: frozenset[int]) -> None:  # noqa: B027
        """No later pass of this step adds to the gradients of the parameters with these ids. Their sums may begin."""

    @abstractmethod
    def finish(self) -> None:
        """The sums that the backward passes have left."""

    @abstractmethod
    def update(self, lr: float, number: int, skip_above: float) -> UpdateResult:
        """Clip the gradients and apply update `number`, unless their norm is not finite or is over `skip_above`."""

    def _sum_within_replica(self, gradient_of: Callable[[Tensor], Tensor]) -> None:
        """Under sequence parallelism, norms and biases over the tensor group, whose ranks have each seen some tokens.

        Then tied weights over their stages. Coming last, that keeps the copies equal bit for bit.
        """
        if shared := [each for each in (self._tp.sequence_parallel_params or {}).values() if each.requires_grad]:
            self._tp.sum_in_place(list(map(gradient_of, shared)))
        for parameter, holders in self._tied:
            dist.all_reduce(gradient_of(parameter), group=holders)

    def _equalise_tensor_peers(self, partition: FlatPartition) -> None:
        """Give all tensor peers the first one's gradients of the parameters that each holds whole.

        They compute the same ones, but a GPU's atomic sums and NCCL's rings round in an order of their own. The copies
        would drift apart, which could not be told from a fault.
        """
        if self._tp.size == 1:
            return
        spans = runs(partition.fragments, lambda fragment: "tensor" in fragment.spec.sharding)
        if parts := [partition.grad[span] for is_shared_out, span in spans if not is_shared_out]:
            flat = torch.cat(parts).to(self._zero.device)
            dist.broadcast(flat, self._mesh.tensor.member(0).rank, group=self._tp.group)
            torch._foreach_copy_(parts, flat.to(partition.grad.device).split(list(map(len, parts))))

    def _summed_squares(self, norms: list[Tensor]) -> Tensor:
        """One sum over all ranks, which gives a tied tensor's copies the same value."""
        squares = torch.stack(norms).square().to(self._zero.device)
        dist.all_reduce(squares)
        return squares


def within_limit(norm: float, skip_above: float) -> bool:
    return math.isfinite(norm) and norm <= skip_above


class ZeroSync(GradientSync):
    """ZeRO averages the gradients over replicas, undoes fp16's loss scale, clips, and calls our optimizer.

    ZeRO-2 and 3 average during every backward pass. ZeRO-1 does so during the step's last, or after it where sums
    within a replica must come first.
    """

    def __init__(self, zero: Zero, optimizer: Optimizer, tp: TensorParallel) -> None:
        super().__init__(zero, optimizer, tp)
        parallel, replicas = zero.config.parallel, self._mesh.gradients
        self._after_backward = parallel.reduces_after_backward
        # Stages average over replicas in different orders, and with over two terms the order changes the rounding.
        # So then a tied gradient's sum spans the replicas too, and `finish` leaves that average nothing to round.
        self._tied_over = replicas if replicas.size > 2 else self._mesh.along()
        self._tied = zero.parameters.tied_groups(zero.groups, self._tied_over)
        zero.patch(patches.norms_at_once(zero.optimizer))
        if zero.parameters.tied and replicas.size > 1:
            zero.patch(patches.one_gradient_norm(zero.optimizer, zero.device))
        if zero.stage == 3:
            zero.patch(patches.scatter_at_once(zero.optimizer))
        if zero.stage == 3 and not parallel.offload:
            zero.patch(patches.accumulate_at_once(zero.optimizer))
        if zero.stage == 2 and zero.dtype == torch.float32 and not parallel.offload:
            zero.patch(patches.one_gradient_buffer(zero.optimizer))
        if not needs_buckets(zero.config, replicas.size):
            zero.patch(patches.no_reduction(zero.optimizer))

    def forward(self, *arguments: Any) -> Any:
        return self._zero.engine(*arguments)

    def backward(self, loss: Tensor, last: bool) -> None:
        # At an "accumulation boundary", DeepSpeed ends the step's sums.
        self._zero.engine.set_gradient_accumulation_boundary(last and not self._after_backward)
        # The product undoes ZeRO's average. It is needed with one replica too: given the model's very output,
        # DeepSpeed would divide by the number of micro-batches.
        self._zero.engine.backward(loss * self._mesh.gradients.size, scale_wrt_gas=False)

    def finish(self) -> None:
        # One replica keeps the sum, and the others zeros. In fp16 that could overflow, so each keeps an equal part:
        # their average in fp32 rounds back to the same 16 bits in any order.
        over, in_parts = self._tied_over, self._zero.dtype == torch.float16
        tied = [patches.local_gradient(parameter) for parameter, _ in self._tied if over.size > 1]
        for gradient in tied if in_parts else ():
            gradient.div_(over.size)
        self._sum_within_replica(patches.local_gradient)
        for gradient in tied if over.index and not in_parts else ():
            gradient.zero_()
        if self._after_backward:  # It comes last, as it leaves each rank only the gradients of its partition.
            self._zero.engine.set_gradient_accumulation_boundary(True)
            self._zero.engine.allreduce_gradients()

    def update(self, lr: float, number: int, skip_above: float) -> UpdateResult:
        zero, optimizer = self._zero.optimizer, self._optimizer
        squares = self._summed_squares(norms).tolist() if (norms := optimizer.weight_norms()) else []

        def update(partition: FlatPartition) -> None:
            norm, clip = patches.gradient_norm(zero), optimizer.settings.clip
            self.on_gradients(partition, max(1.0, (norm + 1e-6) / clip) if clip else 1.0)
            if within_limit(norm, skip_above):
                self._equalise_tensor_peers(partition)
                optimizer.step(partition, lr, number, squares)

        zero.clip_grad = optimizer.settings.clip
        self._zero.step(update)
        # This waits for the update. ZeRO-3's stream for gathers does not, and would read the weights too early.
        norm = patches.gradient_norm(zero)
        return UpdateResult(norm, within_limit(norm, skip_above))
