"""Keeping gloo's network threads out of the way of a rank that computes on the same core."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist


@contextmanager
def one_gloo_thread() -> Iterator[None]:
    """Each group would start its own, which wakes a hundred times a second. Later groups take the first one's."""
    original: Any = dist.ProcessGroupGloo
    devices: list[Any] = []

    class Sharing(original):  # type: ignore[misc]
        def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta, **newer: Any) -> None:
            options = original._Options()
            options._devices, options._timeout = devices, timeout
            super().__init__(store, rank, size, options if devices and not newer else timeout, **newer)
            devices[:] = self.options._devices

    vars(dist.distributed_c10d)["ProcessGroupGloo"] = Sharing
    try:
        yield
    finally:
        vars(dist.distributed_c10d)["ProcessGroupGloo"] = original
        devices.clear()


def calm_gloo_threads() -> None:
    """Keep them from preempting the rank. That halves a small collective's time."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):
            if name.read_text().strip() == "gloo_tcp_loop":
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))
