"""What passes between a pipeline's stages."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class _Message(NamedTuple):
    tensor: Tensor
    transfer: "dist.Work"


class P2P:
    """Takes over the messages of DeepSpeed's pipeline engine.

    Its own are each preceded by their shape, for which the host must wait. Our stages all see the batch, so they
    know the shapes and can ask for a message before they need it.
    """

    def __init__(self, deepspeed: Any, engine: Any, dtype: torch.dtype, slack: int) -> None:
        self._engine, self._dtype, self._slack = engine, dtype, slack
        orders = deepspeed.runtime.pipe.schedule
        self._shapes = deque[tuple[int, int]]()
        self._activations, self._gradients, self._leaving = deque[_Message](), deque[_Message](), deque[_Message]()
        engine._INSTRUCTION_MAP = engine._INSTRUCTION_MAP | {
            orders.RecvActivation: lambda _, buffer_id: self._receive_activation(buffer_id),
            orders.SendActivation: lambda _, buffer_id: self._send_activation(buffer_id),
            orders.RecvGrad: lambda _, buffer_id: self._receive_gradient(buffer_id),
            orders.SendGrad: lambda _, buffer_id: self._send_gradient(buffer_id),
        }

    def expect(self, shapes: Sequence[tuple[int, int]]) -> None:
        """The activations that this stage is to receive in the coming batch."""
        self._shapes.extend(shapes)

    def finish(self, but: int = 0) -> None:
        """Wait until all messages have left, `but` for the newest few."""
        while len(self._leaving) > but:
            self._leaving.popleft().transfer.wait()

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
