from collections import Counter
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from maskwork.config import read_settings
from maskwork.data_pipeline import caches
from maskwork.data_pipeline.caches import ReadCaches
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.keyed_random import Shuffle
from maskwork.data_pipeline.loader.lanes import Lanes
from maskwork.data_pipeline.loader.mixture import mixing_rates
from maskwork.data_pipeline.split import Split
from maskwork.distributed.collective import Collective
from maskwork.objectives import Text
from maskwork.objectives.base import BREAK
from maskwork.training.job import pretraining_job
from maskwork.training.resolve import resolve_settings


def numbered_corpus(shard_tokens, block_tokens, valid_share):
    """Each token is its own place in the corpus."""
    ends = np.cumsum(shard_tokens)
    blocks = [
        np.arange(start, min(start + block_tokens, end))
        for size, end in zip(shard_tokens, ends, strict=True)
        for start in range(end - size, end, block_tokens)
    ]
    return SimpleNamespace(
        manifest=SimpleNamespace(block_tokens=block_tokens, valid_blocks=max(1, int(len(blocks) * valid_share))),
        shard_tokens=np.array(shard_tokens),
        blocks=len(blocks),
        storage=SimpleNamespace(remote=False),
        caches=ReadCaches(),
        block_bytes=block_tokens,
        first_blocks=np.cumsum([0, *(-(-size // block_tokens) for size in shard_tokens)]),
        block=lambda number: Text(blocks[number], np.zeros(len(blocks[number]), np.uint8)),
    )


@given(st.integers(1, 3000), st.integers())
def test_a_shuffle_is_a_permutation_with_an_inverse(size, seed):
    shuffle = Shuffle(size, seed)
    assert shuffle.positions_of(np.array([shuffle[index] for index in range(size)])).tolist() == list(range(size))


@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=7),
    st.integers(1, 20),
    st.floats(0, 0.5),
    st.integers(1, 9),
    st.integers(1, 30),
    st.integers(0, 99),
)
def test_an_epochs_lanes_cover_every_token_once(shard_tokens, block_tokens, valid_share, rows, size, seed):
    corpus = numbered_corpus(shard_tokens, block_tokens, valid_share)
    train, valid = Split(corpus, False), Split(corpus, True)
    assume(train.tokens >= rows)
    held_out = set(Lanes(valid, 1, seed).window(0, 0, valid.tokens, False, 0).tokens)
    assert len(held_out) == valid.tokens == sum(shard_tokens) - train.tokens
    lanes, epochs = Lanes(train, rows, seed), [[], []]
    for row in range(rows):
        windows = [lanes.window(row, cursor, size, row % 2 == 1, cursor) for cursor in range(0, 2 * lanes.length, size)]
        read = np.concatenate([window.tokens[:: -1 if window.backward else 1] for window in windows])
        epochs[0] += read[: lanes.length].tolist()
        epochs[1] += read[lanes.length : 2 * lanes.length].tolist()
        for number, window in enumerate(windows):
            assert (window.starts[1:] & BREAK)[np.diff(window.tokens) != 1].all()
            assert window.block.tokens[window.offset + (size - 1) * window.backward] == read[number * size]
            assert (
                np.diff(read[number * size - window.history : number * size + 1]) == (-1 if window.backward else 1)
            ).all()
    for epoch in epochs:
        assert len(set(epoch)) == len(epoch) > train.tokens - rows and not held_out & set(epoch)
    assert epochs[0] != epochs[1] or train.blocks < 9


def loaders(preset, *overrides):
    return pretraining_job(
        *resolve_settings(read_settings(preset, ["out=unused", "data.seq_len=24", "batch.global_size=6", *overrides])),
        Collective(),
        None,
    ).loaders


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
    targets = sum(
        (example.labels >= 0).sum() for rows in islice(mixture.batches(range(6)), 100) for example in rows.examples
    )
    assert 0 <= mixture.sources[0].lanes.split.tokens - targets < 6 * 26
