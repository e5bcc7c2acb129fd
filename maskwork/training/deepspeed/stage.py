"""A slice of the model as DeepSpeed calls it."""

from collections import deque

import torch
from torch import Tensor, nn

from maskwork.models import ForwardContext, Model
from maskwork.models.layers.heads import Loss


class Stage(nn.Module):
    """Micro-batches reach every stage in order, so only activations need to travel through the engine."""

    def __init__(self, model: Model, first: bool, recompute: bool) -> None:
        super().__init__()
        self.model, self.first, self.recompute = model, first, recompute
        self.waiting, self.losses = deque[ForwardContext](), list[Loss]()
        self.scale = 1
        self.timings: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    def forward(self, incoming: Tensor) -> Tensor:
        ctx = self.waiting.popleft()
        start = _mark() if incoming.is_cuda else None
        result: Loss | Tensor = self.model(ctx, None if self.first else incoming, self.recompute)
        if start:
            self.timings.append((start, _mark()))
        if isinstance(result, Tensor):
            return result
        self.losses.append(result._replace(total=result.total.detach()))
        return result.total * self.scale

    def take_device_seconds(self) -> float:
        """Time in forward passes since the last call."""
        timings, self.timings = self.timings, []
        if timings:
            timings[-1][1].synchronize()
        return float(sum(start.elapsed_time(end) for start, end in timings)) / 1000


def _mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
