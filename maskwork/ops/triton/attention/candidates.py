"""The kernels that can run attention on a GPU, and which calls each may take.

Calls are of seven *kinds*. Those with position terms are "offset" or "segments". Of the others, torch has kernels for
those without dropout whose visibility has a pattern: "whole" if each row is one unpadded document, or else "packed", or
with a sliding window "banded". What is left is "window" if it has one, or else "none".
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from maskwork.ops import reference
from maskwork.ops.attention_inputs import PositionBias, Rotation, T5RelativeBias, Visibility
from maskwork.ops.fused.attention import FusedAttention
from maskwork.ops.fused.rotary import FusedRotary
from maskwork.ops.randomness import Dropout
from maskwork.ops.triton.attention import torch_kernels
from maskwork.ops.triton.attention.launches import LARGEST_HEAD, TILINGS
from maskwork.ops.triton.rotary import TritonRotary

KINDS = {
    "whole": "whole rows",
    "packed": "packed rows",
    "banded": "whole or packed rows in a sliding window",
    "none": "rows without position terms",
    "window": "rows in a sliding window",
    "offset": "rows with T5's bias",
    "segments": "rows with XLNet's terms",
}
"""Each kind, with what the log calls it."""
DEFAULT = "triton"
"""The candidate that takes every call, and that the back end's own self-check has run."""


class Candidate(NamedTuple):
    attention: Callable[..., Tensor]
    kinds: tuple[str, ...] = tuple(KINDS)
    largest_head: int = LARGEST_HEAD


CANDIDATES = {name: Candidate(FusedAttention(kernels).attention) for name, kernels in TILINGS.items()} | {
    "flash": Candidate(torch_kernels.flash, ("whole",), 256),
    "cudnn": Candidate(torch_kernels.cudnn, ("whole",), 256),
    "varlen": Candidate(torch_kernels.varlen, ("whole", "packed", "banded"), 256),
}


def kind_of(visibility: Visibility, terms: PositionBias, drop: Dropout | None) -> str:
    if terms is not None:
        return "offset" if isinstance(terms, T5RelativeBias) else "segments"
    pattern = visibility.pattern
    if pattern is None or drop is not None:
        return "window" if visibility.window else "none"
    if visibility.window:  # torch's window counts tokens, not positions.
        return "banded" if pattern.consecutive else "window"
    return "whole" if len(pattern.lengths) == len(visibility.query_document) and not pattern.padded else "packed"


def offered(kind: str, dtype: torch.dtype, head_size: int) -> list[str]:
    """The candidates that compute calls of this kind. All but the default are for 16-bit types only."""
    return [
        name
        for name, candidate in CANDIDATES.items()
        if kind in candidate.kinds and head_size <= candidate.largest_head and (name == DEFAULT or dtype.itemsize == 2)
    ]


class RoutedAttention:
    """The op `attention`, which hands each call to the candidate that was chosen for its kind."""

    def __init__(self) -> None:
        self.choice: Mapping[str, str] = {}

    def use(self, choice: Mapping[str, str]) -> None:
        self.choice = choice

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        visibility: Visibility,
        *,
        scale: float,
        terms: PositionBias = None,
        drop: Dropout | None = None,
        rotations: tuple[Rotation, Rotation] | None = None,
    ) -> Tensor:
        if rotations:
            q, k, v = FusedRotary(TritonRotary()).rotary(q, k, v, *rotations)
        attention = self._route(kind_of(visibility, terms, drop), q, k)
        return attention(q, k, v, visibility, scale=scale, terms=terms, drop=drop)

    def _route(self, kind: str, q: Tensor, k: Tensor) -> Callable[..., Tensor]:
        # A choice outlives its run, and the process may go on to a model of another type or size.
        chosen = self.choice.get(kind)
        # cuDNN refuses rows of one token, such as a text's last may be.
        if chosen and chosen in offered(kind, q.dtype, q.shape[3]) and (chosen != "cudnn" or k.shape[1] > 1):
            return CANDIDATES[chosen].attention
        # For grouped heads in fp32, torch would copy the keys and write all scores out.
        if kind == "whole" and (q.dtype.itemsize == 2 or k.shape[2] == q.shape[2]):
            return torch_kernels.sdpa
        return CANDIDATES[DEFAULT].attention if q.shape[3] <= LARGEST_HEAD else reference.attention
