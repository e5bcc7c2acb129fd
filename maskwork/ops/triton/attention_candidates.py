"""The kernels that can run attention on a GPU, and which calls each may take.

Calls are of five *kinds*. Without dropout and position terms, those whose visibility has a pattern are "whole", if each
row is one unpadded document, or else "packed". All others go by their position terms: "none", "offset" or "segments".
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from maskwork.ops import reference
from maskwork.ops.attention_inputs import PositionBias, T5RelativeBias, Visibility
from maskwork.ops.fused_attention import FusedAttention
from maskwork.ops.randomness import Dropout
from maskwork.ops.triton import torch_attention
from maskwork.ops.triton.attention import LARGEST_HEAD, TILINGS

KINDS = {
    "whole": "whole rows",
    "packed": "packed rows",
    "none": "rows without position terms",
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
    "flash": Candidate(torch_attention.flash, ("whole",), 256),
    "cudnn": Candidate(torch_attention.cudnn, ("whole",), 256),
    "varlen": Candidate(torch_attention.varlen, ("whole", "packed"), 256),
}


def kind_of(visibility: Visibility, terms: PositionBias, drop: Dropout | None) -> str:
    if terms is not None:
        return "offset" if isinstance(terms, T5RelativeBias) else "segments"
    pattern = visibility.pattern
    if pattern is None or drop is not None:
        return "none"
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
    ) -> Tensor:
        if visibility.window or k.shape[2] != q.shape[2]:
            return reference.attention(q, k, v, visibility, scale=scale, terms=terms, drop=drop)
        attention = self._route(kind_of(visibility, terms, drop), q)
        return attention(q, k, v, visibility, scale=scale, terms=terms, drop=drop)

    def _route(self, kind: str, q: Tensor) -> Callable[..., Tensor]:
        # A choice outlives its run, and the process may go on to a model of another type or size.
        if kind in self.choice and self.choice[kind] in offered(kind, q.dtype, q.shape[3]):
            return CANDIDATES[self.choice[kind]].attention
        if kind == "whole":
            return torch_attention.sdpa
        return CANDIDATES[DEFAULT].attention if q.shape[3] <= LARGEST_HEAD else reference.attention
