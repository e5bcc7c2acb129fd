"""The learning rate."""

import math
from collections.abc import Callable

from maskwork.config.optimizer import OptimizerSettings

# The share of the peak that is left when a share of the decay is done.
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "one_minus_sqrt": lambda done: 1 - math.sqrt(done),
}


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    """The rate of a step, counted from 1, in a run of so many steps."""
    rate, rewarm = _scheduled(settings, step, steps), settings.rewarm
    if rewarm and rewarm.lr < rate and 0 < (done := (step - rewarm.after_step) / rewarm.steps) < 1:
        return rewarm.lr + done * (rate - rewarm.lr)
    return rate


def _scheduled(settings: OptimizerSettings, step: int, steps: int) -> float:
    """A decay reaches its end just after the last step, so that no step is wasted."""
    step, length = step - settings.start_step, _length(settings, steps)
    warmup = warmup_steps(settings, steps)
    if step <= warmup:
        return settings.lr * step / warmup
    if settings.schedule == "inverse_sqrt":
        return settings.lr * math.sqrt(max(1, warmup) / step)
    shape: str = settings.schedule
    decay = length - warmup
    if shape == "wsd":
        shape, decay = settings.decay_shape, min(decay_steps(settings, steps))
    done = min(1, max(0, step - 1 - (length - decay)) / max(1, decay))
    return settings.lr * (settings.final_lr_ratio + (1 - settings.final_lr_ratio) * _DECAYS[shape](done))


def warmup_steps(settings: OptimizerSettings, steps: int) -> int:
    return _in_steps(settings.warmup, _length(settings, steps))


def decay_steps(settings: OptimizerSettings, steps: int) -> tuple[int, int]:
    """For `wsd`: the steps of decay that are asked for, and those that the warm-up leaves."""
    length = _length(settings, steps)
    return _in_steps(settings.decay, length), length - warmup_steps(settings, steps)


def _length(settings: OptimizerSettings, steps: int) -> int:
    return (settings.end_step or steps) - settings.start_step


def _in_steps(steps_or_share: float, length: int) -> int:
    return round(steps_or_share * length if steps_or_share < 1 else steps_or_share)
