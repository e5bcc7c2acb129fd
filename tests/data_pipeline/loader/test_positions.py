"""Lanes that are cut anew take over exactly what is unread."""

from collections import Counter

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from maskwork.data_pipeline.loader.epochs import EpochLanes
from maskwork.data_pipeline.loader.positions import DataPosition
from maskwork.data_pipeline.loader.sources import ExampleSource, LanePosition
from maskwork.data_pipeline.split import split_by_content
from maskwork.rows.packing import DOCUMENT
from tests.data_pipeline.support import numbered_corpus, offsets_in

# Rows, tokens in a row, steps, and whether odd rows read backwards.
PHASES = st.lists(st.tuples(st.integers(1, 9), st.integers(1, 12), st.integers(0, 12), st.booleans()), max_size=5)


def stored(position):
    return DataPosition.from_stored(position.origin, position.stored())


@settings(max_examples=150)
@given(st.lists(st.integers(20, 300), min_size=1, max_size=4), st.integers(1, 20), PHASES, st.integers(0, 99))
def test_any_series_of_batches_and_lengths_reads_each_token_once_an_epoch(lengths, block_tokens, phases, seed):
    corpus, rng = numbered_corpus(lengths, block_tokens, 150, valid_share=0.1), np.random.default_rng(seed)
    split = split_by_content(corpus)
    tokens = len(split.training)
    position, read = DataPosition("corpus"), Counter()
    for rows, length, steps, both_ways in phases:
        lanes, backward = (
            EpochLanes(corpus, split, rows, seed),
            tuple(both_ways and row % 2 == 1 for row in range(rows)),
        )
        lanes.resume_from(stored(position))
        # In a mixture, each row draws a source more or less often than the next.
        cursors = tuple(length * int(rng.integers(0, steps + 1)) for _ in range(rows))
        for row, end in enumerate(cursors):
            for cursor in range(0, end, length):
                window = lanes.window(row, cursor, length, backward[row], 0)
                assert (window.starts[1:] & DOCUMENT)[np.diff(window.tokens) != 1].all()
                read.update(window.tokens.tolist())
        position = DataPosition("corpus", lanes.deal, cursors, backward)

    # One last lane reads to the end of every epoch that has been begun.
    lane = EpochLanes(corpus, split, 1, seed)
    lane.resume_from(stored(position))
    if left := len(lane.deal.left):
        read.update(lane.window(0, 0, left, False, 0).tokens.tolist())
    epochs, most_rows = lane.deal.start // tokens, max((rows for rows, *_ in phases), default=1)

    # Only an epoch's last few tokens, which equal lanes cannot share, may be missing. No phase loses any.
    def last_tokens(epoch):
        return offsets_in(lane.epoch(epoch).between(tokens - most_rows + 1, tokens))

    may_lack = Counter(token for epoch in range(epochs) for token in last_tokens(epoch))
    every = offsets_in(split.spans)
    assert set(read) <= set(every)
    assert all(epochs - may_lack[token] <= read[token] <= epochs for token in every)


@given(st.integers(1, 60), PHASES, st.integers(0, 99))
def test_examples_are_neither_lost_nor_repeated(count, phases, seed):
    def source(rows):
        return ExampleSource("set", "", lambda index, rng: index, range(count), rows, seed, held_out=False)

    position, read, rng = DataPosition("set"), Counter(), np.random.default_rng(seed)
    for rows, _, steps, _ in phases:
        examples = source(rows)
        deal, cursors = examples.resume_from(stored(position)), tuple(rng.integers(0, steps + 1, rows).tolist())
        lanes = (LanePosition(row, cursor, 0) for row, end in enumerate(cursors) for cursor in range(end))
        read.update(examples.read(lane, 0, rng)[0] for lane in lanes)
        position = DataPosition("set", deal, cursors, (False,) * rows)
    last = source(1)
    deal = last.resume_from(stored(position))
    read.update(
        last.read(LanePosition(0, cursor, 0), 0, rng)[0] for cursor in range(len(deal.left) + -deal.start % count)
    )
    assert [read[index] for index in range(count)] == [-(-deal.start // count)] * count
