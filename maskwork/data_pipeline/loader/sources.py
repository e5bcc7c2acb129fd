"""Where a row of the batch can come from: a corpus under an objective, or a set of ready examples."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from maskwork.batch import PADDING, Example
from maskwork.data_pipeline.corpus import Corpus, Split
from maskwork.data_pipeline.keyed_random import Shuffle
from maskwork.data_pipeline.loader.lanes import Lanes
from maskwork.errors import UserError
from maskwork.objectives import WeightedObjective


class LanePosition(NamedTuple):
    """Where a row of the global batch stands in one source."""

    row: int
    cursor: int
    history: int
    """Contiguous tokens that the model has seen directly before the cursor."""


class Source(ABC):
    """One entry of `data.train`. Held-out data is read at most once: rows past its end carry no loss."""

    name: str
    fingerprint: str
    objectives: dict[str, float]
    """Names and weights."""
    examples: int
    """How many it makes in an epoch."""

    @abstractmethod
    def read(self, lane: LanePosition, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        """An example, and the lane's next cursor."""

    @abstractmethod
    def recut(self, cursor: int, rows: int) -> int:
        """The cursor at which this source's lanes start, after `rows` lanes of another batch size got to `cursor`."""

    def read_ahead(self, row: int, cursor: int) -> None:  # noqa: B027
        """Begin to fetch a row's first data, so that remote lanes do not start one after another."""

    def retries(self) -> int:
        """How many failed requests have been made again."""
        return 0

    def close(self) -> None:  # noqa: B027
        """Stop any fetching."""


def _without_loss(example: Example) -> Example:
    return replace(example, labels=np.full(len(example.labels), PADDING), pair_label=PADDING)


class CorpusSource(Source):
    """Examples that objectives make from the lanes of a corpus."""

    def __init__(
        self,
        name: str,
        corpus: Corpus,
        choices: Sequence[WeightedObjective],
        rows: int,
        seed: int,
        held_out: bool,
        everything: bool = False,
    ) -> None:
        self.name, self.fingerprint, self.corpus, self.choices = name, corpus.fingerprint, corpus, choices
        self.objectives = {choice.name: choice.weight for choice in choices}
        split = Split(corpus, held_out, everything)
        window = max(choice.objective.window for choice in choices)
        if not held_out and split.tokens < rows * window:
            raise UserError(
                f"{name} has {split.tokens:,} tokens to train on, fewer than one batch of {rows} rows of {window}. "
                "Add text, or lower batch.global_size or data.seq_len."
            )
        self.held_out, self.examples = held_out, split.tokens // window
        self.lanes = Lanes(split, max(1, min(rows, self.examples)), "order", seed, self.fingerprint)

    def read(self, lane: LanePosition, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        chosen = self.choices[objective].objective
        backward = chosen.reads_backward(lane.row)
        window = self.lanes.window(lane.row % self.lanes.count, lane.cursor, chosen.window, backward, lane.history)
        example = chosen(window, rng)
        shares_a_lane = lane.row >= self.lanes.count
        past_the_end = lane.cursor > 0 and lane.cursor + chosen.window > self.lanes.length
        if self.held_out and (shares_a_lane or past_the_end):
            example = _without_loss(example)
        return example, lane.cursor + (example.consumed or chosen.advance(window))

    def recut(self, cursor: int, rows: int) -> int:
        """The start of the next epoch, because new lanes would cut across what the old ones have read."""
        old_length = self.lanes.split.tokens // rows
        epochs_begun = (cursor + old_length - 1) // old_length
        return epochs_begun * self.lanes.length

    def read_ahead(self, row: int, cursor: int) -> None:
        self.lanes.read_ahead(row % self.lanes.count, cursor, self.choices[0].objective.reads_backward(row))

    def retries(self) -> int:
        return self.corpus.storage.retries

    def close(self) -> None:
        self.lanes.close()


MakeExample = Callable[[int, np.random.Generator], Example]


class ExampleSource(Source):
    """Examples that are made by index. The lanes take turns through a new shuffle in each epoch."""

    def __init__(
        self, name: str, fingerprint: str, make: MakeExample, indices: range, rows: int, seed: int, held_out: bool
    ) -> None:
        self.name, self.fingerprint = name, fingerprint
        self.objectives = {"supervised": 1.0}
        self.examples = len(indices)
        self.make, self.indices, self.rows, self.held_out = make, indices, rows, held_out
        self._order = functools.lru_cache(4)(lambda epoch: Shuffle(len(indices), "order", seed, fingerprint, epoch))

    def read(self, lane: LanePosition, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        epoch, position = divmod(lane.cursor * self.rows + lane.row, self.examples)
        example = self.make(self.indices[self._order(epoch)[position]], rng)
        if self.held_out and epoch > 0:
            example = _without_loss(example)
        return example, lane.cursor + 1

    def recut(self, cursor: int, rows: int) -> int:
        return cursor * rows // self.rows
