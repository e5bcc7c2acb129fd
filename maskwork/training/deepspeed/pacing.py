"""The order of a pipeline stage's work."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from maskwork import ops
from maskwork.config import Config

SLACK = {"cpu": 2, "cuda": 0}
"""Micro-batches by which a stage may get ahead of the next, so that a slow moment of one does not stop the other.

NCCL runs the messages between two ranks in order, so on GPUs both must keep to DeepSpeed's lock step.
"""


@dataclass(frozen=True)
class Pace:
    slack: int
    in_flight: int
    """The most micro-batches that are between their two passes."""
    postponed: int
    """The last micro-batches, whose weights' gradients wait for the time in which earlier stages finish."""

    @classmethod
    def of(cls, config: Config, stage: int, device_type: str) -> "Pace":
        """Postponing keeps activations: no more than the first stage has, and none under recomputation."""
        slack, parallel = SLACK[device_type], config.parallel
        postpones = slack > 0 and config.train.precision == "fp32" and not parallel.recompute
        return cls(slack, 1 + (parallel.pipeline - 1 - stage) * (1 + slack), postpones * stage * (1 + slack))


class SlackSchedule:
    """Stands in for DeepSpeed's: forward passes until the buffers are full, then each kind in turn."""

    def __init__(self, deepspeed: Any, engine: Any, pace: Pace) -> None:
        self._orders, self._engine, self._pace = deepspeed.runtime.pipe.schedule, engine, pace

    def num_pipe_buffers(self) -> int:
        return self._pace.in_flight

    def __iter__(self) -> Iterator[list[Any]]:
        turns = list(self._turns())
        prompt = max(0, len(turns) - self._pace.postponed)
        yield from turns[:prompt]
        with ops.postponed_weight_gradients():
            yield from turns[prompt:]
        yield [self._orders.ReduceTiedGrads(), self._orders.ReduceGrads(), self._orders.OptimizerStep()]

    def _turns(self) -> Iterator[list[Any]]:
        """The newest micro-batch goes forward, then the oldest goes back."""
        engine, orders, buffers = self._engine, self._orders, self._pace.in_flight
        first, last = engine.is_first_stage(), engine.is_last_stage()
        forward = (
            [orders.RecvActivation] * (not first)
            + [orders.LoadMicroBatch] * (first or last)
            + [orders.ForwardPass]
            + [orders.SendActivation] * (not last)
        )
        backward = [orders.RecvGrad] * (not last) + [orders.BackwardPass] + [orders.SendGrad] * (not first)
        for newest in range(engine.micro_batches + buffers - 1):
            yield [
                order(micro_batch % buffers)
                for micro_batch, work in ((newest, forward), (newest - buffers + 1, backward))
                if 0 <= micro_batch < engine.micro_batches
                for order in work
            ]
