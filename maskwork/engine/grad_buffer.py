"""Our own gradient path under ZeRO-1: one flat fp32 buffer, summed over replicas during the last backward pass.

The buffer is cut into buckets, and each bucket is one of DeepSpeed's parameter groups. So every replica has an equal
share of each, and a reduce-scatter gives it the sum of just that share, for half the traffic of an all-reduce.
Experts that are spread over ranks have buckets of their own, whose replicas are the ranks that hold the same experts.

DeepSpeed holds, partitions and gathers the weights, and sees no gradient. It would take several launches for each
tensor and micro-batch, and as many for the norm and the clip.
"""

import functools
import math
from collections import deque
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.distributed.cuda_graphs import between_graphs
from maskwork.engine.gradient_sync import GradientSync, UpdateResult, within_limit
from maskwork.engine.parameters import StageParameters
from maskwork.engine.zero import Zero
from maskwork.model_parallel.mesh import Group
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.optim.norms import norms
from maskwork.optim.optimizer import Optimizer
from maskwork.optim.segments import runs


@dataclass(frozen=True)
class _Bucket:
    """Neighbouring gradients that are summed in one collective."""

    gradients: Tensor
    members: frozenset[int]
    """The ids of its parameters."""
    layer: int
    """The lowest that it has a parameter of. The backward pass reaches higher ones sooner."""
    scatters: bool
    """Whether a replica gets only the sum of its own share."""
    replicas: Group

    def own_share(self, flat: Tensor) -> Tensor:
        return flat.view(self.replicas.size, -1)[self.replicas.index]


class BufferSync(GradientSync):
    """Gives each parameter its slice of the buffer as `main_grad`, to which the fast ops add directly.

    So gradients land at fixed addresses, and a CUDA graph can hold a pass. It is cut wherever a bucket is complete.
    """

    @staticmethod
    def parameter_groups(ordered: Sequence[Tensor], stage: StageParameters, bucket_size: int) -> list[list[Tensor]]:
        """The buckets. They end between layers, as a layer may multiply by several matrices that lie side by side."""
        if stage.mesh.gradients.size == 1:
            return [list(ordered)]
        groups, size = [[ordered[0]]], ordered[0].numel()
        for before, parameter in pairwise(ordered):
            # The buffer goes through the layers once for each kind of parameter, and a bucket keeps to one kind.
            climb = stage.layer(parameter) - stage.layer(before)
            differs = any(kind(parameter) != kind(before) for kind in (stage.is_tied, stage.is_spread))
            if climb < 0 or (climb and size >= bucket_size) or differs:
                groups.append([])
                size = 0
            groups[-1].append(parameter)
            size += parameter.numel()
        return groups

    def __init__(self, zero: Zero, optimizer: Optimizer, tp: TensorParallel) -> None:
        super().__init__(zero, optimizer, tp)
        self._wire_dtype = zero.engine.communication_data_type
        self._tied = zero.parameters.tied_groups(zero.groups, self._mesh.along())
        (self._partition,) = optimizer.partitions
        groups = zero.flat_groups()
        self._buffer = torch.zeros(sum(size for size, _ in groups), device=zero.device)
        slices = self._buffer.split([size for size, _ in groups])
        buckets = [self._bucket(gradients, members) for gradients, (_, members) in zip(slices, groups, strict=True)]
        self._own_shares = [bucket.own_share(bucket.gradients) for bucket in buckets]
        # Every replica sends its buckets in this order. A lone one has nothing to send.
        self._buckets = sorted((each for each in buckets if each.replicas.size > 1), key=lambda each: -each.layer)
        self._unsent = deque(self._buckets)
        self._sending, self._complete = False, frozenset[int]()
        self._incomplete, self._ready = deque[_Bucket](), set[int]()
        """In the current backward pass: the buckets that lack a gradient, and the parameters that have theirs."""
        self._transfers: list[tuple[dist.Work, Tensor, Tensor]] = []
        self._squares = torch.empty(0)
        parameters = zero.parameters.trainable
        self.gradients: list[Tensor] = list(map(attrgetter("main_grad"), parameters))
        # A parameter's node runs once in each backward pass, after all its uses. It lives only while it is held.
        self._nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in parameters]
        self._hooks = [
            node.register_hook(functools.partial(self._on_gradient, parameter))
            for node, parameter in zip(self._nodes, parameters, strict=True)
        ]
        zero.patch(closing(self))

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def forward(self, *arguments: Any) -> Any:
        return self._zero.engine.module(*arguments)

    def begin_backward(self, last: bool) -> None:
        """During the last pass, a bucket leaves as soon as it is complete. A graph's replay calls only this."""
        self._sending = last

    def backward(self, loss: Tensor, last: bool) -> None:
        self.begin_backward(last)
        self._incomplete, self._ready = deque(self._unsent), set(self._complete)
        loss.backward()

    def complete(self, parameters: frozenset[int]) -> None:
        self._complete = parameters
        while self._unsent and self._unsent[0].members <= parameters:
            self._send(self._unsent.popleft())

    def finish(self) -> None:
        """It starts the norms too. They are then ready when the host has waited for the losses."""
        while self._unsent:
            self._send(self._unsent.popleft())
        for transfer, summed, gradients in self._transfers:
            transfer.wait()
            if summed.dtype != gradients.dtype:
                gradients.copy_(summed)
        self._transfers, self._unsent, self._complete = [], deque(self._buckets), frozenset()
        self._sum_within_replica(attrgetter("main_grad"))
        self._equalise_tied_gradients()
        shares = self._own_shares
        self._partition.master.grad = torch.cat(shares) if len(shares) > 1 else shares[0]
        self._equalise_tensor_peers(self._partition)
        self.on_gradients(self._partition, 1.0)
        self._squares = self._summed_squares([self._own_norm(), *self._optimizer.weight_norms()])

    def update(self, lr: float, number: int, skip_above: float) -> UpdateResult:
        partition, optimizer = self._partition, self._optimizer
        grad_square, *weight_squares = self._squares.tolist()
        norm, clip = math.sqrt(grad_square), optimizer.settings.clip
        if applied := within_limit(norm, skip_above):
            if 0 < clip < norm:
                partition.grad.mul_(clip / (norm + 1e-6))
            optimizer.step(partition, lr, number, weight_squares)
            self._zero.copy_master_to_model()
        partition.master.grad = None
        self._buffer.zero_()
        return UpdateResult(norm, applied)

    def _bucket(self, gradients: Tensor, members: list[Tensor]) -> _Bucket:
        stage = self._zero.parameters
        for parameter, start in zip(members, accumulate(map(Tensor.numel, members), initial=0), strict=False):
            vars(parameter)["main_grad"] = gradients[start : start + parameter.numel()].view(parameter.shape)
        # Stages share out a tied weight differently, so each needs all of its sum. gloo's reduce-scatter is only an
        # all-reduce of a copy.
        scatters = gradients.is_cuda and not stage.is_tied(members[0])
        layer = min(map(stage.layer, members))
        return _Bucket(gradients, frozenset(map(id, members)), layer, scatters, stage.replicas(members[0]))

    def _on_gradient(self, parameter: Any, *_: Any) -> None:
        if parameter.grad is not None:  # It came from one of torch's own ops.
            parameter.main_grad.add_(parameter.grad)
            parameter.grad = None
        self._ready.add(id(parameter))
        while self._incomplete and self._incomplete[0].members <= self._ready:
            self._incomplete.popleft()
            between_graphs(self._send_next)

    def _send_next(self) -> None:
        if self._sending:
            self._send(self._unsent.popleft())

    def _send(self, bucket: _Bucket) -> None:
        sent, group = bucket.gradients.to(self._wire_dtype), self._zero.groups[bucket.replicas]
        if bucket.scatters:
            summed, gradients = bucket.own_share(sent), bucket.own_share(bucket.gradients)
            transfer = dist.reduce_scatter_tensor(summed, sent, group=group, async_op=True)
        else:
            summed, gradients = sent, bucket.gradients
            transfer = dist.all_reduce(sent, group=group, async_op=True)
        self._transfers.append((transfer, summed, gradients))

    def _equalise_tied_gradients(self) -> None:
        """Give all replicas the first one's sums over more than two stages, which NCCL may round in another order.

        Stages leave an element of a tied tensor to different replicas, so its copies would drift apart.
        """
        for parameter, holders in self._tied:
            if holders.size() > 2 and (replicas := self._zero.parameters.replicas(parameter)).size > 1:
                dist.broadcast(vars(parameter)["main_grad"], replicas.member(0).rank, group=self._zero.groups[replicas])

    def _own_norm(self) -> Tensor:
        """Of the gradients that this rank, and no other, counts."""
        grad, spans = self._partition.grad, runs(self._partition.fragments, attrgetter("owned"))
        parts = norms([grad[span] for owned, span in spans if owned]) or [grad.new_zeros(())]
        norm: Tensor = torch.linalg.vector_norm(torch.stack(parts)) if len(parts) > 1 else parts[0]
        return norm
