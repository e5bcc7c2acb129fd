"""NVIDIA's apex, where a user has built it. The package of that name on PyPI is a web toolkit."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor


def nvidia_module(name: str, extension: str) -> ModuleType | None:
    """Looks for a compiled extension first, so that the namesake is never even imported."""
    try:
        return importlib.import_module(name) if importlib.util.find_spec(extension) else None
    except ImportError:
        return None


@functools.cache
def fused_adam() -> Callable[..., None] | None:
    """One AdamW update by apex's FusedAdam, on state that the caller keeps."""
    optimizers = nvidia_module("apex.optimizers", "amp_C")
    if optimizers is None:
        return None

    def update(weights: Tensor, gradient: Tensor, moments: list[Tensor], step: int, **settings: Any) -> None:
        parameter = weights.detach()
        parameter.grad = gradient
        optimizer = optimizers.FusedAdam([parameter], adam_w_mode=True, **settings)
        optimizer.state[parameter] = dict(zip(("exp_avg", "exp_avg_sq"), moments, strict=True))
        optimizer.param_groups[0]["step"] = step - 1  # It counts by group, and adds one first.
        optimizer.step()

    return update
