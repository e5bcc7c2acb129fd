"""The learning rate."""

import math

from maskwork.config import OptimizerConfig


def learning_rate(settings: OptimizerConfig, step: int, steps: int) -> float:
    """Steps count from 1. A decay reaches its end just after the last step, so that no step is wasted."""
    if step <= settings.warmup:
        return settings.lr * step / settings.warmup
    if settings.schedule == "inverse_sqrt":
        return settings.lr * math.sqrt(max(1, settings.warmup) / step)
    done = (step - 1 - settings.warmup) / max(1, steps - settings.warmup)
    left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[settings.schedule]
    return settings.lr * (settings.final_lr_ratio + (1 - settings.final_lr_ratio) * left)
