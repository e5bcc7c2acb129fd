"""Importing large libraries at less cost to a start."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_trackers() -> Iterator[None]:
    """In this block, W&B and MLflow seem not to be installed, unless they are imported already.

    DeepSpeed and megatron-core import whichever is there, for parts that we do not use. That would add to every rank's
    start, and set MLflow's telemetry up before it can be turned off.
    """
    hidden = [name for name in ("wandb", "mlflow") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


@contextmanager
def without_collecting() -> Iterator[None]:
    """For a command's first import of torch, whose objects all live as long as the process.

    The garbage collector would search them again and again as they are made, and later in each full collection.
    """
    is_first = gc.isenabled() and "torch" not in sys.modules
    if is_first:
        gc.disable()
    try:
        yield
    finally:
        if is_first:
            gc.freeze()
            gc.enable()
