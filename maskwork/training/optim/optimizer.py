"""The update rules, applied to ZeRO's flat slices."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adamw import adamw

from maskwork.config import OptimizerConfig
from maskwork.model_parallel.param_spec import Box, ParamSpec
from maskwork.ops.apex import fused_adam
from maskwork.training.optim.flat_partition import WEIGHTS, FlatPartition

MOMENTS = {
    "adamw": ("exp_avg", "exp_avg_sq"),
    "adamw_scaled": ("exp_avg", "exp_avg_sq"),
    "adagrad": ("sum",),
    "sgd": (),
}
_SMALLEST_RMS = 1e-3
_VECTOR = 64


def _in_whole_vectors(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """The same elements, with the last few in padded copies that are then written back.

    torch's CPU kernels round a ragged end differently. Stages cut a tied tensor at different places, so its copies
    would drift apart.
    """
    rest = len(tensors[0]) % _VECTOR if tensors[0].is_cpu else 0
    yield [x[: len(x) - rest] for x in tensors]
    if rest:
        yield (ends := [F.pad(x[-rest:], (0, _VECTOR - rest)) for x in tensors])
        for x, end in zip(tensors, ends, strict=True):
            x[-rest:] = end[:rest]


class Optimizer(torch.optim.Optimizer):
    """DeepSpeed calls `step` for one slice or several at a time, after it has clipped the gradients."""

    def __init__(
        self,
        settings: OptimizerConfig,
        parameters: Iterable[tuple[ParamSpec, Tensor]],
        specs: Mapping[str, ParamSpec],
        depths: Mapping[str, int],
    ) -> None:
        """`depths` counts, for each parameter, the layers between it and the head."""
        # One group: DeepSpeed sums a norm per group over all stages, and hangs if a stage lacks one.
        ordered = sorted(parameters, key=lambda named: named[0].decays)
        super().__init__([parameter for _, parameter in ordered], {"lr": settings.lr})
        self.settings, self.specs, self.depths = settings, specs, depths
        self.flats: dict[int, FlatPartition] = {}
        self.accepts: Callable[[], bool] = lambda: True
        self._rate, self._update = 0.0, 0
        self._rates = dict[str, Tensor | float]()

    def adopt(self, flats: Iterable[FlatPartition]) -> None:
        start = self.settings.initial_accumulator if self.settings.name == "adagrad" else 0
        for flat in flats:
            flat.moments.update(
                {kind: torch.full_like(flat.master.detach(), start) for kind in MOMENTS[str(self.settings.name)]}
            )
            self.flats[id(flat.master)] = flat

    def prepare(self, rate: float, update: int, device: torch.device) -> None:
        """Before each step, on every rank. `update` counts applied steps from 1."""
        self._rate, self._update, decay = rate, update, self.settings.layer_decay
        self._rates = {name: rate * decay**depth for name, depth in self.depths.items()} if decay < 1 else {}
        if self.settings.name == "adamw_scaled":
            self._rates = {
                name: rms * self._rates.get(name, rate) for name, rms in zip(self.specs, self._rms(device), strict=True)
            }

    def _rms(self, device: torch.device) -> Tensor:
        """One sum over all ranks, so that copies of a tensor get the very same factor."""
        home = next(iter(self.flats.values())).master.device
        squares: dict[str, list[Tensor]] = {name: [] for name in self.specs}
        for flat in self.flats.values():
            for name, _, values in flat.pieces(WEIGHTS, owned_only=True):
                squares[name].append(torch.linalg.vector_norm(values, dim=1).square().sum())
        zero = torch.zeros((), device=home)
        totals = torch.stack([sum(parts[1:], parts[0]) if parts else zero for parts in squares.values()]).to(device)
        dist.all_reduce(totals)
        sizes = torch.tensor([float(Box.whole(spec.shape).size) for spec in self.specs.values()]).to(
            home, non_blocking=True
        )
        return (totals.to(home) / sizes).sqrt().clamp(min=_SMALLEST_RMS)

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for master in self.param_groups[0]["params"] if self.accepts() else ():
            flat = self.flats[id(master)]
            # Neighbours with the same rate and decay share one call.
            for _, run in groupby(flat.fragments, lambda part: part.spec.name if self._rates else part.spec.decays):
                parts = list(run)
                span = slice(parts[0].span.start, parts[-1].span.stop)
                spec = parts[0].spec
                moments = [moment[span] for moment in flat.moments.values()]
                rate = self._rates.get(spec.name, self._rate)
                for weights, gradient, *own in _in_whole_vectors([master[span], master.grad[span], *moments]):
                    self._apply(weights, gradient, own, rate, self.settings.weight_decay * spec.decays)

    def _apply(
        self, weights: Tensor, gradient: Tensor, moments: list[Tensor], rate: Tensor | float, decay: float
    ) -> None:
        settings = self.settings
        if not weights.numel():
            return
        if len(moments) < 2:
            weights.mul_(1 - rate * decay)
        if settings.name == "sgd":
            weights.sub_(gradient, alpha=float(rate))
            return
        if settings.name == "adagrad":
            adagrad(
                [weights],
                [gradient],
                moments,
                [torch.zeros(())],
                lr=float(rate),
                weight_decay=0,
                lr_decay=0,
                eps=1e-10,
                maximize=False,
            )
        elif weights.is_cuda and isinstance(rate, float) and (apex_step := fused_adam()):
            apex_step(
                weights,
                gradient,
                moments,
                self._update,
                lr=rate,
                betas=settings.betas,
                eps=settings.eps,
                weight_decay=decay,
            )
        else:
            done = torch.full((), self._update - 1.0, device=weights.device)
            adamw(
                [weights],
                [gradient],
                moments[:1],
                moments[1:],
                [],
                [done],
                fused=True,
                amsgrad=False,
                maximize=False,
                beta1=settings.betas[0],
                beta2=settings.betas[1],
                lr=rate,
                weight_decay=decay,
                eps=settings.eps,
            )
