"""The kernels that can run attention on a GPU, and which calls each may take.

Calls are of seven *kinds*. Those with position terms are "offset" or "segments". Of the others, torch has kernels for
those without dropout whose visibility has a pattern: "whole" if each row is one unpadded document, or else "packed", or
with a sliding window "banded". What is left is "window" if it has one, or else "none".
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskwork.ops import reference
from maskwork.ops.attention_inputs import PositionBias, Rotation, T5RelativeBias, Visibility
from maskwork.ops.fused.attention import FusedAttention
from maskwork.ops.fused.rotary import FusedRotary
from maskwork.ops.randomness import Dropout
from maskwork.ops.triton.attention import torch_kernels
from maskwork.ops.triton.attention.launches import LARGEST_HEAD, TILINGS, TritonAttention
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


_ROTARY = FusedRotary(TritonRotary()).rotary
_PLAIN = FusedAttention(TritonAttention(plain=True), _ROTARY).attention


def _after_rotary(attention: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The whole op, from a kernel that takes no rotations."""

    def op(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        visibility: Visibility,
        rotations: tuple[Rotation, Rotation] | None = None,
        **scoring: Any,
    ) -> Tensor:
        if rotations:
            q, k, v = _ROTARY(q, k, v, *rotations)
        return attention(q, k, v, visibility, **scoring)

    return op


def _ours(name: str) -> Candidate:
    """Only the default's tiles shrink with the head, so that the widest fit shared memory."""
    largest_head = LARGEST_HEAD if name == DEFAULT else 128
    return Candidate(FusedAttention(TILINGS[name], _ROTARY).attention, largest_head=largest_head)


CANDIDATES = {name: _ours(name) for name in TILINGS} | {
    "flash": Candidate(_after_rotary(torch_kernels.flash), ("whole",)),
    "cudnn": Candidate(_after_rotary(torch_kernels.cudnn), ("whole",)),
    "varlen": Candidate(_after_rotary(torch_kernels.varlen), ("whole", "packed", "banded")),
}


def kind_of(visibility: Visibility, terms: PositionBias, drop: Dropout | None) -> str:
    if terms is not None:
        return "offset" if isinstance(terms, T5RelativeBias) else "segments"
    pattern = visibility.pattern
    if pattern is None or drop is not None or visibility.key_private is not None:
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
    """The op `attention`, which hands each call to the candidate that was chosen for its kind.

    If `plain`, the default candidate does without its fast paths.
    """

    def __init__(self, plain: bool = False) -> None:
        self.plain = plain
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
        attention = self._route(kind_of(visibility, terms, drop), q, k)
        return attention(q, k, v, visibility, scale=scale, terms=terms, drop=drop, rotations=rotations)

    def _route(self, kind: str, q: Tensor, k: Tensor) -> Callable[..., Tensor]:
        # A choice outlives its run, and the process may go on to a model of another type or size.
        chosen = self.choice.get(kind)
        # cuDNN refuses rows of one token, such as a text's last may be.
        if chosen and chosen in offered(kind, q.dtype, q.shape[3]) and (chosen != "cudnn" or k.shape[1] > 1):
            return self._candidate(chosen)
        # For grouped heads in fp32, torch would copy the keys and write all scores out.
        if kind == "whole" and (q.dtype.itemsize == 2 or k.shape[2] == q.shape[2]):
            return _after_rotary(torch_kernels.sdpa)
        return self._candidate(DEFAULT) if q.shape[3] <= LARGEST_HEAD else reference.attention

    def _candidate(self, name: str) -> Callable[..., Tensor]:
        return _PLAIN if self.plain and name == DEFAULT else CANDIDATES[name].attention
