"""Where a row of the batch can come from: a corpus under an objective, or a set of ready examples."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from maskwork.batch import PADDING, Example
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.keyed_random import Shuffle
from maskwork.data_pipeline.loader.lanes import Lanes
from maskwork.data_pipeline.loader.places import Deal, Place, Ranges
from maskwork.data_pipeline.split import Split
from maskwork.errors import UserError
from maskwork.io.storage import Storage
from maskwork.objectives import Objective, WeightedObjective
from maskwork.objectives.base import WORD, Text, Window


class LanePosition(NamedTuple):
    """Where a row of the global batch stands in one source."""

    row: int
    cursor: int
    history: int
    """Contiguous tokens that the model has seen directly before the cursor."""
    quantile: float = 0.5
    """As `Window.quantile`."""


class Source(ABC):
    """One entry of `data.train`. Held-out data is read at most once: rows past its end carry no loss."""

    name: str
    fingerprint: str
    objectives: dict[str, float]
    """Names and weights."""
    examples: int
    """Its size in rows, by which sources without weights are mixed."""
    deal = Deal()
    storage: Storage | None = None

    @abstractmethod
    def read(self, lane: LanePosition, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        """An example, and the lane's next cursor."""

    @abstractmethod
    def go_on_from(self, place: Place) -> Deal:
        """Read from here on what is unread at this place. Returns the deal that the lanes now have."""

    def rows_per_epoch(self) -> float:
        return self.examples

    def read_ahead(self, row: int, cursor: int, objective: int) -> None:  # noqa: B027
        """Begin to fetch what `read` will need, so that a batch's remote lanes do not wait one after another."""

    def release(self) -> None:  # noqa: B027
        """Let go of any text that is held for the next rows."""

    def close(self) -> None:  # noqa: B027
        """Stop any fetching."""


def _without_loss(example: Example) -> Example:
    return replace(example, labels=np.full(len(example.labels), PADDING), pair_label=PADDING, divisor=None)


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
        self.objectives, self.storage = {choice.name: choice.weight for choice in choices}, corpus.storage
        split = Split(corpus, held_out, everything)
        window = max(choice.objective.window for choice in choices)
        if not held_out and split.tokens < rows * window:
            raise UserError(
                f"{name} has {split.tokens:,} tokens to train on, fewer than one batch of {rows} rows of {window}. "
                "Add text, or lower batch.global_size or data.seq_len."
            )
        self.held_out, self.everything, self.examples = held_out, everything, split.tokens // window
        self.lanes = Lanes(split, max(1, min(rows, self.examples)), "order", seed, self.fingerprint)

    def read(self, lane: LanePosition, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        chosen = self.choices[objective].objective
        backward, size, left = chosen.reads_backward(lane.row), chosen.window, self.lanes.length - lane.cursor
        if self._reads_the_rest(chosen) and (chosen.shortest_window or 0) <= left:
            size = min(size, left)
        window = self.lanes.window(lane.row % self.lanes.count, lane.cursor, size, backward, lane.history)
        example = chosen(replace(window, row=lane.row, quantile=lane.quantile, held_out=self.held_out), rng)
        shares_a_lane = lane.row >= self.lanes.count
        past_the_end = lane.cursor > 0 and size > left
        if self.held_out and (shares_a_lane or past_the_end):
            example = _without_loss(example)
        return example, lane.cursor + (example.consumed or chosen.advance(window))

    def most_unread(self) -> int:
        """Of held-out text: the most tokens that are never read, because a lane's last ones fill no row."""
        objectives = [choice.objective for choice in self.choices if not self._reads_the_rest(choice.objective)]
        window = max((objective.window for objective in objectives), default=0)
        return self.lanes.count * max(0, min(window, self.lanes.length - window))

    def _reads_the_rest(self, objective: Objective) -> bool:
        """Whether a lane ends in a shorter row, so that a text which is scored whole loses nothing."""
        return self.everything and objective.shortest_window is not None

    def go_on_from(self, place: Place) -> Deal:
        self.lanes.go_on_from(place)
        self.deal = self.lanes.deal
        return self.deal

    def rows_per_epoch(self) -> float:
        """An objective may move on by less than it reads. How far is estimated on words of one token each."""
        advance = 0.0
        for choice in self.choices:
            text = Text(np.zeros(choice.objective.window, np.int64), np.full(choice.objective.window, WORD, np.uint8))
            advance += choice.weight * choice.objective.advance(Window(text.tokens, text.starts, text, 0))
        return self.lanes.split.tokens / advance

    def read_ahead(self, row: int, cursor: int, objective: int) -> None:
        self.lanes.read_ahead(row % self.lanes.count, cursor, self.choices[objective].objective.reads_backward(row))

    def release(self) -> None:
        self.lanes.release()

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
        turn, left = lane.cursor * self.rows + lane.row, self.deal.left
        offset = left.locate(turn).offset if turn < len(left) else self.deal.start + turn - len(left)
        epoch, position = divmod(offset, self.examples)
        example = self.make(self.indices[self._order(epoch)[position]], rng)
        if self.held_out and (epoch > 0 or lane.row >= self.rows):
            example = _without_loss(example)
        return example, lane.cursor + 1

    def go_on_from(self, place: Place) -> Deal:
        self.deal = _untaken(place) if place.cursors else place.deal
        return self.deal


def _untaken(place: Place) -> Deal:
    """The examples whose turns have not been taken: a lane that drew this source less often is behind the others."""
    deal, rows, furthest, dealt = place.deal, len(place.cursors), max(place.cursors), len(place.deal.left)
    turns = np.concatenate([np.arange(cursor, furthest) * rows + row for row, cursor in enumerate(place.cursors)])
    offsets = np.concatenate((deal.left.offsets(turns[turns < dealt]), deal.start + turns[turns >= dealt] - dealt))
    unread = np.concatenate((np.stack((offsets, offsets + 1), 1), deal.left.between(furthest * rows, dealt)))
    return Deal(deal.number + 1, deal.start + max(0, furthest * rows - dealt), Ranges(unread))
