"""Where a row of the batch can come from: a corpus under an objective, or a set of ready examples."""

import functools
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from maskwork.batch import PADDING, Example
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.keyed_random import Shuffle
from maskwork.data_pipeline.loader.epochs import EpochLanes
from maskwork.data_pipeline.loader.lanes import Lanes
from maskwork.data_pipeline.loader.positions import DataPosition, Deal
from maskwork.data_pipeline.ranges import Ranges
from maskwork.data_pipeline.split import Split
from maskwork.errors import UserError
from maskwork.objectives import Objective, WeightedObjective
from maskwork.objectives.base import ChatRows, Window
from maskwork.rows.packing import WORD


class LanePosition(NamedTuple):
    """Where a row of the global batch stands in one source."""

    row: int
    cursor: int
    history: int
    """Contiguous tokens that the model has seen directly before the cursor."""
    quantile: float = 0.5
    """As `Window.quantile`."""


class Source(ABC):
    """One entry of `data.train` or `data.valid`. Held-out data is read once: rows past its end carry no loss."""

    name: str
    fingerprint: str
    objectives: dict[str, float]
    """Names and weights."""
    deal = Deal()
    corpus: Corpus | None = None
    fills_batch = False
    """Whether a batch takes all its rows from one source, as they are each other's negatives."""
    longest_row: int | None = None
    mean_row: int | None = None
    """Both in tokens, if `data.seq_len` does not say."""

    @abstractmethod
    def read(self, lane: LanePosition, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        """An example, and the lane's next cursor."""

    def resume_from(self, position: DataPosition) -> Deal:
        """Read from here on what is unread at this position. Returns the deal that the lanes now have."""
        return self.deal

    def unread(self, row: int, cursor: int) -> float:
        """Of held-out data: how many tokens or examples this row has still to read."""
        return math.inf

    def noise_key(self, row: int, cursor: int) -> tuple[int, int]:
        """What decides the masks of this row's next example."""
        return row, cursor

    def rows_per_epoch(self) -> float:
        """Of data to train on: how many rows read all of it once."""
        return math.inf

    def read_ahead(self, row: int, cursor: int, objective: int) -> None:  # noqa: B027
        """Begin to fetch what `read` will need, so that a batch's remote lanes do not wait one after another."""

    def release(self) -> None:  # noqa: B027
        """Let go of any text that is held for the next rows."""

    def close(self) -> None:  # noqa: B027
        """Stop any fetching."""


def without_loss(example: Example) -> Example:
    return replace(example, labels=np.full(len(example.labels), PADDING), pair_label=PADDING, divisor=None)


class LaneSource(Source):
    """Examples that objectives make from the lanes of a corpus."""

    def __init__(self, name: str, choices: Sequence[WeightedObjective], lanes: Lanes) -> None:
        self.name, self.choices, self.lanes, self.corpus = name, choices, lanes, lanes.corpus
        self.fingerprint = lanes.corpus.fingerprint
        self.objectives = {choice.name: choice.weight for choice in choices}
        manifest = lanes.corpus.manifest
        if (chats := manifest.chats) and chats.count == manifest.documents:
            for rows in filter(None, (choice.objective.chat_rows for choice in choices)):
                if chats.shortest_prompt >= rows.length:
                    raise UserError(
                        f"No chat of {name} has a reply within its first {rows.length:,} tokens. Raise data.seq_len: "
                        f"the longest chat has {chats.longest:,}."
                    )

    @abstractmethod
    def lane_of(self, row: int) -> int: ...

    def window(self, at: LanePosition, objective: Objective, size: int) -> Window:
        lane, backward = self.lane_of(at.row), objective.reads_backward(at.row)
        until_chat = bool(self._chat_rows(objective))
        return self.lanes.window(lane, at.cursor, size, backward, at.history, at.row, at.quantile, until_chat)

    def _chat_rows(self, objective: Objective) -> ChatRows | None:
        return objective.chat_rows if self.lanes.corpus.manifest.chats else None

    def read_chats(self, at: LanePosition, objective: Objective, stop: float = math.inf) -> tuple[Example, int] | None:
        """As `read`, if the lane stands at a chat and the objective learns replies alone."""
        if not (rows := self._chat_rows(objective)):
            return None
        chats, cursor = self.lanes.chats(self.lane_of(at.row), at.cursor, rows.length, stop)
        return (rows(chats), cursor) if cursor > at.cursor else None

    def read_ahead(self, row: int, cursor: int, objective: int) -> None:
        self.lanes.read_ahead(self.lane_of(row), cursor, self.choices[objective].objective.reads_backward(row))

    def release(self) -> None:
        self.lanes.release()

    def close(self) -> None:
        self.lanes.close()


class EpochSource(LaneSource):
    """A corpus that is trained on, epoch after epoch, with a lane for each row."""

    lanes: EpochLanes

    def lane_of(self, row: int) -> int:
        return row % self.lanes.count

    def resume_from(self, position: DataPosition) -> Deal:
        self.lanes.resume_from(position)
        self.deal = self.lanes.deal
        return self.deal


class CorpusSource(EpochSource):
    """A corpus's text to train on."""

    def __init__(
        self, name: str, corpus: Corpus, split: Split, choices: Sequence[WeightedObjective], rows: int, seed: int
    ) -> None:
        tokens, window = len(split.training), max(choice.objective.window for choice in choices)
        if tokens < rows * window:
            raise UserError(
                f"{name} has {tokens:,} tokens to train on, fewer than one batch of {rows} rows of {window}. "
                "Add text, or lower batch.global_size or data.seq_len."
            )
        super().__init__(name, choices, EpochLanes(corpus, split, rows, "order", seed, corpus.fingerprint))
        self.split = split

    def read(self, lane: LanePosition, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        chosen = self.choices[objective].objective
        if of_chats := self.read_chats(lane, chosen):
            return of_chats
        window = self.window(lane, chosen, chosen.window)
        example = chosen(window, rng)
        return example, lane.cursor + (example.consumed or chosen.advance(window))

    def remarks_on_chats(self) -> Iterator[tuple[int, str]]:
        """For the log, each with its level: what the objectives make of the corpus's chats."""
        if not (chats := self.lanes.corpus.manifest.chats):
            return
        for choice in self.choices:
            rows = choice.objective.chat_rows
            learned = "only the replies" if rows else "prompts and replies alike, as plain text,"
            yield logging.INFO, f"{choice.name} learns {learned} of the {chats.count:,} chats of {self.name}."
            if rows and chats.longest > rows.length:
                lost = np.mean(np.maximum(0, 1 - rows.length / np.minimum(self.split.lengths, chats.longest)))
                cut = f"Rows of {rows.length:,} cut the longer chats of {self.name}, and lose about {lost:.1%} of it."
                yield logging.WARNING, f"{cut} The longest has {chats.longest:,} tokens: raise data.seq_len for more."

    def rows_per_epoch(self) -> float:
        """An objective may move on by less than it reads. How far is estimated on words of one token each."""
        advance = 0.0
        for choice in self.choices:
            size = choice.objective.window
            advance += choice.weight * choice.objective.advance(Window(np.zeros(size, int), np.full(size, WORD, "u1")))
        return len(self.lanes.text) / advance


MakeExample = Callable[[int, np.random.Generator], Example]


class ExampleSource(Source):
    """Examples that are made by index. The lanes take turns through a new shuffle in each epoch."""

    def __init__(
        self,
        name: str,
        fingerprint: str,
        make: MakeExample,
        indices: Sequence[int],
        rows: int,
        seed: int,
        held_out: bool,
    ) -> None:
        self.name, self.fingerprint = name, fingerprint
        self.objectives = {"supervised": 1.0}
        self.examples = len(indices)
        self.make, self.indices, self.rows, self.held_out = make, indices, rows, held_out
        self._order = functools.lru_cache(4)(lambda epoch: Shuffle(len(indices), "order", seed, fingerprint, epoch))

    def read(self, lane: LanePosition, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        epoch, index = self.next_of(lane)
        example = self.make(index, rng)
        if self.held_out and (epoch > 0 or lane.row >= self.rows):
            example = without_loss(example)
        return example, lane.cursor + 1

    def next_of(self, lane: LanePosition) -> tuple[int, int]:
        """The epoch that this lane is in, and the index of its next example."""
        turn, left = lane.cursor * self.rows + lane.row, self.deal.left
        offset = left.locate(turn).offset if turn < len(left) else self.deal.start + turn - len(left)
        epoch, place = divmod(offset, self.examples)
        return epoch, self.indices[self._order(epoch)[place]]

    def unread(self, row: int, cursor: int) -> float:
        return len(range(cursor * self.rows + row, self.examples, self.rows)) if row < self.rows else 0

    def rows_per_epoch(self) -> float:
        return self.examples

    def resume_from(self, position: DataPosition) -> Deal:
        self.deal = _untaken(position) if position.cursors else position.deal
        return self.deal


def _untaken(position: DataPosition) -> Deal:
    """The examples whose turns have not been taken: a lane that drew this source less often is behind the others."""
    deal, rows, furthest, dealt = position.deal, len(position.cursors), max(position.cursors), len(position.deal.left)
    turns = np.concatenate([np.arange(cursor, furthest) * rows + row for row, cursor in enumerate(position.cursors)])
    offsets = np.concatenate((deal.left.offsets(turns[turns < dealt]), deal.start + turns[turns >= dealt] - dealt))
    unread = np.concatenate((np.stack((offsets, offsets + 1), 1), deal.left.between(furthest * rows, dealt)))
    return Deal(deal.number + 1, deal.start + max(0, furthest * rows - dealt), Ranges.rising(unread))
