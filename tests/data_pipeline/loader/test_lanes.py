from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from maskwork.config import read_settings
from maskwork.data_pipeline import block_reader, caches
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.keyed_random import Shuffle
from maskwork.data_pipeline.loader.epochs import EpochLanes
from maskwork.data_pipeline.loader.mixture import mixing_rates
from maskwork.data_pipeline.split import split_by_content, stored_split
from maskwork.rows.packing import BREAK, DOCUMENT
from tests.data_pipeline.support import numbered_corpus, offsets_in
from tests.recipes import prepared


@given(st.integers(1, 3000), st.integers())
def test_a_shuffle_is_a_permutation_with_an_inverse(size, seed):
    shuffle = Shuffle(size, seed)
    assert shuffle.positions_of(np.array([shuffle[index] for index in range(size)])).tolist() == list(range(size))
    assert shuffle.whole().tolist() == [shuffle[index] for index in range(size)]


@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=7),
    st.integers(1, 20),
    st.integers(20, 500),
    st.integers(1, 9),
    st.integers(1, 30),
    st.integers(0, 99),
)
def test_an_epochs_lanes_cover_every_token_once_and_cut_no_document(
    lengths, block_tokens, shard_tokens, rows, size, seed
):
    assume(sum(lengths) > 60)
    corpus = numbered_corpus(lengths, block_tokens, shard_tokens, valid_share=0.1)
    split, firsts = split_by_content(corpus), {0, *np.cumsum(lengths)}
    held_out, lanes = set(offsets_in(split.held_out.bounds)), EpochLanes(corpus, split, rows, seed)
    assert len(held_out) + len(split.training) == sum(lengths)
    epochs = [[], []]
    for row in range(rows):
        backward = row % 2 == 1
        windows = [lanes.window(row, cursor, size, backward, cursor) for cursor in range(0, 2 * lanes.length, size)]
        read = np.concatenate([window.tokens[:: -1 if backward else 1] for window in windows])
        epochs[0] += read[: lanes.length].tolist()
        epochs[1] += read[lanes.length : 2 * lanes.length].tolist()
        # Within an epoch, a lane leaves a document only at its end, or where a part of it is held out.
        first_epoch = read[: lanes.length][:: -1 if backward else 1]
        assert all(token + 1 in firsts | held_out for token in first_epoch[:-1][np.diff(first_epoch) != 1])
        for number, window in enumerate(windows):
            jumps, opens = np.diff(window.tokens) != 1, np.isin(window.tokens[1:], list(firsts))
            assert ((window.starts[1:] & DOCUMENT > 0) == jumps | opens).all()
            is_clean = opens & np.isin(window.tokens[:-1] + 1, list(firsts))
            assert ((window.starts[1:] & BREAK > 0) == jumps & ~is_clean).all()
            assert window.ends == (window.tokens[-1] + 1 in firsts)
            assert (np.diff(read[number * size - window.history : number * size + 1]) == (-1 if backward else 1)).all()
    for epoch in epochs:
        assert len(set(epoch)) == len(epoch) > len(split.training) - rows and not held_out & set(epoch)


def test_each_epoch_has_another_order_even_of_one_document():
    for lengths in ([9000], [30] * 300):
        corpus = numbered_corpus(lengths, 64)
        lanes = EpochLanes(corpus, split_by_content(corpus), 4, "seed")
        assert len({lanes.window(0, epoch * lanes.length, 1, False, 0).tokens[0] for epoch in range(6)}) == 6


def test_a_document_of_any_length_is_read_with_two_blocks_in_memory_and_keeps_its_memory(monkeypatch):
    monkeypatch.setattr(block_reader, "_SMALL_CORPUS_BYTES", 0)
    corpus = numbered_corpus([200_000], 100, 30_000)
    lanes = EpochLanes(corpus, split_by_content(corpus), 1, "seed")
    corpus.blocks_read = 0
    histories = [lanes.window(0, cursor, 64, False, cursor).history for cursor in range(0, lanes.length - 64, 32)]
    assert corpus.caches.blocks.used == 2 * corpus.block_bytes and corpus.blocks_read < corpus.blocks + 20
    assert (np.diff(histories) < 0).sum() == 2, "at the held-out part, and at the text's end"


@given(st.integers(0, 10**6), st.integers(1, 60), st.integers(0, 80), st.booleans(), st.floats(0, 1, exclude_max=True))
def test_text_from_elsewhere_is_neither_held_out_nor_in_sight(cursor, size, remembered, backward, draw):
    corpus = numbered_corpus([700], 32, valid_share=0.2)
    split = split_by_content(corpus)
    window = EpochLanes(corpus, split, 1, "seed").window(0, cursor, size, backward, cursor)
    assume((np.diff(window.tokens) == 1).all())
    behind = min(window.history, remembered)
    seen = range(window.tokens[0] - (1 if backward else behind), window.tokens[-1] + 1 + (behind if backward else 1))
    other = window.elsewhere(90, remembered, draw).tokens
    assert len(other) == 90 and not set(other) & {*seen, *offsets_in(split.held_out.bounds)}


def loaders(preset, *overrides):
    return prepared(read_settings(preset, ["out=unused", "data.seq_len=24", "batch.global_size=6", *overrides]))[
        1
    ].loaders


def plain(batches, count):
    return [
        [
            (kind, *(np.asarray(x).tolist() for x in (e.inputs.ids, e.inputs.rank, e.labels, e.history)))
            for kind, e in zip(rows.components, rows.examples, strict=True)
        ]
        for rows in islice(batches, count)
    ]


@pytest.mark.parametrize("family", ["xlnet", "unilm", "t5"])
def test_rows_are_the_same_on_any_rank_and_after_any_resume(family, corpus):
    settings = (f"{family}-tiny", f"data.train=[{{path: {corpus}, weight: 3}}, {{path: {corpus}, weight: 1}}]")
    batches = list(islice(loaders(*settings).train.batches(range(6)), 12))
    expected = plain(batches, 12)
    for share in (1, 2, 3):
        for first in range(0, 6, share):
            assert plain(loaders(*settings).train.batches(range(first, first + share)), 12) == [
                rows[first : first + share] for rows in expected
            ]
    for done, rows in enumerate(batches[:-1], start=1):
        assert plain(loaders(*settings).train.batches(range(6), done, rows.cursors), 12 - done) == expected[done:]


def test_many_sources_share_one_bounded_cache_and_give_the_same_rows(corpus, monkeypatch):
    settings = ("xlnet-tiny", f"data.train=[{', '.join([str(corpus)] * 40)}]")
    expected = plain(loaders(*settings).train.batches(range(6)), 30)
    monkeypatch.setattr(caches, "_BLOCK_BYTES", 20 * Corpus(corpus).block_bytes)
    mixture = loaders(*settings).train
    assert plain(mixture.batches(range(6)), 30) == expected
    (held,) = {source.corpus.caches.blocks for source in mixture.sources}
    assert held.used == held.capacity
    mixture.release()
    assert held.used == 0


def test_a_tokenizer_that_many_corpora_have_is_read_once(corpus, tmp_path, monkeypatch):
    for number in range(5):
        (tmp_path / str(number)).symlink_to(corpus)
    readers, read = [], Corpus.read_tokenizer
    monkeypatch.setattr(Corpus, "read_tokenizer", lambda self: readers.append(self) or read(self))
    mixture = loaders("gpt-tiny", f"data.train=[{', '.join(map(str, tmp_path.iterdir()))}]").train
    assert len(readers) == 1 and len({source.corpus for source in mixture.sources}) == 5
    assert next(mixture.batches(range(6))).examples[0].inputs.ids.dtype == np.int64


def test_the_next_epoch_draws_other_masks(corpus):
    mixture = loaders("bert-tiny", f"data.train={corpus}").train
    length = mixture.sources[0].lanes.length
    first, second = (next(mixture.batches(range(6), 0, np.array([[0, 0, cursor]] * 6))) for cursor in (0, length))
    assert all(a.targets.tolist() != b.targets.tolist() for a, b in zip(first.examples, second.examples, strict=True))


def test_sources_and_objectives_are_drawn_by_weight(corpus):
    mixture = loaders(
        "unilm-tiny",
        f"data.train=[{{path: {corpus}, weight: 3}}, {{path: {corpus}, weight: 1, objective: {{name: masked_lm}}}}]",
    ).train
    drawn = Counter(kind for rows in islice(mixture.batches(range(6)), 600) for kind in rows.components)
    assert [drawn[kind] / 3600 for kind in range(5)] == pytest.approx([1 / 4, 1 / 8, 1 / 8, 1 / 4, 1 / 4], abs=0.02)


def test_the_published_mixing_rates():
    assert mixing_rates([100, 1000, 10000], 2, 5000) == pytest.approx([0.08902, 0.28151, 0.62947], abs=1e-5)


def test_validation_reads_held_out_text_once(corpus):
    mixture = loaders("gpt-tiny", f"data.train={corpus}").valid[0]
    examples = (example for rows in islice(mixture.batches(range(6)), 100) for example in rows.examples)
    targets = sum((example.hidden & (example.labels >= 0)).sum() for example in examples)
    assert targets == stored_split(Corpus(corpus)).held_out.tokens
