"""The keys and values that decoding keeps between its passes."""

from typing import NamedTuple

import torch
from torch import Tensor


class KeyValues(NamedTuple):
    """What attention attends to: keys and values [rows, length, heads, size], and what decides who sees them."""

    k: Tensor
    v: Tensor
    document: Tensor
    rank: Tensor
    position: Tensor
    """Of the row's own tokens, for a sliding window."""


class KeyValueCache:
    """The KV cache of decoding, by layer."""

    def __init__(self) -> None:
        self.length = 0
        self.self_attention: dict[str, KeyValues] = {}
        self.cross_attention: dict[str, KeyValues] = {}
        """Of the encoder's output, once per prompt: its beams share them."""

    def extend(self, name: str, new: KeyValues) -> KeyValues:
        """Append to a layer's keys and values, and return all of them."""
        if name in self.self_attention:
            new = KeyValues(*(torch.cat(pair, 1) for pair in zip(self.self_attention[name], new, strict=True)))
        self.self_attention[name] = new
        return new

    def advance(self, tokens: int, rows: Tensor | None, prompts: Tensor | None) -> None:
        """Keep that many of the last pass's tokens, and go on with the given rows and prompts."""
        self.length += tokens
        for name, keys in self.self_attention.items():
            kept = (x[:, : self.length] for x in keys)
            self.self_attention[name] = KeyValues(*(x if rows is None else x.index_select(0, rows) for x in kept))
        if prompts is not None:
            for name, keys in self.cross_attention.items():
                self.cross_attention[name] = KeyValues(*(x[prompts] for x in keys))
