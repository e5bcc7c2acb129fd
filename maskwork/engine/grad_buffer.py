"""ZeRO-1's fp32 gradients of a bf16 model, and their sum over replicas during the last backward pass.

Left to itself, DeepSpeed adds each tensor's gradient to this buffer with three launches a micro-batch, and sums the
buffer in one blocking call after the last. It has no setting for either.
"""

import functools
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass
class _Bucket:
    """Neighbouring gradients that are summed in one all-reduce."""

    start: int
    stop: int
    depth: int
    """The place in the model of its first parameter. The backward pass reaches higher ones sooner."""
    members: set[int] = field(default_factory=set)
    """The ids of its parameters."""


class GradBuffer:
    """Gives each parameter its slice of the buffer as `main_grad`, to which the fast ops add directly."""

    def __init__(
        self,
        buffer: Tensor,
        parameters: Sequence[Tensor],
        model: torch.nn.Module,
        group: "dist.ProcessGroup | None",
        bucket_size: int,
        wire_dtype: torch.dtype,
    ) -> None:
        """`parameters` are in the buffer's order."""
        self._buffer, self._group, self._wire_dtype = buffer, group, wire_dtype
        depths = {id(parameter): depth for depth, parameter in enumerate(model.parameters())}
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
        self._buckets = sorted(buckets, key=lambda bucket: -bucket.depth) if dist.get_world_size(group) > 1 else []
        self._unsent: deque[_Bucket] = deque()
        self._ready: set[int] = set()
        self._transfers: list[tuple[Any, Tensor, Tensor]] = []
        # A parameter's node runs once in each backward pass, after all its uses. It lives only while it is held.
        self._nodes = [torch.autograd.graph.get_gradient_edge(parameter).node for parameter in parameters]
        self._hooks = [
            node.register_hook(functools.partial(self._on_gradient, parameter))
            for node, parameter in zip(self._nodes, parameters, strict=True)
        ]

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def begin_last_backward(self) -> None:
        """From now on, a bucket leaves as soon as its gradients are whole."""
        self._unsent, self._ready = deque(self._buckets), set()

    def finish(self) -> None:
        """Send what is left, and make the device wait for all sums."""
        while self._unsent:
            self._send(self._unsent.popleft())
        for transfer, sent, gradients in self._transfers:
            transfer.wait()
            if sent is not gradients:
                gradients.copy_(sent)
        self._transfers.clear()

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
