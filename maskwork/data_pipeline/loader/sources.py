"""Where a row of the batch can come from: a corpus under an objective, or a set of ready examples."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from maskwork.batch import PADDING, Example
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.keyed_random import Shuffle
from maskwork.data_pipeline.loader.lanes import Lanes, Split
from maskwork.errors import UserError
from maskwork.objectives import WeightedObjective


class Lane(NamedTuple):
    row: int
    cursor: int
    history: int


class Source(Protocol):
    name: str
    fingerprint: str
    objectives: dict[str, float]
    """Names and weights."""
    examples: int
    """How many it makes in an epoch."""

    def read(self, lane: Lane, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        """An example, and the lane's next cursor."""

    def recut(self, cursor: int, rows: int) -> int:
        """Where lanes start, after that many others got as far as this cursor."""

    def start(self, lane: Lane) -> None: ...

    def retries(self) -> int: ...

    def close(self) -> None: ...


def _without_loss(example: Example) -> Example:
    return replace(example, labels=np.full(len(example.labels), PADDING), pair_label=PADDING)


class CorpusSource:
    """Held-out text is read at most once: rows past its end carry no loss."""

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

    def read(self, lane: Lane, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        chosen = self.choices[objective].objective
        window = self.lanes.window(
            lane.row % self.lanes.count, lane.cursor, chosen.window, chosen.reads_backward(lane.row), lane.history
        )
        example = chosen(window, rng)
        spent = lane.row >= self.lanes.count or (lane.cursor and lane.cursor + chosen.window > self.lanes.length)
        return _without_loss(example) if self.held_out and spent else example, lane.cursor + chosen.advance(window)

    def recut(self, cursor: int, rows: int) -> int:
        """With the next epoch: new lanes would cut across what the old ones have read."""
        return -(-cursor // (self.lanes.split.tokens // rows)) * self.lanes.length

    def start(self, lane: Lane) -> None:
        self.lanes.start(lane.row % self.lanes.count, lane.cursor, self.choices[0].objective.reads_backward(lane.row))

    def retries(self) -> int:
        return self.corpus.storage.retries

    def close(self) -> None:
        self.lanes.close()


MakeExample = Callable[[int, np.random.Generator], Example]


class ExampleSource:
    """Examples by index. The lanes take turns through a new shuffle in each epoch."""

    def __init__(
        self, name: str, fingerprint: str, make: MakeExample, indices: range, rows: int, seed: int, held_out: bool
    ) -> None:
        self.name, self.fingerprint = name, fingerprint
        self.objectives = {"supervised": 1.0}
        self.examples = len(indices)
        self.make, self.indices, self.rows, self.held_out = make, indices, rows, held_out
        self._order = functools.lru_cache(4)(lambda epoch: Shuffle(len(indices), "order", seed, fingerprint, epoch))

    def read(self, lane: Lane, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        epoch, position = divmod(lane.cursor * self.rows + lane.row, self.examples)
        example = self.make(self.indices[self._order(epoch)[position]], rng)
        return _without_loss(example) if self.held_out and epoch else example, lane.cursor + 1

    def recut(self, cursor: int, rows: int) -> int:
        return cursor * rows // self.rows

    def start(self, lane: Lane) -> None:
        pass

    def retries(self) -> int:
        return 0

    def close(self) -> None:
        pass
