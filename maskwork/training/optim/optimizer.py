"""The optimizer that ZeRO wraps: it applies an update rule to this rank's flat partitions."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from maskwork.config import OptimizerConfig
from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.training.optim.flat_partition import FlatPartition, ParamFragment
from maskwork.training.optim.norms import norms
from maskwork.training.optim.rules import UPDATE_RULES, Stretch

_SMALLEST_RMS = 1e-3
_VECTOR = 64
"""Elements of which a multiple fills whole cache lines, and whole vectors of any processor."""


class _Step(NamedTuple):
    """The arguments of the step under way."""

    lr_by_name: Mapping[str, float]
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
        # ZeRO packs them without padding, so one of an odd size would misalign all that follow it: those go last.
        alignments = {name: math.gcd(parameter.numel(), _VECTOR) for name, parameter in parameters.items()}
        ordered = sorted(parameters, key=lambda name: (-alignments[name], specs[name].decays))
        # One group: DeepSpeed sums a norm per group over all stages, and hangs if a stage lacks one.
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
        squares = self._sum_over_ranks(self._weight_norms()) if self.rule.scales_by_rms else []
        self._step = _Step(self._rates(lr, squares), number, applies)
        try:
            yield
        finally:
            self._step = None

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        step = self._step
        assert step, "Call it inside `stepping`."
        if step.applies():
            for master in self.param_groups[0]["params"]:
                self._update(self._partitions[id(master)], step.lr_by_name, step.number)

    @torch.no_grad()
    def clip_and_step(self, grad: Tensor, lr: float, number: int, skip_above: float) -> tuple[float, bool]:
        """The whole update of a single partition, with one all-reduce and one wait for the device.

        Returns the gradient's norm before clipping, and whether the update was applied.
        """
        (partition,) = self._partitions.values()
        partition.master.grad = grad
        owned = [grad[span] for is_owned, span in _runs(partition.fragments, lambda f: f.owned) if is_owned]
        grad_norm = torch.linalg.vector_norm(torch.stack(norms(owned))) if owned else grad.new_zeros(())
        weight_norms = self._weight_norms() if self.rule.scales_by_rms else []
        grad_square, *squares = self._sum_over_ranks([grad_norm, *weight_norms])
        norm, clip = math.sqrt(grad_square), self.settings.clip
        applies = math.isfinite(norm) and norm <= skip_above
        if applies:
            if 0 < clip < norm:
                grad.mul_(clip / (norm + 1e-6))
            self._update(partition, self._rates(lr, squares), number)
        return norm, applies

    def _rates(self, lr: float, squares: list[float]) -> dict[str, float]:
        """Each parameter's learning rate. `squares` are the sums of their squared weights, if the rule needs them."""
        rates = {name: lr * self.settings.layer_decay ** self.depths.get(name, 0) for name in self.specs}
        for spec, square in zip(self.specs.values(), squares, strict=False):
            rates[spec.name] *= max(_SMALLEST_RMS, math.sqrt(square / math.prod(spec.shape)))
        return rates

    @torch.no_grad()
    def _weight_norms(self) -> list[Tensor]:
        """For each parameter of the whole model, the norm of the part that this rank owns."""
        owned = {
            fragment.spec.name: partition.master[fragment.span]
            for partition in self._partitions.values()
            for fragment in partition.fragments
            if fragment.owned and fragment.span.stop > fragment.span.start
        }
        by_name = dict(zip(owned, norms(list(owned.values())), strict=True))
        zero = next(iter(self._partitions.values())).master.new_zeros(())
        return [by_name.get(name, zero) for name in self.specs]

    def _sum_over_ranks(self, parts: list[Tensor]) -> list[float]:
        """The squares of these norms, summed. One sum over all ranks gives a tied tensor's copies the same value."""
        squares = torch.stack(parts).square().to(self.device)
        dist.all_reduce(squares)
        return squares.tolist()

    def _update(self, partition: FlatPartition, lr_by_name: Mapping[str, float], number: int) -> None:
        settings, master = self.settings, partition.master
        assert master.grad is not None
        whole = Stretch(master, master.grad, list(partition.state.values()))

        def rate_and_decay(fragment: ParamFragment) -> tuple[float, float]:
            return lr_by_name[fragment.spec.name], settings.weight_decay if fragment.spec.decays else 0.0

        runs = _runs(partition.fragments, rate_and_decay)
        by_setting = defaultdict(list)
        for setting, span in runs:
            by_setting[setting].append(span)
        # A fused kernel takes one rate. A GPU would spend longer on a launch for each of many than on the update.
        if self.rule.fused and (master.is_cpu or len(by_setting) <= 2):
            for (lr, decay), spans in by_setting.items():
                with _in_whole_vectors([_cut(whole, span) for span in spans]) as stretches:
                    self.rule.fused(stretches, lr, decay, number, settings)
        elif runs:
            with _in_whole_vectors([whole]) as stretches:
                for stretch in stretches:
                    self.rule.direction(stretch, number, settings)
            if settings.weight_decay:
                torch._foreach_mul_([master[span] for _, span in runs], [1 - lr * decay for (lr, decay), _ in runs])
            torch._foreach_mul_([whole.grad[span] for _, span in runs], [lr for (lr, _), _ in runs])
            master.sub_(whole.grad)


def _runs(fragments: list[ParamFragment], key: Callable[[ParamFragment], Any]) -> list[tuple[Any, slice]]:
    """Neighbouring fragments with the same key, as that key and one span."""
    runs = []
    for value, group in groupby(fragments, key):
        members = list(group)
        if members[-1].span.stop > members[0].span.start:
            runs.append((value, slice(members[0].span.start, members[-1].span.stop)))
    return runs


def _cut(stretch: Stretch, span: slice) -> Stretch:
    return Stretch(stretch.weights[span], stretch.grad[span], [x[span] for x in stretch.state])


@contextmanager
def _in_whole_vectors(stretches: list[Stretch]) -> Iterator[list[Stretch]]:
    """The same elements, with the last few of each stretch in padded copies that are then written back.

    torch's CPU kernels round a ragged end differently. Stages cut a tied tensor at different places, so its copies
    would drift apart.
    """
    pieces: list[Stretch] = []
    copies: list[tuple[Tensor, Tensor]] = []
    for stretch in stretches:
        length = len(stretch.weights)
        rest = length % _VECTOR if stretch.weights.is_cpu else 0
        if length > rest:
            pieces.append(_cut(stretch, slice(length - rest)) if rest else stretch)
        if rest:
            ends = [x[-rest:] for x in (stretch.weights, stretch.grad, *stretch.state)]
            weights, grad, *state = padded = [F.pad(end, (0, _VECTOR - rest)) for end in ends]
            pieces.append(Stretch(weights, grad, state))
            copies += zip(ends, padded, strict=True)
    yield pieces
    for end, copy in copies:
        end.copy_(copy[: len(end)])
