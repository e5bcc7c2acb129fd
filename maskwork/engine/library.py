"""Importing DeepSpeed, which takes seconds and is noisy, only when a run needs it."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Iterator
from typing import Any

from maskwork.errors import UserError
from maskwork.io.imports import without_trackers


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide what DeepSpeed prints to standard output, which is for results."""
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def load_deepspeed(device_type: str) -> Any:
    """The `deepspeed` module, set up for "cpu" or "cuda". Left to itself, it takes a GPU wherever there is one."""
    os.environ["DS_ACCELERATOR"] = device_type
    with quietly(), without_trackers():
        import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    if (loaded := deepspeed.get_accelerator().device_name()) != device_type:
        raise UserError(f"This process has set DeepSpeed up for {loaded}. Train on {device_type} in a new process.")
    return deepspeed
