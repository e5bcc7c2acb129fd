"""The optimizer that ZeRO wraps: it applies an update rule to this rank's flat partitions."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.config import OptimizerConfig
from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.optim.flat_partition import FlatPartition
from maskwork.optim.norms import norms, norms_by_name
from maskwork.optim.rules import UPDATE_RULES
from maskwork.optim.stretches import VECTOR, runs
from maskwork.optim.update_rule import Setup, Step, UpdateRule

_SMALLEST_RMS = 1e-3


class Optimizer(torch.optim.Optimizer):
    """DeepSpeed swaps its parameters for flat fp32 partitions. A run then updates them in one of two ways.

    - `clip_and_step`, which `Engine.optimizer_step` calls when our `GradBuffer` has summed the gradients.
    - `step`, which DeepSpeed calls on every other layout, once it has clipped the gradients itself. Under ZeRO-3 it
      calls it once for each partition. The engine supplies the arguments with `stepping`.

    `settings` is read at each step, so it may be replaced by other settings for the same rule.
    """

    def __init__(
        self,
        settings: OptimizerConfig,
        parameters: Mapping[str, Tensor],
        specs: Mapping[str, ParamSpec],
        depths: Mapping[str, int],
        device: torch.device,
    ) -> None:
        """`parameters` are this stage's. `specs` and `depths` (layers up to the head) cover the whole model."""
        self.rule = UPDATE_RULES[settings.name]

        def place(name: str) -> tuple[int, bool, bool]:
            # ZeRO packs them without padding, so one of an odd size would misalign all that follow it: those go last.
            alignment = math.gcd(parameters[name].numel(), VECTOR)
            return -alignment, specs[name].decays, self.rule.keeps_apart(specs[name])

        # One group: DeepSpeed sums a norm per group over all stages, and hangs if a stage lacks one.
        super().__init__([parameters[name] for name in sorted(parameters, key=place)], {"lr": settings.lr})
        self.settings, self.specs, self.depths, self.device = settings, specs, depths, device
        self._partitions: list[FlatPartition] = []
        self._rules: dict[int, UpdateRule] = {}
        """By the id of a partition's master weights."""
        self._pending: tuple[Step, Callable[[], bool]] | None = None

    def init_state(
        self,
        partitions: Iterable[FlatPartition],
        stage_group: Callable[[], "dist.ProcessGroup | None"] = lambda: None,
        tied: Container[str] = (),
    ) -> None:
        """All ranks call this together. `Setup` explains the last two arguments, which only a pipeline needs."""
        setup = Setup(self.settings, self.specs, self.depths, self.device, stage_group, tied)
        self._partitions = list(partitions)
        self._rules = {id(partition.master): self.rule(partition, setup) for partition in self._partitions}

    @contextmanager
    def stepping(self, lr: float, number: int, applies: Callable[[], bool]) -> Iterator[None]:
        """Supply the arguments of `step`, which DeepSpeed calls without any. All ranks enter this together."""
        squares = self._sum_over_ranks(self._weight_norms()) if self.rule.scales_by_rms else []
        self._pending = Step(self.settings, number, self._rates(lr, squares)), applies
        try:
            yield
        finally:
            self._pending = None

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        assert self._pending, "Call it inside `stepping`."
        step, applies = self._pending
        if applies():
            for master in self.param_groups[0]["params"]:
                self._rules[id(master)].update(step)

    @torch.no_grad()
    def clip_and_step(self, grad: Tensor, lr: float, number: int, skip_above: float) -> tuple[float, bool]:
        """The whole update of a single partition. Its norms take one all-reduce, and the one wait for the device.

        Returns the gradient's norm before clipping, and whether the update was applied.
        """
        (partition,) = self._partitions
        partition.master.grad = grad
        parts = norms([grad[span] for owned, span in runs(partition.fragments, lambda f: f.owned) if owned])
        parts = parts or [grad.new_zeros(())]
        grad_norm = torch.linalg.vector_norm(torch.stack(parts)) if len(parts) > 1 else parts[0]
        weight_norms = self._weight_norms() if self.rule.scales_by_rms else []
        grad_square, *squares = self._sum_over_ranks([grad_norm, *weight_norms])
        norm, clip = math.sqrt(grad_square), self.settings.clip
        applies = math.isfinite(norm) and norm <= skip_above
        if applies:
            if 0 < clip < norm:
                grad.mul_(clip / (norm + 1e-6))
            self._rules[id(partition.master)].update(Step(self.settings, number, self._rates(lr, squares)))
        return norm, applies

    def _rates(self, lr: float, squares: list[float]) -> dict[str, float]:
        """Each parameter's learning rate. `squares` are the sums of their squared weights, if the rule needs them."""
        rates = {name: lr * self.settings.layer_decay ** self.depths.get(name, 0) for name in self.specs}
        for spec, square in zip(self.specs.values(), squares, strict=False):
            rates[spec.name] *= max(_SMALLEST_RMS, math.sqrt(square / spec.size))
        return rates

    @torch.no_grad()
    def _weight_norms(self) -> list[Tensor]:
        """For each parameter of the whole model, the norm of the part that this rank owns."""
        owned = {name: part for each in self._partitions for name, part in each.owned_parts(each.master).items()}
        return norms_by_name(owned, self.specs, self._partitions[0].master)

    def _sum_over_ranks(self, parts: list[Tensor]) -> list[float]:
        """The squares of these norms, summed. One sum over all ranks gives a tied tensor's copies the same value."""
        squares = torch.stack(parts).square().to(self.device)
        dist.all_reduce(squares)
        return squares.tolist()
