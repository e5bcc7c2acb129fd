"""An epoch is a shuffle of the corpus's blocks, cut by token offset into equal, contiguous lanes."""

import functools
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskwork.data_pipeline.keyed_random import Shuffle
from maskwork.data_pipeline.loader.places import Deal, Place, Ranges
from maskwork.data_pipeline.split import Split
from maskwork.objectives.base import BREAK, DOCUMENT, SENTENCE, WORD, Text, Window

_WINDOWS_AHEAD = 8
"""A remote lane's next block is fetched when the lane has only this many windows left in its present one."""


class Epoch:
    """One shuffle of a split's blocks, read as a single sequence of tokens.

    If all blocks were full, token `offset` would lie in the block at position `offset // block_tokens`. The few short
    ones are made up for by adding to the offset the tokens that are missing before it.
    """

    def __init__(self, split: Split, *key: object) -> None:
        self.split = split
        self.order = Shuffle(split.blocks, *key)
        positions = self.order.positions_of(split.short)
        in_order = positions.argsort()
        self._missing: NDArray[np.int64] = np.concatenate(([0], np.cumsum(split.missing[in_order])))
        """Entry n is the number of tokens that the epoch's first n short blocks lack."""
        self._short_ends = (positions[in_order] + 1) * split.block_tokens - self._missing[1:]
        """The offset at which each short block ends."""

    def locate(self, offset: int) -> tuple[int, int]:
        """The block that holds the epoch's token at this offset, and its index there."""
        short_blocks_passed = self._short_ends.searchsorted(offset, "right")
        position, index = divmod(offset + int(self._missing[short_blocks_passed]), self.split.block_tokens)
        return self.split.block_number(self.order[position]), index


class _Stretch(NamedTuple):
    """Tokens `start` to `stop` of a block: what a lane reads, in one piece, from cursor `first` on."""

    first: int
    block: Text
    start: int
    stop: int

    @property
    def end(self) -> int:
        """The cursor just past it."""
        return self.first + self.stop - self.start

    def index_of(self, cursor: int, count: int, backward: bool) -> int:
        """The lowest index in the block of the `count` tokens that are read from this cursor on."""
        passed = cursor - self.first
        return self.stop - passed - count if backward else self.start + passed


class _Fetch(NamedTuple):
    """A block that is on its way from a remote store."""

    number: int
    block: Future[Text]


class Lanes:
    """A split's tokens as `count` streams of equal length, one for each row of the global batch.

    A lane goes on from epoch to epoch without end. Its cursor is the number of tokens that it has passed. A lane that
    is read backwards starts each epoch at its last token. Lanes that take over from others first read their share of
    what those left unread.

    A lane's block waits for its next window in a cache that all sources share. If it is dropped, it is read again.
    """

    def __init__(self, split: Split, count: int, *key: object) -> None:
        self.split, self.count, self.length = split, count, split.tokens // count
        self.deal = Deal()
        self._epoch = functools.lru_cache(4)(lambda number: Epoch(split, *key, number))
        self._held = split.corpus.caches.blocks
        """Under a lane's key and "latest", the stretch in which its last window began. Under "ahead", a `_Fetch`."""
        self._keys: dict[tuple[int, bool], object] = {}
        """By lane and direction."""

    def close(self) -> None:
        if self.split.corpus.storage.remote:
            self.split.corpus.storage.abandoned.set()
            self.split.corpus.caches.fetcher.shutdown(wait=False, cancel_futures=True)

    def release(self) -> None:
        """Let go of the blocks that are held for the next windows."""
        keys, self._keys = self._keys, {}
        for key in list(keys.values()):
            self._held.drop((key, "latest"))
            self._held.drop((key, "ahead"))

    def go_on_from(self, place: Place) -> None:
        """Take over all that the lanes of this place have not read, however many they were."""
        self.deal = _unread(place, self.split.tokens) if place.cursors else place.deal
        self.release()

    def window(self, lane: int, cursor: int, size: int, backward: bool, history: int) -> Window:
        """The lane's next `size` tokens from this cursor. They may run on through further blocks."""
        if not (opening := self._latest(lane, cursor, backward)):
            opening = self._stretch(lane, cursor, backward)
            self._held.put((self._key(lane, backward), "latest"), opening, self.split.corpus.block_bytes)
            self._held.drop((self._key(lane, backward), "ahead"))
        if cursor + _WINDOWS_AHEAD * size > opening.end:
            self.read_ahead(lane, opening.end, backward)
        stretch, at, parts = opening, cursor, []
        while at < cursor + size:
            if at == stretch.end:
                stretch = self._stretch(lane, at, backward)
            count = min(cursor + size, stretch.end) - at
            start = stretch.index_of(at, count, backward)
            parts.append(stretch.block.cut(start, start + count))
            at += count
        text = _join_with_breaks(parts[::-1] if backward else parts).widened()
        history = min(history, cursor - opening.first)
        offset = opening.index_of(cursor, size, backward)
        return Window(text.tokens, text.starts, opening.block, offset, history, backward)

    def read_ahead(self, lane: int, cursor: int, backward: bool) -> None:
        """Begin to fetch the block at this cursor, if the corpus is remote and the lane lacks it."""
        corpus = self.split.corpus
        if corpus.storage.remote and not self._latest(lane, cursor, backward):
            number, *_ = self._locate(lane, cursor, backward)
            if not self._fetch_of(number, lane, backward):
                fetch = _Fetch(number, corpus.caches.fetcher.submit(corpus.block, number))
                self._held.put((self._key(lane, backward), "ahead"), fetch, corpus.block_bytes)

    def _key(self, lane: int, backward: bool) -> object:
        if (key := self._keys.get((lane, backward))) is None:
            key = self._keys[lane, backward] = object()
            # However many rows a rank makes, the blocks of one batch fit.
            self._held.least_entries = max(self._held.least_entries, 2 * len(self._keys))
        return key

    def _latest(self, lane: int, cursor: int, backward: bool) -> _Stretch | None:
        """The stretch that the lane holds, if this cursor lies in it."""
        stretch: _Stretch | None = self._held.get((self._key(lane, backward), "latest"))
        return stretch if stretch and stretch.first <= cursor < stretch.end else None

    def _fetch_of(self, number: int, lane: int, backward: bool) -> Future[Text] | None:
        fetch: _Fetch | None = self._held.get((self._key(lane, backward), "ahead"))
        return fetch.block if fetch and fetch.number == number else None

    def _locate(self, lane: int, cursor: int, backward: bool) -> tuple[int, int, int, int]:
        """For the token at this cursor: its block, its index there, and the lane's tokens before and from it."""
        first, stop = _share(self.deal.left, lane, self.count)
        if cursor < stop - first:
            index = stop - 1 - cursor if backward else first + cursor
            offset, before, onward = self.deal.left.locate(index)
            before, onward = min(before, index - first), min(onward, stop - index)
        else:
            epochs, passed = divmod(cursor - (stop - first), self.length)
            before = self.length - 1 - passed if backward else passed
            onward = self.length - before
            offset = self.deal.start + epochs * self.split.tokens + lane * self.length + before
        epoch, offset = divmod(offset, self.split.tokens)
        return *self._epoch(epoch).locate(offset), before, onward

    def _stretch(self, lane: int, cursor: int, backward: bool) -> _Stretch:
        number, index, before, onward = self._locate(lane, cursor, backward)
        fetch = self._fetch_of(number, lane, backward)
        block = fetch.result() if fetch else self.split.corpus.block(number)
        # The lane may begin or end within the block.
        start, stop = max(0, index - before), min(len(block), index + onward)
        already_read = stop - 1 - index if backward else index - start
        return _Stretch(cursor - already_read, block, start, stop)


def _share(left: Ranges, lane: int, lanes: int) -> tuple[int, int]:
    """A lane's part of what was left over: its first index, and the one after its last."""
    return len(left) * lane // lanes, len(left) * (lane + 1) // lanes


def _unread(place: Place, tokens: int) -> Deal:
    """What lanes that have ended leave of their deal, and of each epoch that one of them had begun."""
    deal, lanes = place.deal, len(place.cursors)
    length = tokens // lanes
    shares = [_share(deal.left, lane, lanes) for lane in range(lanes)]
    beyond_share = [
        max(0, cursor - (stop - first)) for cursor, (first, stop) in zip(place.cursors, shares, strict=True)
    ]
    epochs = -(-max(beyond_share) // length)
    unread: list[list[int]] = []
    for lane, (first, stop) in enumerate(shares):
        cursor, backward = place.cursors[lane], place.backward[lane]
        unread += deal.left.between(*((first, stop - cursor) if backward else (first + cursor, stop))).tolist()
        for epoch in range(beyond_share[lane] // length, epochs):
            start, read = deal.start + epoch * tokens + lane * length, max(0, beyond_share[lane] - epoch * length)
            unread.append([start, start + length - read] if backward else [start + read, start + length])
    return Deal(deal.number + 1, deal.start + epochs * tokens, Ranges(unread))


def _join_with_breaks(parts: list[Text]) -> Text:
    if len(parts) == 1:
        return parts[0]
    text = Text.joined(parts)
    text.starts[np.cumsum([len(part) for part in parts[:-1]])] = WORD | SENTENCE | DOCUMENT | BREAK
    return text
