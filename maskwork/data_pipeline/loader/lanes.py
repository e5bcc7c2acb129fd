"""Lanes: streams of a corpus's text, one for each row of the global batch."""

from abc import ABC, abstractmethod
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from maskwork.data_pipeline.block_reader import BlockReader
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.keyed_random import uniform
from maskwork.data_pipeline.ranges import Located, Ranges
from maskwork.objectives.base import Window
from maskwork.rows.packing import CHAT, DOCUMENT, REPLY, Text

_WINDOWS_AHEAD = 8
"""A remote lane's next block is fetched when the lane has only this many windows left in its present one."""
_MOST_READS_FOR_A_ROW = 256
"""Where chats have no reply within a row's length, the search for one stops after so many rows' worth of text."""


class _Segment(NamedTuple):
    """Offsets `start` to `stop` of the corpus: what a lane reads, without a jump, from cursor `first` on."""

    first: int
    start: int
    stop: int
    backward: bool

    @property
    def end(self) -> int:
        """The cursor just past it."""
        return self.first + self.stop - self.start

    def offset_of(self, cursor: int, count: int = 1) -> int:
        """The lowest offset of the `count` tokens that are read from this cursor on."""
        passed = cursor - self.first
        return self.stop - passed - count if self.backward else self.start + passed


class Lanes(ABC):
    """Cuts windows from lanes. A lane's cursor is the number of tokens that it has passed."""

    def __init__(self, corpus: Corpus, text: Ranges) -> None:
        """`text` is all that the lanes read, in the order of the corpus."""
        self.corpus, self.text, self._reader = corpus, text, BlockReader(corpus)
        self._latest: dict[tuple[int, bool], _Segment] = {}
        """By lane and direction."""

    @abstractmethod
    def locate(self, lane: int, cursor: int, backward: bool) -> Located:
        """The offset in the corpus of the token at this cursor, and how far the lane's text runs on around it."""

    def read_with(self, reader: BlockReader) -> None:
        self._reader.release()
        self._reader = reader

    def close(self) -> None:
        self._reader.close()

    def release(self) -> None:
        self._latest = {}
        self._reader.release()

    def window(
        self,
        lane: int,
        cursor: int,
        size: int,
        backward: bool,
        history: int,
        row: int = 0,
        quantile: float = 0.5,
        until_chat: bool = False,
    ) -> Window:
        """The lane's next `size` tokens from this cursor. `row` and `quantile` are the window's.

        With `until_chat` it ends early, at the first token of a chat.
        """
        opening = self._segment(lane, cursor, backward)
        at, ranges = cursor, []
        while at < cursor + size:
            segment = self._segment(lane, at, backward)
            count = min(cursor + size, segment.end) - at
            start = segment.offset_of(at, count)
            ranges.append((start, start + count))
            at += count
        text, ends = self._reader.read(ranges[::-1] if backward else ranges, (lane, backward), until_chat)
        if until_chat and (in_chats := np.flatnonzero(text.starts & CHAT)).size:
            text, ends = text.cut(0, in_chats[0] + 1), False
        if self.corpus.storage.remote:
            self._read_next_block(lane, at - 1, _WINDOWS_AHEAD * size, backward)
        history = min(history, cursor - opening.first)
        elsewhere = partial(self._elsewhere, lane, opening.offset_of(cursor), size, backward, history)
        return Window(text.tokens, text.starts, ends, history, backward, row, quantile, elsewhere=elsewhere)

    def chats(self, lane: int, cursor: int, length: int, stop: float) -> tuple[list[Text], int]:
        """The lane's next chats that fit `length` tokens, up to plain text or the cursor `stop`; and the new cursor.

        A chat belongs whole to the lane that has its first token, wherever that lane's text ends. One that is longer
        than a row loses its end, and is passed over if that leaves it no reply.
        """
        chats, room = list[Text](), length
        for _ in range(_MOST_READS_FOR_A_ROW):
            if cursor >= stop:
                break
            segment = self._segment(lane, cursor, False)
            offset, own = segment.offset_of(cursor), int(min(segment.end, stop)) - cursor
            reach = min(offset + length, self.corpus.manifest.tokens)
            text, ends = self._reader.read([(offset, reach)], (lane, False), chats=True)
            if self.corpus.storage.remote:
                self._read_next_block(lane, cursor, _WINDOWS_AHEAD * length, False)
            firsts = np.flatnonzero(text.starts[1:] & DOCUMENT) + 1
            for start, end in pairwise((0, *firsts.tolist(), len(text))):
                if start >= own or (start and end == len(text) and not ends):
                    break
                chat = text.cut(start, end)
                is_wanted = chat.starts[0] & DOCUMENT and (chat.starts[1:] & REPLY).any()
                if not chat.starts[0] & CHAT or (is_wanted and len(chat) > room):
                    return chats, cursor
                if is_wanted:
                    chats.append(chat)
                    room -= len(chat)
                cursor += min(end, own) - start
        return chats, cursor

    def read_ahead(self, lane: int, cursor: int, backward: bool) -> None:
        """Begin to fetch the block at this cursor, if the corpus is remote."""
        if self.corpus.storage.remote:
            self._reader.fetch_ahead(self._segment(lane, cursor, backward).offset_of(cursor), (lane, backward))

    def _read_next_block(self, lane: int, cursor: int, distance: int, backward: bool) -> None:
        """Read ahead, if the lane leaves this cursor's block within so many tokens."""
        segment = self._segment(lane, cursor, backward)
        offset = segment.offset_of(cursor)
        _, start, stop = self.corpus.block_at(offset)
        leaves = min(segment.end, cursor + (offset + 1 - start if backward else stop - offset))
        if leaves - cursor <= distance:
            self._reader.fetch_ahead(self.locate(lane, leaves, backward).offset, (lane, backward))

    def _segment(self, lane: int, cursor: int, backward: bool) -> _Segment:
        segment = self._latest.get((lane, backward))
        if not (segment and segment.first <= cursor < segment.end):
            offset, before, onward = self.locate(lane, cursor, backward)
            first = cursor - (onward - 1 if backward else before)
            segment = self._latest[lane, backward] = _Segment(first, offset - before, offset + onward, backward)
        return segment

    def _elsewhere(
        self, lane: int, offset: int, size: int, backward: bool, history: int, length: int, remembered: int, draw: float
    ) -> Text | None:
        """`Window.elsewhere`, for the window of `size` tokens that is read from this offset on.

        While a lane is in one block it draws from one region of a block's size, so that few further blocks are read.
        """
        total, region, behind = len(self.text), self.corpus.manifest.block_tokens, min(history, remembered)
        # It keeps one token away from all that the model sees, or it could be the true continuation.
        free = total - (behind + size) - length - 1
        if free < 1:
            return None
        after_seen = self.text.index_of(offset) + (behind + 1 if backward else size) + 1
        wanted = int(uniform("elsewhere", lane, offset // region) * total + draw * region)
        first = (after_seen + (wanted - after_seen) % total % free) % total
        return self._reader.read(self.text.around(first, length).tolist(), (lane, "elsewhere"))[0]
