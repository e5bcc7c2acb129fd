"""Our own gradient path: one flat fp32 buffer, summed over replicas during the last backward pass.

DeepSpeed only holds, partitions and gathers the weights. Left to itself, it adds each tensor's gradient to this buffer
with three launches a micro-batch, sums the buffer in one blocking call after the last, and takes the norm and clips
with a launch for each tensor. It has no setting for any of that.
"""

import functools
import math
from collections import deque
from contextlib import closing
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.engine import patches
from maskwork.engine.gradient_sync import GradientSync, UpdateResult, within_limit
from maskwork.engine.zero import Zero
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.optim.norms import norms
from maskwork.optim.optimizer import Optimizer
from maskwork.optim.segments import runs


@dataclass
class _Bucket:
    """Neighbouring gradients that are summed in one all-reduce."""

    start: int
    stop: int
    depth: int
    """The place in the model of its first parameter. The backward pass reaches higher ones sooner."""
    members: set[int] = field(default_factory=set)
    """The ids of its parameters."""


class BufferSync(GradientSync):
    """Gives each parameter its slice of the buffer as `main_grad`, to which the fast ops add directly."""

    def __init__(self, zero: Zero, optimizer: Optimizer, tp: TensorParallel) -> None:
        super().__init__(zero, optimizer, tp)
        zero.patch(patches.no_accumulation(zero.optimizer))
        self._tied = zero.parameters.tied_groups(zero.groups, self._mesh.along())
        self._group, self._wire_dtype = zero.groups[self._mesh.gradients], zero.engine.communication_data_type
        buffer, parameters, own = patches.flat_gradients(zero.optimizer)
        self._buffer, (self._partition,) = buffer, optimizer.partitions
        self._partition.master.grad, bucket_size = own, zero.engine.zero_reduce_bucket_size()
        depths = {id(parameter): depth for depth, parameter in enumerate(zero.parameters.trainable)}
        buckets: list[_Bucket] = []
        start, previous_depth = 0, len(depths)
        for parameter in parameters:
            stop, depth = start + parameter.numel(), depths[id(parameter)]
            vars(parameter)["main_grad"] = buffer[start:stop].view(parameter.shape)
            # The buffer goes through the model once for each kind of parameter, and a bucket keeps to one kind.
            if depth < previous_depth or start - buckets[-1].start >= bucket_size:
                buckets.append(_Bucket(start, stop, depth))
            buckets[-1].stop = stop
            buckets[-1].members.add(id(parameter))
            start, previous_depth = stop, depth
        # Every replica sends its buckets in this order. A lone one has nothing to send.
        self._buckets = sorted(buckets, key=lambda bucket: -bucket.depth) if self._mesh.gradients.size > 1 else []
        self._unsent: deque[_Bucket] = deque()
        self._ready: set[int] = set()
        self._transfers: list[tuple[Any, Tensor, Tensor]] = []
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

    def backward(self, loss: Tensor, last: bool) -> None:
        if last:  # From now on, a bucket leaves as soon as its gradients are whole.
            self._unsent, self._ready = deque(self._buckets), set()
        self._zero.engine.set_gradient_accumulation_boundary(False)
        self._zero.engine.backward(loss * 1, scale_wrt_gas=False)

    def finish(self) -> None:
        while self._unsent:
            self._send(self._unsent.popleft())
        for transfer, sent, gradients in self._transfers:
            transfer.wait()
            if sent is not gradients:
                gradients.copy_(sent)
        self._transfers.clear()
        self._sum_within_replica(attrgetter("main_grad"))

    def update(self, lr: float, number: int, skip_above: float) -> UpdateResult:
        """The norms take one all-reduce, and the one wait for the device."""
        partition, optimizer = self._partition, self._optimizer
        grad_square, *weight_squares = self._summed_squares([self._own_norm(), *optimizer.weight_norms()]).tolist()
        norm, clip = math.sqrt(grad_square), optimizer.settings.clip
        if applied := within_limit(norm, skip_above):
            if 0 < clip < norm:
                partition.grad.mul_(clip / (norm + 1e-6))
            optimizer.step(partition, lr, number, weight_squares)
            self._zero.copy_master_to_model()
        self._buffer.zero_()
        return UpdateResult(norm, applied)

    def _own_norm(self) -> Tensor:
        """Of the gradients that this rank, and no other, counts."""
        grad, spans = self._partition.grad, runs(self._partition.fragments, attrgetter("owned"))
        parts = norms([grad[span] for owned, span in spans if owned]) or [grad.new_zeros(())]
        norm: Tensor = torch.linalg.vector_norm(torch.stack(parts)) if len(parts) > 1 else parts[0]
        return norm

    def _on_gradient(self, parameter: Any, *_: Any) -> None:
        if parameter.grad is not None:  # It came from one of torch's own ops.
            parameter.main_grad.add_(parameter.grad)
            parameter.grad = None
        if self._unsent:
            self._ready.add(id(parameter))
            while self._unsent and self._unsent[0].members <= self._ready:
                self._send(self._unsent.popleft())

    def _send(self, bucket: _Bucket) -> None:
        gradients = self._buffer[bucket.start : bucket.stop]
        sent = gradients.to(self._wire_dtype)
        self._transfers.append((dist.all_reduce(sent, group=self._group, async_op=True), sent, gradients))
