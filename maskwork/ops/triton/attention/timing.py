"""Timing a GPU's kernels apart from the host that launches them."""

from collections.abc import Callable

import torch

_BALLAST_BYTES = 2**28
"""More than any GPU's cache. An H100 clears it in about a tenth of a millisecond."""
_MOST_BALLAST = 512
"""CUDA's queue holds about twice as many launches."""
_SAMPLES = 7


def device_milliseconds(work: Callable[[], None]) -> float:
    """The least time that the kernels of `work` take, with a cold cache.

    Small kernels finish before the host has launched the next, and a plain timing then measures Python. So the device
    is kept busy until all of `work` is in its queue.
    """
    work()  # It may compile.
    ballast = torch.empty(_BALLAST_BYTES, dtype=torch.uint8, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    launches, times = 8, list[float]()
    while len(times) < _SAMPLES:
        for _ in range(launches):
            ballast.zero_()
        start.record()
        work()
        end.record()
        host_was_late = start.query()
        end.synchronize()
        if host_was_late and launches < _MOST_BALLAST:
            launches *= 2
        else:
            times.append(start.elapsed_time(end))
    return min(times)
