"""The update rules. Each works on flat vectors, which may hold parts of several parameters."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from maskwork.config import OptimizerConfig
from maskwork.ops.apex import fused_adam


class Stretch(NamedTuple):
    """The same elements of the master weights, their gradient and the optimizer's state."""

    weights: Tensor
    grad: Tensor
    state: list[Tensor]


@dataclass(frozen=True)
class UpdateRule:
    """An optimizer: `weights -= lr * (direction + weight_decay * weights)`. Updates are numbered from 1."""

    direction: Callable[[Stretch, int, OptimizerConfig], None]
    """Moves the state on, and overwrites the gradient with the direction."""
    state: tuple[str, ...] = ()
    """The names of its state in a checkpoint. Each has a value per weight."""
    initial_state: Callable[[OptimizerConfig], float] = lambda settings: 0.0
    scales_by_rms: bool = False
    """Whether a parameter's learning rate is multiplied by its root mean square, as in Adafactor."""
    fused: Callable[[Sequence[Stretch], float, float, int, OptimizerConfig], None] | None = None
    """The whole update in one kernel, for stretches with one rate and one weight decay."""


def _sgd_direction(stretch: Stretch, number: int, settings: OptimizerConfig) -> None:
    """The gradient itself."""


def _adagrad_direction(stretch: Stretch, number: int, settings: OptimizerConfig) -> None:
    _, grad, (squares,) = stretch
    grad.div_(squares.addcmul_(grad, grad).sqrt().add_(1e-10))


def _adam_direction(stretch: Stretch, number: int, settings: OptimizerConfig) -> None:
    _, grad, (exp_avg, exp_avg_sq) = stretch
    beta1, beta2 = settings.betas
    exp_avg.lerp_(grad, 1 - beta1)
    exp_avg_sq.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    denominator = torch.sqrt(exp_avg_sq, out=grad).div_(math.sqrt(1 - beta2**number)).add_(settings.eps)
    torch.div(exp_avg, denominator, out=grad).div_(1 - beta1**number)


def _fused_adamw(
    stretches: Sequence[Stretch], lr: float, weight_decay: float, number: int, settings: OptimizerConfig
) -> None:
    options: dict[str, Any] = {"lr": lr, "eps": settings.eps, "weight_decay": weight_decay}
    weights, grads, states = map(list, zip(*stretches, strict=True))
    if weights[0].is_cuda and (apex_step := fused_adam()):
        for stretch in stretches:
            apex_step(*stretch, number, betas=settings.betas, **options)
        return
    exp_avgs, exp_avg_sqs = map(list, zip(*states, strict=True))
    done = list(torch.full((len(weights),), number - 1.0, device=weights[0].device))
    beta1, beta2 = settings.betas
    options |= {"fused": True, "amsgrad": False, "maximize": False, "beta1": beta1, "beta2": beta2}
    adamw(weights, grads, exp_avgs, exp_avg_sqs, [], done, **options)


UPDATE_RULES = {
    "adamw": UpdateRule(_adam_direction, ("exp_avg", "exp_avg_sq"), fused=_fused_adamw),
    "adamw_scaled": UpdateRule(_adam_direction, ("exp_avg", "exp_avg_sq"), scales_by_rms=True, fused=_fused_adamw),
    "adagrad": UpdateRule(_adagrad_direction, ("sum",), initial_state=lambda settings: settings.initial_accumulator),
    "sgd": UpdateRule(_sgd_direction),
}
