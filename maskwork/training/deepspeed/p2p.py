"""Point-to-point messages between pipeline stages: activations forward, and their gradients back."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class P2P:
    """Carries out the send and receive instructions of DeepSpeed's 1F1B schedule.

    DeepSpeed sends each tensor's shape ahead of it, and the host must wait for the device to read that. Our stages
    all see the batch, so they know the shapes already.
    """

    def __init__(self, deepspeed: Any, engine: Any, dtype: torch.dtype) -> None:
        self._engine, self._dtype = engine, dtype
        orders = deepspeed.runtime.pipe.schedule
        self._shapes = deque[tuple[int, int]]()
        engine._INSTRUCTION_MAP = engine._INSTRUCTION_MAP | {
            orders.RecvActivation: lambda _, buffer_id: self._receive_activation(buffer_id),
            orders.SendActivation: lambda _, buffer_id: self._send_activation(buffer_id),
            orders.RecvGrad: lambda _, buffer_id: self._receive_gradient(buffer_id),
            orders.SendGrad: lambda _, buffer_id: self._send_gradient(buffer_id),
        }

    def expect(self, shapes: Sequence[tuple[int, int]]) -> None:
        """Note the shapes of the activations that this stage is to receive in the coming step."""
        self._shapes.extend(shapes)

    def _receive_activation(self, buffer: int) -> None:
        activation = self._receive(self._shapes.popleft(), self._engine.prev_stage)
        self._engine.pipe_buffers["inputs"][buffer] = activation.requires_grad_()

    def _send_activation(self, buffer: int) -> None:
        self._send(self._engine.pipe_buffers["outputs"][buffer], self._engine.next_stage)

    def _receive_gradient(self, buffer: int) -> None:
        shape = self._engine.pipe_buffers["outputs"][buffer].shape
        self._engine.grad_layer = self._receive(shape, self._engine.next_stage)

    def _send_gradient(self, buffer: int) -> None:
        inputs = self._engine.pipe_buffers["inputs"]
        self._send(inputs[buffer].grad, self._engine.prev_stage)
        inputs[buffer] = None

    def _receive(self, shape: Sequence[int], stage: int) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._engine.device)
        dist.recv(tensor, self._engine.grid.stage_to_global(stage))
        return tensor

    def _send(self, tensor: Tensor, stage: int) -> None:
        dist.send(tensor.detach().to(self._dtype), self._engine.grid.stage_to_global(stage))
