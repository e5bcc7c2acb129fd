"""What passes between a pipeline's stages, and the order of a stage's work."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

SLACK = {"cpu": 2, "cuda": 0}
"""Micro-batches by which a stage may get ahead of the next, so that a slow moment of one does not stop the other.

NCCL runs the messages between two ranks in order, so on GPUs both must keep to DeepSpeed's lock step.
"""


def in_flight(stage: int, stages: int, slack: int) -> int:
    """The most micro-batches that are between their two passes on a stage."""
    return 1 + (stages - 1 - stage) * (1 + slack)


class _Message(NamedTuple):
    tensor: Tensor
    transfer: "dist.Work"


class Relay:
    """Takes over the messages of DeepSpeed's pipeline engine.

    Its own are each preceded by their shape, for which the host must wait. Our stages all see the batch, so they
    know the shapes and can ask for a message before they need it.
    """

    def __init__(self, deepspeed: Any, engine: Any, dtype: torch.dtype, slack: int) -> None:
        self._engine, self._dtype, self._slack = engine, dtype, slack
        self._orders = orders = deepspeed.runtime.pipe.schedule
        self._shapes = deque[tuple[int, int]]()
        self._activations, self._gradients, self._leaving = deque[_Message](), deque[_Message](), deque[_Message]()
        engine._INSTRUCTION_MAP = engine._INSTRUCTION_MAP | {
            orders.RecvActivation: lambda _, buffer_id: self._receive_activation(buffer_id),
            orders.SendActivation: lambda _, buffer_id: self._send_activation(buffer_id),
            orders.RecvGrad: lambda _, buffer_id: self._receive_gradient(buffer_id),
            orders.SendGrad: lambda _, buffer_id: self._send_gradient(buffer_id),
        }
        if slack:
            engine._train_schedule = lambda: self

    def expect(self, shapes: Sequence[tuple[int, int]]) -> None:
        """The activations that this stage is to receive in the coming batch."""
        self._shapes.extend(shapes)

    def finish(self, but: int = 0) -> None:
        """Wait until all messages have left, `but` for the newest few."""
        while len(self._leaving) > but:
            self._leaving.popleft().transfer.wait()

    def num_pipe_buffers(self) -> int:
        return in_flight(self._engine.stage_id, self._engine.num_stages, self._slack)

    def __iter__(self) -> Iterator[list[Any]]:
        """The schedule with slack: forward passes until the buffers are full, then each kind in turn."""
        engine, orders, buffers = self._engine, self._orders, self.num_pipe_buffers()
        first, last = engine.is_first_stage(), engine.is_last_stage()
        forward = (
            [orders.RecvActivation] * (not first)
            + [orders.LoadMicroBatch] * (first or last)
            + [orders.ForwardPass]
            + [orders.SendActivation] * (not last)
        )
        backward = [orders.RecvGrad] * (not last) + [orders.BackwardPass] + [orders.SendGrad] * (not first)
        for newest in range(engine.micro_batches + buffers - 1):
            for micro_batch, work in ((newest, forward), (newest - buffers + 1, backward)):
                if 0 <= micro_batch < engine.micro_batches:
                    yield [order(micro_batch % buffers) for order in work]
        yield [orders.ReduceTiedGrads(), orders.ReduceGrads(), orders.OptimizerStep()]

    def _receive_activation(self, buffer: int) -> None:
        while self._shapes and len(self._activations) <= self._slack:
            self._activations.append(self._ask(self._shapes.popleft(), self._engine.prev_stage))
        self._engine.pipe_buffers["inputs"][buffer] = _arrived(self._activations.popleft()).requires_grad_()

    def _send_activation(self, buffer: int) -> None:
        outputs = self._engine.pipe_buffers["outputs"][buffer]
        if self._slack and outputs.requires_grad:
            self._gradients.append(self._ask(outputs.shape, self._engine.next_stage))
        self._send(outputs, self._engine.next_stage)

    def _receive_gradient(self, buffer: int) -> None:
        shape = self._engine.pipe_buffers["outputs"][buffer].shape
        message = self._gradients.popleft() if self._slack else self._ask(shape, self._engine.next_stage)
        self._engine.grad_layer = _arrived(message)

    def _send_gradient(self, buffer: int) -> None:
        inputs = self._engine.pipe_buffers["inputs"]
        self._send(inputs[buffer].grad, self._engine.prev_stage)
        inputs[buffer] = None

    def _ask(self, shape: Sequence[int], stage: int) -> _Message:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._engine.device)
        transfer = dist.irecv(tensor, self._engine.grid.stage_to_global(stage))
        assert transfer
        return _Message(tensor, transfer)

    def _send(self, tensor: Tensor, stage: int) -> None:
        tensor = tensor.detach().to(self._dtype)
        transfer = dist.isend(tensor, self._engine.grid.stage_to_global(stage))
        assert transfer
        self._leaving.append(_Message(tensor, transfer))
        self.finish(but=2 * self._slack)


def _arrived(message: _Message) -> Tensor:
    message.transfer.wait()
    return message.tensor
