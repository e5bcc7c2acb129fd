"""An epoch is a shuffle of the corpus's blocks, cut by token offset into equal, contiguous lanes."""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.keyed_random import Shuffle
from maskwork.objectives.base import BREAK, DOCUMENT, SENTENCE, WORD, Text, Window


class Split:
    """The blocks for training, or those held out: one in the middle of each of `valid_blocks` equal runs."""

    def __init__(self, corpus: Corpus, held_out: bool, everything: bool = False) -> None:
        """With `everything`, all blocks count as held out."""
        self.corpus, self.held_out, self.block_tokens = corpus, held_out, corpus.manifest.block_tokens
        self._valid = corpus.blocks if everything else corpus.manifest.valid_blocks
        self._run = corpus.blocks // self._valid
        self._middle = (self._run - 1) // 2
        self.blocks = self._valid if held_out else corpus.blocks - self._valid
        # Only a shard's last block can be short.
        lasts, missing = corpus.first_blocks[1:] - 1, -corpus.shard_tokens % self.block_tokens
        valid_before = np.clip(-(-(lasts - self._middle) // self._run), 0, self._valid)
        is_valid = (lasts % self._run == self._middle) & (valid_before < self._valid)
        short = (is_valid == held_out) & (missing > 0)
        self.short = (valid_before if held_out else lasts - valid_before)[short]
        self.missing = missing[short]
        self.tokens = self.blocks * self.block_tokens - int(self.missing.sum())

    def block_number(self, index: int) -> int:
        if self.held_out:
            return index * self._run + self._middle
        return index + (min(self._valid, (index - self._middle) // (self._run - 1) + 1) if index >= self._middle else 0)


class Epoch:
    def __init__(self, split: Split, *key: object) -> None:
        self.split = split
        self.order = Shuffle(split.blocks, *key)
        positions = self.order.positions_of(split.short)
        by_position = positions.argsort()
        self._missing_through: NDArray[np.int64] = np.cumsum(split.missing[by_position])
        self._short_ends = (positions[by_position] + 1) * split.block_tokens - self._missing_through

    def locate(self, offset: int) -> tuple[int, int]:
        """The block that holds the epoch's token at this offset, and its index there."""
        passed = int(self._short_ends.searchsorted(offset, "right"))
        position, index = divmod(
            offset + (int(self._missing_through[passed - 1]) if passed else 0), self.split.block_tokens
        )
        return self.split.block_number(self.order[position]), index


class _Stretch(NamedTuple):
    """Tokens `start` to `stop` of a block: what a lane reads, in one piece, from cursor `first` on."""

    first: int
    block: Text
    start: int
    stop: int

    @property
    def end(self) -> int:
        return self.first + self.stop - self.start


class Lanes:
    """A lane goes on from epoch to epoch without end. Its cursor is the number of tokens that it has passed."""

    def __init__(self, split: Split, count: int, *key: object) -> None:
        self.split, self.count, self.length = split, count, split.tokens // count
        self._epoch = functools.lru_cache(4)(lambda number: Epoch(split, *key, number))
        self._latest: dict[tuple[int, bool], _Stretch] = {}
        self._ahead: dict[tuple[int, bool], tuple[int, Future[Text]]] = {}
        self._pool = ThreadPoolExecutor(16, "blocks") if split.corpus.storage.remote else None

    def close(self) -> None:
        if self._pool:
            self.split.corpus.storage.abandoned.set()
            self._pool.shutdown(wait=False, cancel_futures=True)

    def window(self, lane: int, cursor: int, size: int, backward: bool, history: int) -> Window:
        opening = self._latest.get((lane, backward))
        if not (opening and opening.first <= cursor < opening.end):
            opening = self._latest[lane, backward] = self._stretch(lane, cursor, backward)
            self._read_ahead(lane, opening.end, backward)
        stretch, at, parts = opening, cursor, []
        while True:
            skip = at - stretch.first
            count = min(cursor + size, stretch.end) - at
            start = stretch.stop - skip - count if backward else stretch.start + skip
            parts.append(stretch.block.cut(start, start + count))
            if (at := at + count) == cursor + size:
                break
            stretch = self._stretch(lane, at, backward)
        text = parts[0] if len(parts) == 1 else _joined(parts[::-1] if backward else parts)
        passed = cursor - opening.first
        offset = opening.stop - passed - size if backward else opening.start + passed
        return Window(text.tokens, text.starts, opening.block, offset, min(history, passed), backward)

    def start(self, lane: int, cursor: int, backward: bool) -> None:
        """Begin to fetch a lane's first block, so that remote lanes do not start one after another."""
        self._read_ahead(lane, cursor, backward)

    def _locate(self, lane: int, cursor: int, backward: bool) -> tuple[int, int, int]:
        epoch, passed = divmod(cursor, self.length)
        in_lane = self.length - 1 - passed if backward else passed
        return *self._epoch(epoch).locate(lane * self.length + in_lane), in_lane

    def _stretch(self, lane: int, cursor: int, backward: bool) -> _Stretch:
        number, index, in_lane = self._locate(lane, cursor, backward)
        expected, coming = self._ahead.get((lane, backward), (None, None))
        block = coming.result() if coming and expected == number else self.split.corpus.block(number)
        start = max(0, index - in_lane)
        stop = min(len(block), index + self.length - in_lane)
        return _Stretch(cursor - (stop - 1 - index if backward else index - start), block, start, stop)

    def _read_ahead(self, lane: int, cursor: int, backward: bool) -> None:
        if self._pool:
            number = self._locate(lane, cursor, backward)[0]
            self._ahead[lane, backward] = number, self._pool.submit(self.split.corpus.block, number)


def _joined(parts: list[Text]) -> Text:
    starts = np.concatenate([part.starts for part in parts])
    starts[np.cumsum([len(part) for part in parts[:-1]])] = WORD | SENTENCE | DOCUMENT | BREAK
    return Text(np.concatenate([part.tokens for part in parts]), starts)
