"""The optimizer that ZeRO wraps: it applies an update rule to this rank's flat partitions."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from maskwork.config import OptimizerConfig
from maskwork.model_parallel.param_spec import Box, ParamSpec
from maskwork.training.optim.flat_partition import WEIGHTS, FlatPartition
from maskwork.training.optim.rules import UPDATE_RULES, Update

_SMALLEST_RMS = 1e-3
_VECTOR = 64


class _Step(NamedTuple):
    """The arguments of the step under way."""

    lr: float
    lr_by_name: Mapping[str, Tensor | float]
    """Empty if all parameters have the same rate."""
    number: int
    applies: Callable[[], bool]


class Optimizer(torch.optim.Optimizer):
    """DeepSpeed swaps its parameters for flat fp32 partitions, and calls `step` once it has clipped the gradients."""

    def __init__(
        self,
        settings: OptimizerConfig,
        parameters: Mapping[str, Tensor],
        specs: Mapping[str, ParamSpec],
        depths: Mapping[str, int],
        device: torch.device,
    ) -> None:
        """`parameters` are this stage's. `specs` and `depths` (layers up to the head) cover the whole model."""
        # One group: DeepSpeed sums a norm per group over all stages, and hangs if a stage lacks one.
        ordered = sorted(parameters, key=lambda name: specs[name].decays)
        super().__init__([parameters[name] for name in ordered], {"lr": settings.lr})
        self.settings, self.specs, self.depths, self.device = settings, specs, depths, device
        self.rule = UPDATE_RULES[settings.name]
        self._partitions: dict[int, FlatPartition] = {}
        self._step: _Step | None = None

    def init_state(self, partitions: Iterable[FlatPartition]) -> None:
        initial = self.rule.initial_state(self.settings)
        for partition in partitions:
            for name in self.rule.state:
                partition.state[name] = torch.full_like(partition.master.detach(), initial)
            self._partitions[id(partition.master)] = partition

    @contextmanager
    def stepping(self, lr: float, number: int, applies: Callable[[], bool]) -> Iterator[None]:
        """Supply the arguments of `step`, which DeepSpeed calls without any. All ranks enter this together."""
        lr_by_name: dict[str, Tensor | float] = {}
        if self.settings.layer_decay < 1:
            lr_by_name = {name: lr * self.settings.layer_decay**depth for name, depth in self.depths.items()}
        if self.rule.scales_by_rms:
            rms_by_name = zip(self.specs, self._rms(), strict=True)
            lr_by_name = {name: rms * lr_by_name.get(name, lr) for name, rms in rms_by_name}
        self._step = _Step(lr, lr_by_name, number, applies)
        try:
            yield
        finally:
            self._step = None

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        step = self._step
        assert step, "Call it inside `stepping`."
        if not step.applies():
            return
        for master in self.param_groups[0]["params"]:
            partition = self._partitions[id(master)]
            # Neighbours with the same rate and decay share one call.
            for _, group in groupby(partition.fragments, lambda f: f.spec.name if step.lr_by_name else f.spec.decays):
                fragments = list(group)
                spec = fragments[0].spec
                span = slice(fragments[0].span.start, fragments[-1].span.stop)
                lr = step.lr_by_name.get(spec.name, step.lr)
                weight_decay = self.settings.weight_decay if spec.decays else 0.0
                vectors = [x[span] for x in (master, master.grad, *partition.state.values())]
                for weights, grad, *state in _in_whole_vectors(vectors):
                    self.rule.apply(Update(weights, grad, state, lr, weight_decay, step.number), self.settings)

    def _rms(self) -> Tensor:
        """Each parameter's root mean square. One sum over all ranks gives a tied tensor's copies the same value."""
        home = next(iter(self._partitions.values())).master.device
        squares: dict[str, list[Tensor]] = {name: [] for name in self.specs}
        for partition in self._partitions.values():
            for name, _, values in partition.pieces(WEIGHTS, owned_only=True):
                squares[name].append(torch.linalg.vector_norm(values, dim=1).square().sum())
        zero = torch.zeros((), device=home)
        totals = torch.stack([sum(parts[1:], parts[0]) if parts else zero for parts in squares.values()])
        totals = totals.to(self.device)
        dist.all_reduce(totals)
        sizes = torch.tensor([float(Box.whole(spec.shape).size) for spec in self.specs.values()])
        return (totals.to(home) / sizes.to(home, non_blocking=True)).sqrt().clamp(min=_SMALLEST_RMS)


def _in_whole_vectors(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """The same elements, with the last few in padded copies that are then written back.

    torch's CPU kernels round a ragged end differently. Stages cut a tied tensor at different places, so its copies
    would drift apart.
    """
    rest = len(tensors[0]) % _VECTOR if tensors[0].is_cpu else 0
    if len(tensors[0]) > rest:
        yield [x[: len(x) - rest] for x in tensors]
    if rest:
        ends = [F.pad(x[-rest:], (0, _VECTOR - rest)) for x in tensors]
        yield ends
        for x, end in zip(tensors, ends, strict=True):
            x[-rest:] = end[:rest]
