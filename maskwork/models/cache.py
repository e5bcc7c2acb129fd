"""The keys and values that decoding keeps between its passes."""

from typing import NamedTuple

import torch
from torch import Tensor

from maskwork.batch import PADDING


class KeyValues(NamedTuple):
    """What attention attends to: keys and values [rows, length, heads, size], and what decides who sees them."""

    k: Tensor
    v: Tensor
    document: Tensor
    rank: Tensor
    position: Tensor
    """Of the row's own tokens, for a sliding window."""


class KeyValueCache:
    """The KV cache of decoding. Each layer has a slot for each of `capacity` tokens, and a pass writes in place.

    A pass can be repeated: it writes the same slots until `advance`.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity, self.length = capacity, 0
        self.start = torch.zeros((), dtype=torch.int32, device=device)
        """`length` on the device: the slot of a pass's first token."""
        self.fixed = False
        """Whether attention is given all slots, unused ones as padding. Each pass then has the same shapes and
        addresses, as a CUDA graph needs."""
        self.cross_attention: dict[str, KeyValues] = {}
        """Of the encoder's output, once per prompt: its beams share them."""
        self._layers: dict[str, list[Tensor]] = {}
        self._described: list[Tensor] = []
        """Each slot's document, rank and position, which all layers share."""

    def extend(self, name: str, new: KeyValues) -> KeyValues:
        """Add a pass's keys and values to a layer's, and return all of them."""
        count = new.k.shape[1]
        end = self.capacity if self.fixed else self.length + count
        if name not in self._layers:
            self._layers[name] = [self._slots(new.k), self._slots(new.v)]
        if name == next(iter(self._layers)):
            self._described = self._described or [self._slots(new.document, PADDING), *map(self._slots, new[3:])]
            self._due = torch.arange(count, device=new.k.device) + self.start
            for slots, values in zip(self._described, new[2:], strict=True):
                slots.index_copy_(1, self._due, values)
            self._seen = [slots[:, :end].contiguous() for slots in self._described]
        k, v = self._layers[name]
        k.index_copy_(1, self._due, new.k)
        v.index_copy_(1, self._due, new.v)
        return KeyValues(k[:, :end], v[:, :end], *self._seen)

    def advance(self, tokens: int) -> None:
        """Keep that many of the last pass's tokens."""
        self.length += tokens
        self.start.add_(tokens)

    def keep_rows(self, rows: Tensor) -> None:
        """Go on with these rows. If they are as many as before, the tensors keep their addresses."""
        for tensors in (self._described, *self._layers.values()):
            for index, slots in enumerate(tensors):
                if len(rows) == len(slots):
                    slots[:, : self.length] = slots[:, : self.length].index_select(0, rows)
                else:
                    tensors[index] = slots.index_select(0, rows)

    def keep_sources(self, prompts: Tensor) -> None:
        """Go on with the encoder's output for these prompts."""
        for name, keys in self.cross_attention.items():
            self.cross_attention[name] = KeyValues(*(x.index_select(0, prompts) for x in keys))

    def _slots(self, like: Tensor, fill: int = 0) -> Tensor:
        return like.new_full((len(like), self.capacity, *like.shape[2:]), fill)
