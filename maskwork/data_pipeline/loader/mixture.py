"""The rows of each step. A row draws its source and objective from (seed, batch, row) alone."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import Example
from maskwork.data_pipeline.keyed_random import KeyedGenerator, uniform
from maskwork.data_pipeline.loader.sources import Lane, Source


class MixtureComponent(NamedTuple):
    source: str
    objective: str


@dataclass(frozen=True)
class LocalBatch:
    """Some rows of one global batch."""

    number: int
    """Which batch it is, counted from 1."""
    examples: list[Example]
    kinds: list[int]
    cursors: NDArray[np.int64]
    """Per row, after this batch: the kind last read, the history in it, and a cursor per source."""


def shares(sizes: Sequence[int], temperature: float, cap: int | None) -> list[float]:
    """T5's mixing rates."""
    largest = max(min(size, cap or size) for size in sizes)
    weights = [(min(size, cap or size) / largest) ** (1 / temperature) for size in sizes]
    return [weight / sum(weights) for weight in weights]


class Mixture:
    def __init__(self, sources: Sequence[Source], weights: Sequence[float], seed: int) -> None:
        self.sources, self.seed = sources, seed
        self.kinds = [MixtureComponent(source.name, objective) for source in sources for objective in source.objectives]
        self._parts = [
            (index, objective) for index, source in enumerate(sources) for objective in range(len(source.objectives))
        ]
        chances = (
            weight * part / sum(weights)
            for source, weight in zip(sources, weights, strict=True)
            for part in source.objectives.values()
        )
        self._thresholds = list(accumulate(chances))[:-1]
        self.cursor_size = 2 + len(sources)

    def retries(self) -> int:
        return sum(source.retries() for source in self.sources)

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def recut(self, cursors: NDArray[np.int64]) -> list[int]:
        """Every row's cursors in a batch of another size, from those of all the old rows."""
        return [
            0,
            0,
            *(
                source.recut(int(cursors[:, 2 + index].max()), len(cursors))
                for index, source in enumerate(self.sources)
            ),
        ]

    def stream(
        self,
        rows: range,
        after: int = 0,
        cursors: NDArray[np.int64] | None = None,
        skip: Sequence[tuple[int, int]] = (),
    ) -> Iterator[LocalBatch]:
        """The batches that follow batch `after`, given these rows' cursors at that point."""
        states = (np.zeros((len(rows), self.cursor_size), np.int64) if cursors is None else cursors).tolist()
        generator = KeyedGenerator()
        for row, state in zip(rows, states, strict=True):
            for index, source in enumerate(self.sources):
                source.start(Lane(row, state[2 + index], 0))
        for number in count(after + 1):
            kinds = [bisect_right(self._thresholds, uniform("kind", self.seed, number, row)) for row in rows]
            examples = [self._read(*drawn, generator) for drawn in zip(rows, kinds, states, strict=True)]
            if any(first <= number <= last for first, last in skip):
                for state in states:
                    state[1] = 0  # The model has not seen this text, so it must not count on remembering it.
            else:
                yield LocalBatch(number, examples, kinds, np.array(states, np.int64))

    def _read(self, row: int, kind: int, state: list[int], generator: KeyedGenerator) -> Example:
        source, objective = self._parts[kind]
        cursor = state[2 + source]
        # Another objective may read the lane in the other direction, so only the same kind continues a text.
        lane = Lane(row, cursor, state[1] if state[0] == kind else 0)
        example, following = self.sources[source].read(
            lane, objective, generator("mask", self.seed, source, row, cursor)
        )
        state[0], state[1], state[2 + source] = kind, example.history + example.remember, following
        return example
