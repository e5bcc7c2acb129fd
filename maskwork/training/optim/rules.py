"""The update rules. Each works on flat vectors, which may hold parts of several parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adamw import adamw

from maskwork.config import OptimizerConfig
from maskwork.ops.apex import fused_adam


@dataclass(frozen=True)
class Update:
    """A stretch of the master weights with one learning rate and one weight decay."""

    weights: Tensor
    grad: Tensor
    state: list[Tensor]
    lr: Tensor | float
    weight_decay: float
    number: int
    """Counts the applied updates from 1."""


@dataclass(frozen=True)
class UpdateRule:
    """An optimizer."""

    apply: Callable[[Update, OptimizerConfig], None]
    state: tuple[str, ...] = ()
    """The names of its state in a checkpoint. Each has a value per weight."""
    initial_state: Callable[[OptimizerConfig], float] = lambda settings: 0.0
    scales_by_rms: bool = False
    """Whether a parameter's learning rate is multiplied by its root mean square, as in Adafactor."""


def _sgd(update: Update, settings: OptimizerConfig) -> None:
    update.weights.mul_(1 - update.lr * update.weight_decay).sub_(update.grad, alpha=float(update.lr))


def _adagrad(update: Update, settings: OptimizerConfig) -> None:
    update.weights.mul_(1 - update.lr * update.weight_decay)
    options: dict[str, Any] = {"lr": float(update.lr), "weight_decay": 0, "lr_decay": 0, "eps": 1e-10}
    adagrad([update.weights], [update.grad], update.state, [torch.zeros(())], maximize=False, **options)


def _adamw(update: Update, settings: OptimizerConfig) -> None:
    options: dict[str, Any] = {"lr": update.lr, "eps": settings.eps, "weight_decay": update.weight_decay}
    if update.weights.is_cuda and isinstance(update.lr, float) and (apex_step := fused_adam()):
        apex_step(update.weights, update.grad, update.state, update.number, betas=settings.betas, **options)
        return
    exp_avg, exp_avg_sq = update.state
    beta1, beta2 = settings.betas
    done = torch.full((), update.number - 1.0, device=update.weights.device)
    options |= {"fused": True, "amsgrad": False, "maximize": False, "beta1": beta1, "beta2": beta2}
    adamw([update.weights], [update.grad], [exp_avg], [exp_avg_sq], [], [done], **options)


UPDATE_RULES = {
    "adamw": UpdateRule(_adamw, ("exp_avg", "exp_avg_sq")),
    "adamw_scaled": UpdateRule(_adamw, ("exp_avg", "exp_avg_sq"), scales_by_rms=True),
    "adagrad": UpdateRule(_adagrad, ("sum",), initial_state=lambda settings: settings.initial_accumulator),
    "sgd": UpdateRule(_sgd),
}
