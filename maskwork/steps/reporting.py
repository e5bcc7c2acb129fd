"""A step's losses as they are reported: summed by term, for each component of the data mixture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle

import numpy as np
import torch
from numpy.typing import NDArray

from maskwork.collation import Count, Totals
from maskwork.errors import UserError
from maskwork.models import ForwardContext
from maskwork.models.losses import TARGET, LossTerm, Tally
from maskwork.models.model import Output

HIDDEN = LossTerm("hidden", per="hidden")
"""The target's loss on hidden text alone. It is reported beside the terms, and is no part of the loss."""


def sum_losses(
    terms: Mapping[str, LossTerm], micro_batches: Sequence[ForwardContext], outputs: Sequence[Output]
) -> Totals:
    """What this stage has added to each term, before the term's weight. On a GPU, the host waits here for the device.

    A term has a sum for each row of the micro-batches, and a `Tally` one for each of its own columns.
    """
    by_row = []
    for ctx, output in zip(cycle(micro_batches), outputs):
        batch = ctx.batch
        for name, losses in output.terms.items():
            if name not in terms:
                raise UserError(f"A layer adds to the loss term '{name}', which is not in its `loss_terms`.")
            if isinstance(terms[name], Tally):
                by_row.append((name, batch, losses.sum(0)))
                continue
            by_row.append((name, batch, (losses * batch.weights if terms[name].weighs_targets else losses).sum(1)))
            if name == TARGET.name:
                by_row.append((HIDDEN.name, batch, (losses * batch.hidden).sum(1)))
    tallies = {name: np.zeros(term.size) for name, term in terms.items() if isinstance(term, Tally)}
    rows = sum(len(ctx.batch) for ctx in micro_batches)
    sums = {name: np.zeros(rows) for name in (*terms, HIDDEN.name) if name not in tallies}
    if by_row:
        on_host = torch.cat([values for _, _, values in by_row]).cpu().split([len(values) for _, _, values in by_row])
        for (name, batch, _), values in zip(by_row, on_host, strict=True):
            start = batch.first_row - micro_batches[0].batch.first_row
            total = tallies[name] if name in tallies else sums[name][start : start + len(batch)]
            total += values.numpy()
    return sums | tallies


@dataclass(frozen=True)
class SummedLosses:
    """The counts and summed losses of one or more global batches, over all ranks."""

    terms: Mapping[str, LossTerm]
    counts: Totals
    sums: Totals
    own_rows: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0))
    """The summed loss at the targets of each of this rank's rows, in the first of those batches."""

    def __add__(self, other: "SummedLosses") -> "SummedLosses":
        counts = {name: total + other.counts[name] for name, total in self.counts.items()}
        return replace(self, counts=counts, sums={name: total + other.sums[name] for name, total in self.sums.items()})

    @property
    def loss(self) -> float:
        return sum(term.weight * self.mean(term) for term in self.terms.values())

    @property
    def held_out_loss(self) -> float:
        weights = {
            each: each.weight if each.held_out_weight is None else each.held_out_weight for each in self.terms.values()
        }
        return sum(weight * self.mean(term) for term, weight in weights.items())

    @property
    def by_term(self) -> dict[str, float]:
        """Each term before its weight, if there are several."""
        means = {name: self.mean(term) for name, term in self.terms.items() if not isinstance(term, Tally)}
        return means if len(means) > 1 else {}

    @property
    def tallies(self) -> dict[str, list[int]]:
        names = [name for name, term in self.terms.items() if isinstance(term, Tally)]
        return {name: [round(count) for count in self.sums[name].tolist()] for name in names}

    @property
    def text_loss(self) -> float:
        return self.mean(HIDDEN)

    def count(self, name: Count) -> int:
        return int(self.counts[name].sum())

    def mean(self, term: LossTerm) -> float:
        return float(self.sums[term.name].sum() / max(1, self.count(term.per)))

    def by_group(self, groups: Sequence[str]) -> dict[str, float]:
        """The mean loss per target of each group that had targets. `groups` names each component's."""
        if TARGET.name not in self.terms:
            return {}
        names, sums, counts = np.array(groups), self.sums[TARGET.name], self.counts[TARGET.per]
        return {
            name: float(sums[names == name].sum() / counts[names == name].sum())
            for name in dict.fromkeys(names[counts > 0].tolist())
        }
