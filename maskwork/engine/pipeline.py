"""Pipeline parallelism: carries out this rank's part of a schedule from `model_parallel/schedules.py`.

A model without a pipeline is a single stage, which sends and receives nothing.

DeepSpeed's own pipeline engine is not used. It sends each tensor's shape ahead of it, for which the host must wait.
Our stages all read the batch, so they know the shapes.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.engine.process_groups import ProcessGroups
from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.schedules import Schedule, Work
from maskwork.models import ForwardContext
from maskwork.models.losses import Loss
from maskwork.models.model import Output

Tensors = dict[str, Tensor]
Forward = Callable[[ForwardContext, Tensors | None, int], Output]
"""Takes a micro-batch, what the stage before has sent, and which of this rank's stages is to run, counted from 0."""
Backward = Callable[[Tensor, int], None]
"""Takes a scalar, and how many of this rank's stages have backward passes to come. Those are its first ones."""


@dataclass
class _InFlight:
    """One micro-batch on one stage, from its first message to its last."""

    inputs: Tensors = field(default_factory=dict)
    outputs: Tensors = field(default_factory=dict)
    loss: Tensor | None = None
    """The stage's own."""
    gradients: list[Tensor] = field(default_factory=list)
    """Of the outputs, from the next stage."""
    arriving: list[dist.Work] = field(default_factory=list)

    def wait(self) -> None:
        while self.arriving:
            self.arriving.pop().wait()

    def forward(self, forward: Forward, ctx: ForwardContext, own_stage: int, last: bool) -> Output:
        """Keeps what is to be sent or differentiated, and returns what is to be reported."""
        self.wait()
        for tensor in self.inputs.values():
            tensor.requires_grad_()
        output = forward(ctx, self.inputs or None, own_stage)
        self.loss = output.total
        if not last:
            self.outputs, output = output.tensors, output._replace(tensors={})
        return output.detached()

    def root(self) -> Tensor:
        """The scalar from which the backward pass starts. It takes over the forward pass's graph."""
        self.wait()
        roots = [] if self.loss is None else [self.loss]
        if self.gradients:
            roots.append(_WithGradients.apply(self.gradients, *self.outputs.values()))
        self.outputs, self.loss, self.gradients = {}, None, []
        return sum(roots[1:], roots[0])


class Pipeline:
    """Runs a step's micro-batches through this rank's stages, and exchanges tensors with the neighbouring ranks."""

    def __init__(
        self, mesh: Mesh, groups: ProcessGroups, interleave: int, empty_input: Callable[[ForwardContext, int], Tensors]
    ) -> None:
        """`empty_input` makes the tensors into which one of this rank's stages receives a micro-batch's activations."""
        self._ranks, self._interleave, self._empty_input = mesh.pipeline, interleave, empty_input
        self._sends: dict[int, tuple[list[dist.Work], list[Tensor]]] = {}
        self._links: dict[int, dist.ProcessGroup] = {}
        """By neighbour, a group of it and this rank. Each has a NCCL stream of its own."""
        size, own = self._ranks.size, self._ranks.index
        pairs = {tuple(sorted((stage % size, (stage + 1) % size))) for stage in range(size * interleave - 1)}
        for pair in sorted(pairs):
            link = groups.across_stages(pair, mesh.along())
            if own in pair:
                self._links[sum(pair) - own] = link

    def run(self, micro_batches: Sequence[ForwardContext], forward: Forward, backward: Backward | None) -> list[Output]:
        """Each micro-batch's losses on this rank, and on the last its readout. Without `backward`, only forward."""
        schedule = Schedule(self._ranks.size, self._interleave, len(micro_batches), forward_only=not backward)
        actions = schedule.actions(self._ranks.index)
        to_come = Counter(stage for work, stage, _ in actions if work is Work.BACKWARD)
        in_flight: dict[tuple[int, int], _InFlight] = {}
        results: dict[int, Output] = {}
        ends = {(stage, index): number for number, (_, stage, index) in enumerate(actions)}
        for number, (work, stage, index) in enumerate(actions):
            held, ctx = in_flight.setdefault((stage, index), _InFlight()), micro_batches[index]
            own_stage = stage // schedule.ranks
            match work:
                case Work.RECEIVE_INPUT:
                    held.inputs = self._empty_input(ctx, own_stage)
                    held.arriving = self._start(dist.irecv, held.inputs.values(), stage - 1)
                case Work.FORWARD:
                    output = held.forward(forward, ctx, own_stage, last=stage == schedule.stages - 1)
                    results[index] = _joined(results.get(index), output)
                case Work.SEND_OUTPUT:
                    self._send(held.outputs.values(), stage + 1)
                case Work.RECEIVE_GRADIENT:
                    held.gradients = [tensor.new_empty(tensor.shape) for tensor in held.outputs.values()]
                    held.arriving = self._start(dist.irecv, held.gradients, stage + 1)
                case Work.BACKWARD if backward:
                    to_come -= Counter([stage])
                    backward(held.root(), len(to_come))
                case Work.SEND_GRADIENT:
                    self._send(map(_gradient_of, held.inputs.values()), stage - 1)
            if ends[stage, index] == number:
                del in_flight[stage, index]
        for neighbour in list(self._sends):
            self._finish_send(neighbour)
        return list(results.values())

    def _send(self, tensors: Iterable[Tensor], stage: int) -> None:
        """Start a send. Nothing waits for it until the next one to that rank, so compute continues meanwhile."""
        neighbour = stage % self._ranks.size
        self._finish_send(neighbour)
        sent = [tensor.detach().contiguous() for tensor in tensors]
        self._sends[neighbour] = (self._start(dist.isend, sent, stage), sent)

    def _start(self, operation: Callable[..., Any], tensors: Iterable[Tensor], stage: int) -> list[dist.Work]:
        """In a batch, messages take their group's communicator. Outside one, NCCL would make another."""
        neighbour = stage % self._ranks.size
        peer, group = self._ranks.member(neighbour).rank, self._links[neighbour]
        return dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer, group) for tensor in tensors])

    def _finish_send(self, neighbour: int) -> None:
        transfers, _ = self._sends.pop(neighbour, ((), ()))
        for transfer in transfers:
            transfer.wait()


def _joined(earlier: Output | None, later: Output) -> Output:
    """A micro-batch's output on one stage, with the losses that an earlier stage of the same rank has added."""
    if earlier is None or earlier.total is None:
        return later
    loss = Loss(earlier.total, earlier.terms)
    total, terms = loss if later.total is None else loss.plus(Loss(later.total, later.terms))
    return Output(total, terms, later.tensors)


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
