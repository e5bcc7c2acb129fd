"""Gradients that add straight into fp32.

As in Megatron, a 16-bit parameter may have an attribute `main_grad`: its fp32 gradient, summed over micro-batches.
A fast op adds to that and gives autograd nothing, which saves a rounding and two launches for each tensor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def main_grads(*parameters: Tensor | None) -> list[Tensor | None]:
    """Ask in the forward pass: after recomputation, a saved parameter comes back without its attributes."""
    return [getattr(parameter, "main_grad", None) for parameter in parameters]


def add_to_main_grads(totals: Sequence[Tensor | None], grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Add each fp32 gradient to its total, in one launch. Returns those that have no total, for autograd."""
    pairs = [(total, grad) for total, grad in zip(totals, grads, strict=True) if total is not None and grad is not None]
    if pairs:
        torch._foreach_add_([total for total, _ in pairs], [grad for _, grad in pairs])
    return [grad if total is None else None for total, grad in zip(totals, grads, strict=True)]


class VectorGradients(NamedTuple):
    """Where the gradients of a fused op's biases and gains are to go."""

    wanted: list[bool]
    totals: list[Tensor | None]

    @classmethod
    def of(cls, *parameters: Tensor | None) -> "VectorGradients":
        return cls([each is not None and each.requires_grad for each in parameters], main_grads(*parameters))

    @property
    def all_have_totals(self) -> bool:
        return all(total is not None for total, wanted in zip(self.totals, self.wanted, strict=True) if wanted)

    def deposit(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Returns what autograd is to get."""
        wanted_grads = [grad if wanted else None for grad, wanted in zip(grads, self.wanted, strict=True)]
        return add_to_main_grads(self.totals, wanted_grads)
