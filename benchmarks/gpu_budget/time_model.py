"""The time of a step on one H100 80GB HBM3, from its kernels' FLOPs, bytes and instructions, and from its launches.

The constants are fitted to a profile of nine steps of commit a6bc3cc, and are not changed with the code. So the model
credits a change only with what it saves of these counts. docs/performance.md gives the fit.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from benchmarks.gpu_budget.recorder import Event, HostWait, Kernel, Replay, RowsMade

_PRODUCT_FLOPS, _PRODUCT_BYTES = 715e12, 2.5e12
_FP8_SPEED_UP = {None: 1, "blocks": 1.75, "rows": 1.45}
"""By what the right factor is scaled. Measured on a product of `llama-1b`'s feed-forward network."""
_BYTES = {
    "activation": 2.75e12,
    "rotary": 2.7e12,
    "add_norm_forward": 2.4e12,
    "add_norm_backward": 1.8e12,
    "cross_entropy_statistics": 1.7e12,
    "cross_entropy_gradient": 1.4e12,
    "add_partial_sums": 0.5e12,
}
_OTHER_BYTES = 2.6e12
_KERNEL_SECONDS = 2e-6

_INSTRUCTION_SECONDS, _ATTENTION_FLOPS, _ATTENTION_BYTES = 0.07e-12, 380e12, 6e12
"""Attention is bound by its instructions or by its products. They hide about half of its loads and stores."""
_ATTENTION_PRODUCTS = {"forward": 2, "backward_queries": 3, "backward_keys": 4}

_LAUNCH_SECONDS = 95e-6
"""The host's, with all its Python."""
_ROW_SECONDS = 0.16e-6
"""For each token that a thread of the rank makes. No kernel is launched meanwhile."""

Instructions = Mapping[tuple[str, str, str], tuple[float, float]]
"""By scheme, pass and kernel: the instructions for a score of a full tile, and of a masked one."""


class StepTime(NamedTuple):
    seconds: float
    by_kind: dict[str, float]
    """The seconds of its kernels."""


def step_time(events: Iterable[Event], instructions: Instructions) -> StepTime:
    """The host runs ahead of the device, which takes each kernel once it is launched and the one before has ended."""
    host = device = 0.0
    by_kind: dict[str, float] = {}
    for event in events:
        if isinstance(event, RowsMade):
            host += event.tokens * _ROW_SECONDS
        elif isinstance(event, HostWait):
            host = max(host, device)
        else:
            host += _LAUNCH_SECONDS
            device = max(device, host)
            for kernel in event.kernels if isinstance(event, Replay) else [event]:
                seconds, kind = kernel_seconds(kernel, instructions), _kind(kernel)
                device += seconds
                by_kind[kind] = by_kind.get(kind, 0) + seconds
    return StepTime(max(host, device), by_kind)


def kernel_seconds(kernel: Kernel, instructions: Instructions) -> float:
    if tiles := kernel.attention:
        full, masked = instructions[tiles.scheme, tiles.phase, kernel.name]
        issuing = (full * tiles.full + masked * tiles.masked) * _INSTRUCTION_SECONDS
        flops = 2 * tiles.head_size * _ATTENTION_PRODUCTS.get(kernel.name, 1) * (tiles.full + tiles.masked)
        computing = max(issuing, flops / _ATTENTION_FLOPS) + kernel.bytes / _ATTENTION_BYTES
        return max(computing, kernel.bytes / _OTHER_BYTES)
    if kernel.flops:
        multiplying = kernel.flops / _PRODUCT_FLOPS / _FP8_SPEED_UP[kernel.fp8_scales]
        return _KERNEL_SECONDS + max(multiplying, kernel.bytes / _PRODUCT_BYTES)
    return _KERNEL_SECONDS + kernel.bytes / kernel.lanes / _BYTES.get(kernel.name, _OTHER_BYTES)


def _kind(kernel: Kernel) -> str:
    if kernel.attention or kernel.flops:
        return "attention" if kernel.attention else "products"
    return next((kind for kind in ("add_norm", "activation", "rotary") if kernel.name.startswith(kind)), "other")
