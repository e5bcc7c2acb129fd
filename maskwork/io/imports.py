"""Importing DeepSpeed and megatron-core without the trackers that they would bring along."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_trackers() -> Iterator[None]:
    """In this block, W&B and MLflow seem not to be installed, unless they are imported already.

    Both libraries import whichever is there, for parts that we do not use. That would add to every rank's start, and
    set MLflow's telemetry up before it can be turned off.
    """
    hidden = [name for name in ("wandb", "mlflow") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
