"""Text that is scored. It is read whole, once and in order, as a plain loop over its documents would read it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from maskwork.batch import Example
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.loader.lanes import Lanes
from maskwork.data_pipeline.loader.sources import LanePosition, LaneSource, without_loss
from maskwork.data_pipeline.ranges import Located, Ranges
from maskwork.data_pipeline.split import Passages
from maskwork.objectives import Objective, WeightedObjective
from maskwork.rows.packing import BREAK, DOCUMENT, Packing


def row_starts(lengths: Sequence[int], packing: Packing) -> list[int]:
    """Where rows begin in passages of these lengths. A passage joins the row before it only if it fits there whole."""
    starts, at, used = [], 0, packing.room
    for length in lengths:
        used += length + packing.special_tokens
        if used > packing.room:
            starts += [at, *range(at + packing.first_room, at + length, packing.room)]
            used = at + length - starts[-1] + packing.special_tokens
        at += length
    return starts


class OrderedLanes(Lanes):
    """Consecutive parts of a text, with about as many rows each.

    The rows are the same for any number of lanes, unless the model has a memory.
    """

    def __init__(self, corpus: Corpus, passages: Passages, most: int, objective: Objective) -> None:
        super().__init__(corpus, Ranges(passages.bounds))
        total, lengths = len(self.text), np.diff(passages.bounds)[:, 0].tolist()
        starts = row_starts(lengths, objective.packing) if objective.packing else range(0, total, objective.window)
        self.edges = np.array([*starts, total])
        """The index in the text at which each row begins, and then its length."""
        self.count = min(most, len(starts))
        self.firsts: list[int] = self.edges[np.arange(self.count + 1) * len(starts) // self.count].tolist()

    def length(self, lane: int) -> int:
        return self.firsts[lane + 1] - self.firsts[lane] if lane < self.count else 0

    def locate(self, lane: int, cursor: int, backward: bool) -> Located:
        """A window may overhang its lane. After the text's end comes its beginning."""
        index = self.firsts[lane + 1] - 1 - cursor if backward else self.firsts[lane] + cursor
        return self.text.locate(index % len(self.text))

    def rest_of_row(self, index: int) -> int:
        return int(self.edges[self.edges.searchsorted(index, "right")]) - index


class ScoredSource(LaneSource):
    """Rows after a lane's end carry no loss. If odd rows read backwards, each direction reads all of the text."""

    lanes: OrderedLanes

    def __init__(
        self, name: str, corpus: Corpus, passages: Passages, choices: Sequence[WeightedObjective], rows: int
    ) -> None:
        first = choices[0].objective
        self._rows_per_lane = 2 if rows > 1 and first.reads_backward(1) else 1
        lanes = OrderedLanes(corpus, passages, rows // self._rows_per_lane, first)
        super().__init__(name, choices, lanes)

    def lane_of(self, row: int) -> int:
        return min(row // self._rows_per_lane, self.lanes.count - 1)

    def unread(self, row: int, cursor: int) -> int:
        return max(0, self.lanes.length(row // self._rows_per_lane) - cursor)

    def noise_key(self, row: int, cursor: int) -> tuple[int, int]:
        return row % self._rows_per_lane, self._index(row, cursor)

    def read_ahead(self, row: int, cursor: int, objective: int) -> None:
        if self.unread(row, cursor):
            super().read_ahead(row, cursor, objective)

    def read(self, lane: LanePosition, objective: int, rng: np.random.Generator) -> tuple[Example, int]:
        chosen = self.choices[objective].objective
        shortest = chosen.shortest_window or chosen.window
        if not self.unread(lane.row, lane.cursor):
            filler = self.lanes.window(
                self.lane_of(lane.row), 0, shortest, chosen.reads_backward(lane.row), 0, lane.row, lane.quantile
            )
            return without_loss(chosen(replace(filler, held_out=True), rng)), lane.cursor
        if of_chats := self.read_chats(lane, chosen, stop=self.lanes.length(self.lane_of(lane.row))):
            return of_chats
        window = self.window(lane, chosen, max(shortest, self._window_size(lane, chosen)))
        to_the_end = len(self.lanes.text) - self._index(lane.row, lane.cursor)
        if to_the_end < len(window) and not window.backward:
            window = replace(window, starts=window.starts.copy())
            window.starts[to_the_end] |= DOCUMENT | BREAK  # Nothing is known to follow the text, not even its end.
        example = chosen(replace(window, held_out=True), rng)
        return example, lane.cursor + (example.consumed or chosen.advance(window))

    def _index(self, row: int, cursor: int) -> int:
        """In the text, for a row that reads forwards."""
        return self.lanes.firsts[self.lane_of(row)] + cursor

    def _window_size(self, at: LanePosition, objective: Objective) -> int:
        """The rest of the row, and as many tokens more as the objective looks ahead."""
        left = self.unread(at.row, at.cursor)
        if not (packing := objective.packing):
            return min(left, objective.window)
        rest = self.lanes.rest_of_row(self._index(at.row, at.cursor))
        return min(left, rest, packing.room) + objective.window - packing.room
