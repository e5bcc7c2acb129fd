"""What each lane carries from one step to the next."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from maskwork.batch import Batch
from maskwork.model_parallel.context_parallel import ContextParallel


class RecurrentMemory:
    """What layers carry along each lane from step to step: Transformer-XL's `mems`, or an LSTM's state.

    New memory is pending until `commit`, so that running a layer twice is harmless. No tensor ever moves.
    A context peer holds only its share of the remembered tokens.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        rows: range,
        device: torch.device,
        dtype: torch.dtype,
        cp: ContextParallel | None = None,
    ) -> None:
        self.rows, cp = rows, cp or ContextParallel()
        self._columns = {name: cp.columns(shape[0]) for name, shape in shapes.items()}
        shapes = {name: (cp.share_length(length), *rest) for name, (length, *rest) in shapes.items()}
        sizes = [len(rows) * math.prod(shape) for shape in shapes.values()]

        def by_name(flat: Tensor) -> dict[str, Tensor]:
            return {
                name: part.view(len(rows), *shapes[name]) for name, part in zip(shapes, flat.split(sizes), strict=True)
            }

        # All layers share a buffer, so that one launch commits them.
        self._all, self._all_pending = (torch.zeros(sum(sizes), device=device, dtype=dtype) for _ in range(2))
        self.tensors, self._pending = by_name(self._all), by_name(self._all_pending)

    def recall(self, name: str, batch: Batch) -> Tensor:
        memory = self.tensors[name]
        return memory if len(batch) == len(self.rows) else memory.index_select(0, self._lanes(batch))

    def set_pending(self, name: str, batch: Batch, memory: Tensor) -> None:
        pending = self._pending[name]
        if len(batch) == len(self.rows):
            pending.copy_(memory.detach())
        else:
            pending.index_copy_(0, self._lanes(batch), memory.detach())

    def commit(self) -> None:
        if self.tensors:  # Even hidden, a NaN from a skipped step would spoil every later one.
            torch.nan_to_num(self._all_pending, 0.0, 0.0, 0.0, out=self._all)

    def stored(self, name: str) -> tuple[int, Tensor]:
        """Where this rank's part of each lane's flattened memory starts, and a view of it without padding."""
        memory, columns = self.tensors[name], self._columns[name]
        return columns.start * math.prod(memory.shape[2:]), memory[:, : len(columns)].flatten(1)

    def _lanes(self, batch: Batch) -> Tensor:
        """From the device, so that one CUDA graph serves every micro-batch."""
        return batch.rows - self.rows.start if self.rows.start else batch.rows
