"""Distributed pretraining on DeepSpeed: every objective, the same run on any layout.

The names in `__all__` and in `maskwork.layers` are the public interface. Every other submodule may change.
"""

import importlib

from maskwork.version import __version__ as __version__

TYPE_CHECKING = False  # Not typing's: under `python -m`, the working folder could supply that module at this point.
if TYPE_CHECKING:
    from maskwork.api import Pretrained, evaluate, finetune, load, predict, train
    from maskwork.batch import Example, Tokens
    from maskwork.errors import RunFailed, UserError
    from maskwork.models.spec import ModelSpec
    from maskwork.objectives import Window
    from maskwork.rows import Vocabulary
    from maskwork.training.run import Summary

__all__ = [
    "Example",
    "ModelSpec",
    "Pretrained",
    "RunFailed",
    "Summary",
    "Tokens",
    "UserError",
    "Vocabulary",
    "Window",
    "evaluate",
    "finetune",
    "load",
    "predict",
    "train",
]

_HOMES = {
    "Example": "batch",
    "Tokens": "batch",
    "ModelSpec": "models.spec",
    "RunFailed": "errors",
    "UserError": "errors",
    "Vocabulary": "rows",
    "Window": "objectives",
}


def __getattr__(name: str) -> object:
    """Imports on first use, so that the command line starts without torch."""
    if name not in __all__:
        raise AttributeError(f"module 'maskwork' has no attribute '{name}'")
    return getattr(importlib.import_module(f"maskwork.{_HOMES.get(name, 'api')}"), name)
