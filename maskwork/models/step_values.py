"""The numbers that change from step to step, such as dropout keys and loss counts, held on the device."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_PAGE_BYTES, _ALIGNMENT = 16384, 16


class _Slot(NamedTuple):
    tensor: Tensor
    page: int
    start: int


class StepValues:
    """Tensors that keep their addresses, and that `refill` overwrites before each step.

    A kernel that took such a number as an argument would repeat it whenever a CUDA graph is replayed. The tensors are
    views of a few pages, usually one, so a step costs one copy to the device.
    """

    def __init__(self, seed: int = 0, step: int = 0, divisors: Mapping[str, float] | None = None) -> None:
        self.seed, self.step = seed, step
        self.divisors = divisors or {}
        """By loss term: what its summed losses are divided by, which takes in its count and its weight."""
        self.tallies: Mapping[str, Sequence[int]] = {}
        """By name, the last sums of each `Tally`."""
        self._slots: dict[tuple[Callable[..., NDArray[Any]], tuple[Hashable, ...]], _Slot] = {}
        self._pages: list[Tensor] = []
        self._used = 0
        """Bytes of the last page."""

    def get(self, device: torch.device, compute: Callable[..., NDArray[Any]], *arguments: Hashable) -> Tensor:
        """`compute(self, *arguments)` on the device, in this step and every later one. Its shape must not change."""
        if (compute, arguments) not in self._slots:
            self._slots[compute, arguments] = self._add(compute(self, *arguments), device)
        return self._slots[compute, arguments].tensor

    def refill(self, seed: int, step: int, divisors: Mapping[str, float]) -> None:
        """Move on to another step. The last one's backward passes must have been launched."""
        self.seed, self.step, self.divisors = seed, step, divisors
        staged = list(map(_staging, self._pages))
        arrays = [page.numpy() for page in staged]
        for (compute, arguments), (_, page, start) in self._slots.items():
            values = compute(self, *arguments)
            arrays[page][start : start + values.nbytes] = _bytes_of(values)
        for target, source in zip(self._pages, staged, strict=True):
            target.copy_(source, non_blocking=True)

    def _add(self, values: NDArray[Any], device: torch.device) -> _Slot:
        size = values.nbytes + -values.nbytes % _ALIGNMENT
        if not self._pages or self._used + size > len(self._pages[-1]):
            self._pages.append(torch.empty(max(size, _PAGE_BYTES), dtype=torch.uint8, device=device))
            self._used = 0
        start, self._used = self._used, self._used + size
        # Through `data`, autograd does not take this write for a change of the page's other tensors.
        place = self._pages[-1].data[start : start + values.nbytes]
        source = _staging(place)
        source.numpy()[:] = _bytes_of(values)
        place.copy_(source, non_blocking=True)
        return _Slot(place.view(getattr(torch, values.dtype.name)).view(values.shape), len(self._pages) - 1, start)


def _staging(page: Tensor) -> Tensor:
    """Host memory for a copy that the host does not wait for."""
    return torch.empty(len(page), dtype=torch.uint8, device="cpu", pin_memory=page.is_cuda)


def _bytes_of(values: NDArray[Any]) -> NDArray[np.uint8]:
    return values.ravel().view(np.uint8)
