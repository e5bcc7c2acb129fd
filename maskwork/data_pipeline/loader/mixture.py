"""The rows of each step. A row draws its source and objective from (seed, batch, row) alone."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import Example
from maskwork.data_pipeline.caches import ReadCaches
from maskwork.data_pipeline.keyed_random import KeyedGenerator, spread, uniform
from maskwork.data_pipeline.loader.sources import LanePosition, Source


class MixtureComponent(NamedTuple):
    """The names of one source and one of its objectives. Losses are reported by component."""

    source: str
    objective: str


@dataclass(frozen=True)
class LocalBatch:
    """Some rows of one global batch."""

    number: int
    """Which batch it is, counted from 1."""
    examples: list[Example]
    components: list[int]
    """Per row, an index into `Mixture.components`."""
    cursors: NDArray[np.int64]
    """Per row, its `_RowState` after this batch, in the form that checkpoints store."""


@dataclass
class _RowState:
    """How far one row of the global batch has read."""

    component: int
    """The one that it drew last."""
    history: int
    """Contiguous tokens that the model has seen directly before that component's cursor."""
    cursors: list[int]
    """One for each source."""

    @classmethod
    def from_stored(cls, stored: list[int]) -> "_RowState":
        component, history, *cursors = stored
        return cls(component, history, cursors)

    def stored(self) -> list[int]:
        return [self.component, self.history, *self.cursors]


def starting_cursors(rows: int, sources: int) -> NDArray[np.int64]:
    """The stored states of rows that have read nothing."""
    return np.zeros((rows, len(_RowState(0, 0, [0] * sources).stored())), np.int64)


def source_cursors(stored: Sequence[list[int]]) -> list[tuple[int, ...]]:
    """From the stored states of rows: for each source, every row's cursor."""
    return list(zip(*(_RowState.from_stored(row).cursors for row in stored), strict=True))


def mixing_rates(sizes: Sequence[int], temperature: float, cap: int | None) -> list[float]:
    """T5's shares for sources of these sizes: each is capped, and taken to the power 1 / temperature."""
    capped = [min(size, cap or size) for size in sizes]
    largest = max(capped)  # Dividing by it keeps a low temperature from overflowing.
    weights = [(size / largest) ** (1 / temperature) for size in capped]
    return [weight / sum(weights) for weight in weights]


class Mixture:
    """The data loader: an endless series of batches, whose rows are drawn from weighted sources."""

    def __init__(self, sources: Sequence[Source], weights: Sequence[float], seed: int) -> None:
        self.sources, self.seed = sources, seed
        self.shares = [weight / sum(weights) for weight in weights]
        self.components: list[MixtureComponent] = []
        self._indices: list[tuple[int, int]] = []
        """Per component, the index of its source, and that of its objective in the source."""
        chances = []
        for source_index, (source, weight) in enumerate(zip(sources, weights, strict=True)):
            for objective_index, (objective, share) in enumerate(source.objectives.items()):
                self.components.append(MixtureComponent(source.name, objective))
                self._indices.append((source_index, objective_index))
                chances.append(weight * share / sum(weights))
        self._thresholds = list(accumulate(chances))[:-1]

    def source_of(self, component: int) -> int:
        return self._indices[component][0]

    def rename(self, sources: Sequence[str]) -> None:
        """Call the sources by these names in `components`."""
        self.components = [each._replace(source=sources[self.source_of(n)]) for n, each in enumerate(self.components)]

    def release(self) -> None:
        for source in self.sources:
            source.release()

    def reopen(self, on_retry: Callable[[], None]) -> None:
        """In a forked process: read through caches and connections of its own. `on_retry` hears of each retry."""
        caches = ReadCaches()
        for corpus in {source.corpus for source in self.sources if source.corpus}:
            corpus.reopen(caches, on_retry)

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def unread(self, rows: range, cursors: NDArray[np.int64]) -> list[float]:
        """Of held-out data: what each of these rows has still to read, from these stored states on."""
        states = zip(rows, map(_RowState.from_stored, cursors.tolist()), strict=True)
        return [
            sum(source.unread(row, cursor) for source, cursor in zip(self.sources, state.cursors, strict=True))
            for row, state in states
        ]

    def batches(
        self,
        rows: range,
        after: int = 0,
        cursors: NDArray[np.int64] | None = None,
        skip: Sequence[tuple[int, int]] = (),
    ) -> Iterator[LocalBatch]:
        """The batches that follow batch `after`, given these rows' cursors at that point, but for ranges to `skip`."""
        return (batch for batch in self.read_through(rows, after, cursors, skip) if batch.examples or not rows)

    def read_through(
        self, rows: range, after: int, cursors: NDArray[np.int64] | None, skip: Sequence[tuple[int, int]]
    ) -> Iterator[LocalBatch]:
        """As `batches`, but one that is skipped comes too, without its examples."""
        if cursors is None:
            cursors = starting_cursors(len(rows), len(self.sources))
        states = dict(zip(rows, map(_RowState.from_stored, cursors.tolist()), strict=True))
        generator = KeyedGenerator()
        for number in count(after + 1):
            drawn = {row: self._draw(number, row) for row in rows}
            for row, component in drawn.items():
                source, objective = self._indices[component]
                self.sources[source].read_ahead(row, states[row].cursors[source], objective)
            examples = [self._read(number, row, drawn[row], states[row], generator) for row in rows]
            if any(first <= number <= last for first, last in skip):
                examples = []
                for state in states.values():
                    state.history = 0  # The model has not seen this text, so it must not count on remembering it.
            stored = np.array([state.stored() for state in states.values()], np.int64)
            yield LocalBatch(number, examples, list(drawn.values()), stored)

    def _draw(self, number: int, row: int) -> int:
        """The row's component in this batch."""
        drawer = 0 if self.sources[0].fills_batch else row
        return bisect_right(self._thresholds, uniform("kind", self.seed, number, drawer))

    def _read(self, number: int, row: int, component: int, state: _RowState, generator: KeyedGenerator) -> Example:
        """The row's example in this batch, from this component. The row's state moves on."""
        source, objective = self._indices[component]
        cursor = state.cursors[source]
        # Another objective may read the lane in the other direction, so only the same component continues a text.
        history = state.history if state.component == component else 0
        position = LanePosition(row, cursor, history, spread(row, "noise", self.seed, number))
        deal = self.sources[source].deal.number  # New lanes count their cursors from 0 again.
        key = self.sources[source].noise_key(row, cursor)
        rng = generator("mask", self.seed, f"{source}.{deal}" if deal else source, *key)
        example, state.cursors[source] = self.sources[source].read(position, objective, rng)
        state.component = component
        state.history = example.history + example.remember
        return example
