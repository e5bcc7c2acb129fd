"""Pipeline parallelism: one stage's part in DeepSpeed's 1F1B schedule.

A stage runs forward passes until the pipeline is full, and then one forward and one backward pass in turn. A model
without a pipeline is a single stage, which sends and receives nothing. Three stages take four
micro-batches forward (F) and backward (B) so, with time running to the right:

    stage 0   F0  ..  F1  ..  F2  B0  F3  B1  ..  B2  ..  B3
    stage 1   ..  F0  ..  F1  B0  F2  B1  F3  B2  ..  B3
    stage 2   ..  ..  F0  B0  F1  B1  F2  B2  F3  B3

A stage is one span of layers. There is no interleaving of several spans on a rank (Megatron's virtual stages), so
only more micro-batches shrink the idle share.

DeepSpeed's own pipeline engine is not used. It sends each tensor's shape ahead of it, for which the host must wait.
Our stages all read the batch, so they know the shapes.
"""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.engine.process_groups import ProcessGroups
from maskwork.model_parallel.mesh import Mesh
from maskwork.models import ForwardContext
from maskwork.models.layers.heads import Loss


class PipelineStage:
    """Runs a step's micro-batches through this rank's layers, and exchanges tensors with the neighbouring stages."""

    def __init__(self, mesh: Mesh, groups: ProcessGroups, empty_input: Callable[[ForwardContext], Tensor]) -> None:
        """`empty_input` makes the tensor into which a micro-batch's activation is received."""
        self._mesh, self._groups, self._empty_input = mesh, groups, empty_input
        self._sends: dict[int, tuple[dist.Work, Tensor]] = {}

    def run(
        self,
        micro_batches: Sequence[ForwardContext],
        forward: Callable[[ForwardContext, Tensor | None], Loss | Tensor],
        backward: Callable[[Tensor, bool], None] | None,
    ) -> list[Loss]:
        """Returns the losses, which only the last stage has.

        `backward` takes a scalar, and whether it is the step's last. Without it, only forward passes run.
        """
        from deepspeed.runtime.pipe import schedule

        kind = schedule.TrainSchedule if backward else schedule.InferenceSchedule
        previous, following = self._mesh.pp_rank - 1, self._mesh.pp_rank + 1
        waiting, losses = deque(micro_batches), list[Loss]()
        in_flight = deque[tuple[Any, Tensor]]()  # the input and output of each micro-batch between its two passes
        activation = output = input_grad = output_grad = None
        for instruction in chain.from_iterable(kind(len(waiting), self._mesh.pp_size, self._mesh.pp_rank)):
            match instruction:
                case schedule.RecvActivation():
                    activation = self._receive(self._empty_input(waiting[0]), previous).requires_grad_()
                case schedule.ForwardPass():
                    result = forward(waiting.popleft(), activation)
                    output = result.total if isinstance(result, Loss) else result
                    if isinstance(result, Loss):
                        losses.append(Loss(output.detach(), result.terms))
                    if backward:
                        in_flight.append((activation, output))
                case schedule.SendActivation():
                    self._send(output, following)
                case schedule.RecvGrad():
                    output_grad = self._receive(torch.empty_like(in_flight[0][1]), following)
                case schedule.BackwardPass() if backward:
                    stage_input, root = in_flight.popleft()
                    if output_grad is not None:
                        root = _WithGradient.apply(root, output_grad)
                    backward(root, not waiting and not in_flight)
                    input_grad = None if stage_input is None else stage_input.grad
                case schedule.SendGrad():
                    self._send(input_grad, previous)
                # The schedule's other instructions load the batch and update the weights, which the trainer does.
        for stage in list(self._sends):
            self._finish_send(stage)
        return losses

    def _receive(self, tensor: Tensor, stage: int) -> Tensor:
        self._start(dist.irecv, tensor, stage).wait()
        return tensor

    def _send(self, tensor: Tensor | None, stage: int) -> None:
        """Start a send. Nothing waits for it until the next one to that stage, so compute goes on meanwhile."""
        assert tensor is not None
        self._finish_send(stage)
        tensor = tensor.detach()
        self._sends[stage] = (self._start(dist.isend, tensor, stage), tensor)

    def _start(self, operation: Callable[..., Any], tensor: Tensor, stage: int) -> dist.Work:
        """As a batch of one, a message takes its group's communicator. Outside a batch, NCCL would make another."""
        message = dist.P2POp(operation, tensor, self._groups.rank_of_stage(stage), self._groups.links[stage])
        (transfer,) = dist.batch_isend_irecv([message])
        return transfer

    def _finish_send(self, stage: int) -> None:
        if stage in self._sends:
            transfer, _ = self._sends.pop(stage)
            transfer.wait()


class _WithGradient(torch.autograd.Function):
    """A scalar whose backward pass hands a given gradient to a stage's output. DeepSpeed starts only from scalars."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        return output.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        # The last stage has already applied the loss scale that comes in here.
        return ctx.saved_tensors[0], None
