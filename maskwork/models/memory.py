"""What each lane carries from one step to the next."""

from collections.abc import Mapping

import torch
from torch import Tensor

from maskwork.batch import Batch


class RecurrentMemory:
    """What layers carry along each lane from step to step: Transformer-XL's `mems`, or an LSTM's state.

    New memory is pending until `commit`, so that running a layer twice is harmless.
    """

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], rows: range, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.rows = rows
        self.tensors = {
            name: torch.zeros(len(rows), *shape, device=device, dtype=dtype) for name, shape in shapes.items()
        }
        self._pending: dict[tuple[str, int], Tensor] = {}

    def recall(self, name: str, batch: Batch) -> Tensor:
        start = batch.first_row - self.rows.start
        return self.tensors[name][start : start + len(batch)]

    def set_pending(self, name: str, batch: Batch, memory: Tensor) -> None:
        self._pending[name, batch.first_row - self.rows.start] = memory.detach()

    def commit(self) -> None:
        for (name, start), memory in self._pending.items():
            # Even hidden, a NaN from a skipped step would spoil every later one.
            torch.nan_to_num(memory, 0.0, 0.0, 0.0, out=self.tensors[name][start : start + len(memory)])
        self._pending.clear()
