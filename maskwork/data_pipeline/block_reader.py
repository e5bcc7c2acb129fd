"""Reading any ranges of a corpus as one text, whichever blocks they lie in."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from itertools import pairwise

import numpy as np

from maskwork.data_pipeline.caches import MemoryCache
from maskwork.data_pipeline.corpus import Corpus
from maskwork.rows.packing import BREAK, CHAT, DOCUMENT, SENTENCE, WORD, Text

_SMALL_CORPUS_BYTES = 16 << 20
"""Such a corpus has small blocks, which cost more to parse than to keep. Its lanes share them all."""


class BlockReader:
    """Keeps each lane's latest blocks in a cache that all sources share. One that is dropped is read again."""

    def __init__(self, corpus: Corpus) -> None:
        self.corpus = corpus
        # Windows may overlap across a block's end, and a remote lane's next block is fetched ahead.
        self._blocks_per_lane = 3 if corpus.storage.remote else 2
        self._keeps_all = corpus.blocks * corpus.block_bytes <= _SMALL_CORPUS_BYTES
        self._latest: dict[Hashable, dict[int, None]] = {}
        """By lane, the numbers of its blocks, from the one used longest ago."""

    @property
    def _held(self) -> MemoryCache:
        return self.corpus.caches.blocks

    def close(self) -> None:
        if self.corpus.storage.remote:
            self.corpus.storage.abandoned.set()
            self.corpus.caches.fetcher.shutdown(wait=False, cancel_futures=True)

    def release(self) -> None:
        """Let go of the blocks that are held for the next windows."""
        latest, self._latest = self._latest, {}
        for lane, numbers in list(latest.items()):
            for number in list(numbers):
                self._held.drop((self, lane, number))

    def read(self, ranges: Sequence[Sequence[int]], lane: Hashable = None, chats: bool = False) -> tuple[Text, bool]:
        """The text, and whether a document ends with it. Only with `chats` do its tokens keep their `CHAT` bits.

        A jump opens a document. Unless it leads from one's real end to another's real start, it is a `BREAK`.
        """
        texts = [self._read_range(start, stop, lane) for start, stop in ranges]
        if self.corpus.manifest.chats and not chats:
            texts = [(Text(text.tokens, text.starts & ~np.uint8(CHAT)), ends) for text, ends in texts]
        if len(texts) == 1:
            return texts[0][0].widened(), texts[0][1]
        whole, at = Text.joined([text for text, _ in texts]), 0
        for ((before, ended), (after, _)), (left, right) in zip(pairwise(texts), pairwise(ranges), strict=True):
            at += len(before)
            if left[1] != right[0] and not (ended and after.starts[0] & DOCUMENT):
                whole.starts[at] |= WORD | SENTENCE | DOCUMENT | BREAK
        return whole.widened(), texts[-1][1]

    def fetch_ahead(self, offset: int, lane: Hashable) -> None:
        """Begin to fetch the block with this token, unless the lane has it."""
        (number, *_), lane = self.corpus.block_at(offset), None if self._keeps_all else lane
        if self._held.get((self, lane, number)) is None:
            self._keep(lane, number, self.corpus.caches.fetcher.submit(self.corpus.block, number))

    def _read_range(self, start: int, stop: int, lane: Hashable) -> tuple[Text, bool]:
        """One token more is looked at, which tells whether a document ends here."""
        parts, at, is_last = [], start, stop == self.corpus.manifest.tokens
        while at < stop + (not is_last):
            number, first, end = self.corpus.block_at(at)
            parts.append(self._block(number, lane).cut(at - first, stop + 1 - first))
            at = end
        text = parts[0] if len(parts) == 1 else Text.joined(parts)
        return text.cut(0, stop - start), is_last or bool(text.starts[-1] & np.uint8(DOCUMENT))

    def _block(self, number: int, lane: Hashable) -> Text:
        lane = None if self._keeps_all else lane
        held: Text | Future[Text] | None = self._held.get((self, lane, number))
        if isinstance(held, Text) and (self._keeps_all or next(reversed(self._latest.get(lane, {})), None) == number):
            return held
        block = self.corpus.block(number) if held is None else held.result() if isinstance(held, Future) else held
        self._keep(lane, number, block)
        return block

    def _keep(self, lane: Hashable, number: int, block: Text | Future[Text]) -> None:
        numbers = self._latest.setdefault(lane, {})
        numbers[number] = numbers.pop(number, None)
        if len(numbers) > self._blocks_per_lane and not self._keeps_all:
            del numbers[oldest := next(iter(numbers))]
            self._held.drop((self, lane, oldest))
        # However many rows a rank makes, the blocks of one batch fit.
        self._held.least_entries = max(self._held.least_entries, self._blocks_per_lane * len(self._latest))
        self._held.put((self, lane, number), block, self.corpus.block_bytes)
