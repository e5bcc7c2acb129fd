"""Counting targets and summing losses over all ranks, by kind of row."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from maskwork.data_pipeline.loader.mixture import LocalBatch, MixtureComponent
from maskwork.models import ForwardContext
from maskwork.models.layers.heads import Loss

# The columns of a table with one row per kind.
TARGETS, HIDDEN, PAIRS, TOKENS = range(4)

Table = NDArray[np.float64]


def count_rows(rows: LocalBatch, kinds: int) -> Table:
    counts = np.zeros((kinds, 4))
    for kind, example in zip(rows.components, rows.examples, strict=True):
        labelled = np.asarray(example.labels) >= 0
        counts[kind] += (
            np.count_nonzero(labelled),
            np.count_nonzero(labelled & example.hidden),
            example.pair_label >= 0,
            len(example.inputs.ids),
        )
    return counts


def sum_losses(rows: LocalBatch, passes: Sequence[ForwardContext], losses: Sequence[Loss], kinds: int) -> Table:
    sums = np.zeros((kinds, 4))
    by_row = [
        torch.stack(
            (
                (loss.terms["target"] * ctx.batch.weights["target"]).sum(1),
                (loss.terms["target"] * ctx.batch.hidden).sum(1),
                loss.terms.get("pair", loss.total.new_zeros(len(ctx.batch), 1))[:, 0],
            ),
            1,
        )
        for ctx, loss in zip(passes, losses, strict=True)
    ]
    np.add.at(sums[:, :TOKENS], rows.components, torch.cat(by_row).cpu().numpy())
    return sums


@dataclass(frozen=True)
class LossAccumulator:
    kinds: Sequence[MixtureComponent]
    counts: Table
    sums: Table

    def __add__(self, other: "LossAccumulator") -> "LossAccumulator":
        return LossAccumulator(self.kinds, self.counts + other.counts, self.sums + other.sums)

    @property
    def loss(self) -> float:
        return self.mean(TARGETS) + self.mean(PAIRS)

    @property
    def tokens(self) -> int:
        return int(self.counts[:, TOKENS].sum())

    def mean(self, column: int) -> float:
        return float(self.sums[:, column].sum() / max(1, self.counts[:, column].sum()))

    def loss_by(self, field: str) -> dict[str, float]:
        """Per target, by "source" or by "objective"."""
        totals: dict[str, NDArray[np.float64]] = {}
        for kind, count, total in zip(self.kinds, self.counts[:, TARGETS], self.sums[:, TARGETS], strict=True):
            if count:
                totals[getattr(kind, field)] = totals.get(getattr(kind, field), 0) + np.array([total, count])
        return {name: float(total / count) for name, (total, count) in totals.items()}
