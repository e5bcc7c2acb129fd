"""Loss terms, and what a forward pass adds to them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from maskwork.collation import Count


@dataclass(frozen=True)
class LossTerm:
    """One term of a step's loss: `weight` times the sum of its losses, divided by a count of the global batch.

    The count is known before the first forward pass, so micro-batches, stages and replicas simply add up.
    A module that adds to a term lists it in its attribute `loss_terms`.
    """

    name: str
    per: Count
    weight: float = 1.0
    weighs_targets: bool = False
    """Whether it has a loss for each target, which `Example.weights` multiplies."""
    held_out_weight: float | None = None
    """Its weight in the held-out loss, if that is another."""

    def divisor(self, count: float) -> float:
        return max(1, count) / self.weight if self.weight else math.inf


@dataclass(frozen=True)
class Tally(LossTerm):
    """Counts that a layer adds as it would losses, [rows, size], such as its experts' loads. They weigh nothing.

    So they are summed over the global batch, once however often a pass is repeated. The next step finds the sums in
    `StepValues.tallies`, and a run's first step finds its own, from a pass without gradients.
    """

    per: Count = "text"
    weight: float = 0.0
    size: int = 1


TARGET = LossTerm("target", per="targets", weighs_targets=True)
"""The loss of predicting the labels."""
DISTILLATION = LossTerm("distillation", per="targets", weighs_targets=True, held_out_weight=0)
"""The divergence from a teacher at each target, times the square of the temperature."""


class Loss(NamedTuple):
    """What one micro-batch adds to some terms."""

    total: Tensor
    """Its part of the step's loss, from which the backward pass starts."""
    terms: dict[str, Tensor]
    """By term, the unweighted losses [rows, count], for reporting. Zero at padding."""

    def plus(self, other: "Loss") -> "Loss":
        shared = self.terms.keys() & other.terms.keys()
        joined = {name: torch.cat((self.terms[name], other.terms[name]), 1) for name in shared}
        return Loss(self.total + other.total, self.terms | other.terms | joined)
