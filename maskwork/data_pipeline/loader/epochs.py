"""The lanes of training. An epoch is a shuffle of spans of whole documents, cut into lanes of equal length."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.keyed_random import Shuffle, uniform
from maskwork.data_pipeline.loader.lanes import Lanes
from maskwork.data_pipeline.loader.positions import DataPosition, Deal
from maskwork.data_pipeline.ranges import Located, Ranges
from maskwork.data_pipeline.split import Split


def shuffled(split: Split, *key: object) -> Ranges:
    """An epoch. It begins at a random token, so that even a corpus of one document gives other rows each time."""
    spans = Ranges(split.spans[Shuffle(len(split.spans), *key).whole()])
    return Ranges(spans.around(int(uniform(*key) * len(spans)), len(spans)))


class EpochLanes(Lanes):
    """A lane continues from epoch to epoch without end. One that is read backwards starts each at its last token.

    Lanes that take over from others first read their share of what those left unread.
    """

    def __init__(self, corpus: Corpus, split: Split, count: int, *key: object) -> None:
        super().__init__(corpus, split.training)
        self.count, self.length, self.deal, self._key = count, len(self.text) // count, Deal(), key
        self._split = split
        self.epoch = functools.lru_cache(4)(lambda number: shuffled(split, *key, number))

    def resume_from(self, position: DataPosition) -> None:
        """Take over all that the lanes of this position have not read, however many they were."""
        self.deal = _unread(position, len(self.text)) if position.cursors else position.deal
        if position.in_blocks:
            self.deal = _in_document_order(self.deal, self.corpus, self.text, self.epoch, self._key)
        self.release()

    def carried_over(self, position: DataPosition, earlier: Corpus) -> Deal:
        """From a position in the corpus as it was before some appends: the same unread text, and all the new.

        The new text joins the last epoch that had begun. The key ends in the corpus's fingerprint.
        """
        spans, before = self._split.spans, earlier.manifest.tokens
        split = replace(self._split, spans=spans[spans[:, 0] < before])
        old = EpochLanes(earlier, split, self.count, *self._key[:-1], earlier.fingerprint)
        old.resume_from(position)
        deal, tokens = old.deal, len(old.text)
        epochs, unread = deal.start // tokens, [np.empty((0, 2), np.int64)]
        for number in range(
            min(int(deal.left.bounds[:, 0].min(initial=deal.start)) // tokens, max(0, epochs - 1)), epochs
        ):
            of_epoch = np.clip(deal.left.bounds - number * tokens, 0, tokens).tolist()
            text = [old.epoch(number).between(*bounds) for bounds in of_epoch]
            text += [spans[spans[:, 0] >= before]] * (number == epochs - 1)
            unread.append(number * len(self.text) + self.epoch(number).indices_of(Ranges.rising(np.concatenate(text))))
        return Deal(deal.number, epochs * len(self.text), Ranges.rising(np.concatenate(unread)))

    def locate(self, lane: int, cursor: int, backward: bool) -> Located:
        first, stop = _share(self.deal.left, lane, self.count)
        if cursor < stop - first:
            index = stop - 1 - cursor if backward else first + cursor
            offset, before, onward = self.deal.left.locate(index).within(index - first, stop - index)
        else:
            epochs, passed = divmod(cursor - (stop - first), self.length)
            before = self.length - 1 - passed if backward else passed
            onward = self.length - before
            offset = self.deal.start + epochs * len(self.text) + lane * self.length + before
        epoch, offset = divmod(offset, len(self.text))
        return self.epoch(epoch).locate(offset).within(before, onward)


def _share(left: Ranges, lane: int, lanes: int) -> tuple[int, int]:
    """A lane's part of what was left over: its first index, and the one after its last."""
    return len(left) * lane // lanes, len(left) * (lane + 1) // lanes


def _unread(position: DataPosition, tokens: int) -> Deal:
    """What lanes that have ended leave of their deal, and of each epoch that one of them had begun."""
    deal, lanes = position.deal, len(position.cursors)
    length = tokens // lanes
    shares = [_share(deal.left, lane, lanes) for lane in range(lanes)]
    beyond_share = [
        max(0, cursor - (stop - first)) for cursor, (first, stop) in zip(position.cursors, shares, strict=True)
    ]
    epochs = -(-max(beyond_share) // length)
    unread: list[list[int]] = []
    for lane, (first, stop) in enumerate(shares):
        cursor, backward = position.cursors[lane], position.backward[lane]
        unread += deal.left.between(*((first, stop - cursor) if backward else (first + cursor, stop))).tolist()
        for epoch in range(beyond_share[lane] // length, epochs):
            start, read = deal.start + epoch * tokens + lane * length, max(0, beyond_share[lane] - epoch * length)
            unread.append([start, start + length - read] if backward else [start + read, start + length])
    return Deal(deal.number + 1, deal.start + epochs * tokens, Ranges.rising(unread))


def _in_document_order(
    deal: Deal, corpus: Corpus, training: Ranges, epoch: Callable[[int], Ranges], key: Sequence[object]
) -> Deal:
    """The deal of a checkpoint of format 1 or 2, whose epochs were shuffles of blocks, as offsets in today's epochs.

    It holds the same unread tokens. Neighbouring blocks of a document thus come together.
    """
    blocks, tokens = corpus.block_bounds(), len(training)
    blocks = blocks[training.holds(blocks[:, 0])]
    unread = [np.empty((0, 2), np.int64)]
    for number in range(int(deal.left.bounds[:, 0].min(initial=deal.start)) // tokens, deal.start // tokens):
        as_it_was = Ranges(blocks[Shuffle(len(blocks), *key, number).whole()])
        of_epoch = np.clip(deal.left.bounds - number * tokens, 0, tokens).tolist()
        text = Ranges.rising(np.concatenate([as_it_was.between(*bounds) for bounds in of_epoch]))
        unread.append(number * tokens + epoch(number).indices_of(text))
    return replace(deal, left=Ranges.rising(np.concatenate(unread)))
