"""Which documents a row of a batch holds.

A row reads more than it shows: an objective may use a part of its window, chats without a reply are passed over, and a
pair's second half may come from elsewhere. So the row is made again with the words of one document replaced. It holds
that document if it then comes out otherwise. That is exact for any objective, a user's own too, and costs training
nothing.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import astuple
from typing import Any

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import Example
from maskwork.data_pipeline.block_reader import BlockReader
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.loader.mixture import Mixture, source_cursors
from maskwork.data_pipeline.loader.sources import ExampleSource, LanePosition, LaneSource
from maskwork.data_pipeline.readers import Origin
from maskwork.rows import Vocabulary
from maskwork.rows.packing import Text


class _WatchedReader(BlockReader):
    """Notes the ranges that are read, and can put other tokens in the place of a range."""

    def __init__(self, corpus: Corpus, fillers: Sequence[int]) -> None:
        super().__init__(corpus)
        self.ranges: list[Sequence[int]] = []
        self.replaced: tuple[int, int] | None = None
        self._fillers = fillers

    def read(self, ranges: Sequence[Sequence[int]], lane: Hashable = None, chats: bool = False) -> tuple[Text, bool]:
        text, ends = super().read(ranges, lane, chats)
        if not self.replaced:
            self.ranges += ranges
            return text, ends
        (start, stop), (filler, other) = self.replaced, self._fillers
        offsets = np.concatenate([np.arange(first, end) for first, end in ranges])
        others = np.where(text.tokens == filler, other, filler)
        return Text(np.where((start <= offsets) & (offsets < stop), others, text.tokens), text.starts), ends


class OriginFinder:
    """It takes over the mixture's reading, so that mixture is no longer fit to train on."""

    def __init__(self, mixture: Mixture, vocabulary: Vocabulary, records: Callable[[str], Sequence[Origin]]) -> None:
        """`records` gives the origins of the examples of a supervised set, by its fingerprint."""
        self._mixture, self._records, self._readers = mixture, records, dict[int, _WatchedReader]()
        for index, source in enumerate(mixture.sources):
            if isinstance(source, LaneSource):
                self._readers[index] = _WatchedReader(source.lanes.corpus, vocabulary.ordinary[-2:].tolist())
                source.lanes.read_with(self._readers[index])

    def origins(self, row: int, after: int, state: NDArray[np.int64]) -> list[Origin | None]:
        """Of this row of the batch that follows `after`, as they were read. `state` is the row's before that batch.

        None stands for documents whose shards keep no origins.
        """

        def make() -> tuple[int, Example]:
            batch = next(self._mixture.batches(range(row, row + 1), after, state[None]))
            return self._mixture.source_of(batch.components[0]), batch.examples[0]

        for each in self._readers.values():
            each.ranges.clear()
        index, example = make()
        if isinstance(source := self._mixture.sources[index], ExampleSource):
            (cursor,) = source_cursors([state.tolist()])[index]
            return [self._records(source.fingerprint)[source.next_of(LanePosition(row, cursor, 0))[1]]]
        reader, fields, held = self._readers[index], astuple(example), dict[Origin | None, None]()
        for first, end, origin in [piece for bounds in reader.ranges for piece in reader.corpus.origins(*bounds)]:
            reader.replaced = first, end
            if origin not in held and not _is_same(fields, astuple(make()[1])):
                held[origin] = None
        reader.replaced = None
        return list(held)


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, tuple):
        return all(map(_is_same, first, second))
    return np.array_equal(first, second)
