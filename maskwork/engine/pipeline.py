"""Pipeline parallelism: carries out this rank's part of a schedule from `model_parallel/schedules.py`.

A model without a pipeline is a single stage, which sends and receives nothing.

DeepSpeed's own pipeline engine is not used. It sends each tensor's shape ahead of it, for which the host must wait.
Our stages all read the batch, so they know the shapes.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.engine.process_groups import ProcessGroups
from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.schedules import Work, forward_only, one_forward_one_backward
from maskwork.models import ForwardContext
from maskwork.models.model import Output

Tensors = dict[str, Tensor]


@dataclass
class _InFlight:
    """One micro-batch on one stage, from its first message to its last."""

    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    roots: list[Tensor] = field(default_factory=list)
    """Scalars whose sum the backward pass starts from: the stage's own loss, and one for the later stages'."""


class PipelineStage:
    """Runs a step's micro-batches through this rank's layers, and exchanges tensors with the neighbouring stages."""

    def __init__(self, mesh: Mesh, groups: ProcessGroups, empty_input: Callable[[ForwardContext], Tensors]) -> None:
        """`empty_input` makes the tensors into which a micro-batch's activations are received."""
        self._mesh, self._groups, self._empty_input = mesh, groups, empty_input
        self._sends: dict[int, tuple[list[dist.Work], list[Tensor]]] = {}

    def run(
        self,
        micro_batches: Sequence[ForwardContext],
        forward: Callable[[ForwardContext, Tensors | None], Output],
        backward: Callable[[Tensor, bool], None] | None,
    ) -> list[Output]:
        """Each micro-batch's losses on this stage, and on the last stage its readout.

        `backward` takes a scalar, and whether it is the step's last. Without it, only forward passes run.
        """
        pipeline = self._mesh.pipeline
        schedule = one_forward_one_backward if backward else forward_only
        actions = schedule(pipeline.index, pipeline.size, len(micro_batches))
        backward_passes = sum(action.work is Work.BACKWARD for action in actions)
        in_flight: dict[tuple[int, int], _InFlight] = {}
        results: dict[int, Output] = {}
        ends = {(stage, index): number for number, (_, stage, index) in enumerate(actions)}
        for number, (work, stage, index) in enumerate(actions):
            held = in_flight.setdefault((stage, index), _InFlight())
            match work:
                case Work.RECEIVE_INPUT:
                    held.inputs = self._empty_input(micro_batches[index])
                    self._receive(held.inputs.values(), stage - 1)
                case Work.FORWARD:
                    results[index] = _forward(held, forward, micro_batches[index], stage == pipeline.size - 1)
                case Work.SEND_OUTPUT:
                    self._send(held.outputs.values(), stage + 1)
                case Work.RECEIVE_GRADIENT:
                    held.roots.append(self._receive_gradients(list(held.outputs.values()), stage + 1))
                case Work.BACKWARD if backward:
                    backward_passes -= 1
                    backward(sum(held.roots[1:], held.roots[0]), not backward_passes)
                    held.outputs, held.roots = {}, []
                case Work.SEND_GRADIENT:
                    self._send(map(_gradient_of, held.inputs.values()), stage - 1)
            if ends[stage, index] == number:
                del in_flight[stage, index]
        for stage in list(self._sends):
            self._finish_send(stage)
        return list(results.values())

    def _receive_gradients(self, outputs: list[Tensor], stage: int) -> Tensor:
        gradients = [output.new_empty(output.shape) for output in outputs]
        self._receive(gradients, stage)
        root: Tensor = _WithGradients.apply(gradients, *outputs)
        return root

    def _receive(self, tensors: Iterable[Tensor], stage: int) -> None:
        for transfer in self._start(dist.irecv, tensors, stage):
            transfer.wait()

    def _send(self, tensors: Iterable[Tensor], stage: int) -> None:
        """Start a send. Nothing waits for it until the next one to that stage, so compute continues meanwhile."""
        self._finish_send(stage)
        sent = [tensor.detach().contiguous() for tensor in tensors]
        self._sends[stage] = (self._start(dist.isend, sent, stage), sent)

    def _start(self, operation: Callable[..., Any], tensors: Iterable[Tensor], stage: int) -> list[dist.Work]:
        """In a batch, messages take their group's communicator. Outside one, NCCL would make another."""
        peer, group = self._groups.rank_of_stage(stage), self._groups.links[stage]
        return dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer, group) for tensor in tensors])

    def _finish_send(self, stage: int) -> None:
        transfers, _ = self._sends.pop(stage, ((), ()))
        for transfer in transfers:
            transfer.wait()


def _forward(
    held: _InFlight, forward: Callable[[ForwardContext, Tensors | None], Output], ctx: ForwardContext, last: bool
) -> Output:
    """Leaves in `held` what is to be sent or differentiated, and returns what is to be reported."""
    for tensor in held.inputs.values():
        tensor.requires_grad_()
    output = forward(ctx, held.inputs or None)
    held.roots = [] if output.total is None else [output.total]
    if not last:
        held.outputs, output = output.tensors, output._replace(tensors={})
    return output.detached()


def _gradient_of(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


class _WithGradients(torch.autograd.Function):
    """A scalar whose backward pass hands given gradients to a stage's outputs. DeepSpeed starts only from scalars."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *outputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return outputs[0].new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        # The later stages have already applied the loss scale that comes in here.
        return None, *ctx.saved_tensors
