"""What outlives a forward pass: each lane's memory in training, and keys and values in decoding."""

from collections.abc import Mapping

import torch
from torch import Tensor

from maskwork.batch import Batch


class RecurrentMemory:
    """New memory waits for `commit`, so that running a layer twice is harmless."""

    def __init__(
        self, shapes: Mapping[str, tuple[int, ...]], rows: range, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.rows = rows
        self.tensors = {
            name: torch.zeros(len(rows), *shape, device=device, dtype=dtype) for name, shape in shapes.items()
        }
        self._staged: dict[tuple[str, int], Tensor] = {}

    def recall(self, name: str, batch: Batch) -> Tensor:
        start = batch.first_row - self.rows.start
        return self.tensors[name][start : start + len(batch)]

    def stage(self, name: str, batch: Batch, memory: Tensor) -> None:
        self._staged[name, batch.first_row - self.rows.start] = memory.detach()

    def commit(self) -> None:
        for (name, start), memory in self._staged.items():
            # Even hidden, a NaN from a skipped step would spoil every later one.
            torch.nan_to_num(memory, 0.0, 0.0, 0.0, out=self.tensors[name][start : start + len(memory)])
        self._staged.clear()


class KeyValueCache:
    """Per layer: keys, values, and their documents and ranks."""

    def __init__(self) -> None:
        self.length = 0
        self.own: dict[str, tuple[Tensor, ...]] = {}
        self.encoded: dict[str, tuple[Tensor, ...]] = {}
        """Of the encoder's output, once per prompt: its beams share them."""

    def extend(self, name: str, *new: Tensor) -> tuple[Tensor, ...]:
        if name in self.own:
            new = tuple(torch.cat((old, more), 1) for old, more in zip(self.own[name], new, strict=True))
        self.own[name] = new
        return new

    def advance(self, tokens: int, rows: Tensor | None, prompts: Tensor | None) -> None:
        """Keep that many of the last pass's tokens, and go on with the given rows and prompts."""
        self.length += tokens
        for name, tensors in self.own.items():
            kept = (x[:, : self.length] for x in tensors)
            self.own[name] = tuple(x if rows is None else x.index_select(0, rows) for x in kept)
        if prompts is not None:
            self.encoded = {name: tuple(x[prompts] for x in tensors) for name, tensors in self.encoded.items()}
