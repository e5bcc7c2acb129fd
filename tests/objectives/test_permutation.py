from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskwork.errors import UserError
from maskwork.objectives.permutation import SPAN_WORDS, ranks
from tests.objectives.support import CLS, FIRST_TEXT, SEP, choices, example_of


def test_span_lengths_fall_as_one_over_n():
    counts = Counter(SPAN_WORDS)
    assert sorted(counts) == [1, 2, 3, 4, 5]
    assert [counts[words] / counts[1] for words in range(1, 6)] == pytest.approx([1 / words for words in range(1, 6)])


def test_the_published_ranks():
    ordered = np.isin(np.arange(8), [1, 3, 4, 5, 7])
    rank = ranks(ordered, np.array([2, 3, 0, 1]), np.array([2, 0, 1, 3]))
    assert rank.tolist() == [0, 4, 0, 2, 8, 6, 5, 9]
    assert np.flatnonzero(rank < rank[1]).tolist() == [0, 2, 3]
    assert np.flatnonzero(rank < rank[4]).tolist() == [0, 1, 2, 3, 5, 6]
    assert np.flatnonzero(rank <= rank[6]).tolist() == [0, 1, 2, 3, 6]


@given(st.integers(1, 33) | st.just(512), st.integers(0, 10**6), st.booleans())
def test_rows_at_any_length(length, seed, backward):
    objective = choices("xlnet", length)[0].objective
    window, example = example_of(objective, seed, backward=backward, history=50)
    ids, rank = example.inputs.ids, example.inputs.rank
    reuse = max(1, length // 2)
    assert len(ids) == length and example.remember == objective.advance(window) == reuse
    assert ids[:reuse].tolist() == (window.tokens[::-1] if backward else window.tokens)[:reuse].tolist()
    assert example.labels.tolist() == ids[example.targets].tolist() and (example.labels >= FIRST_TEXT).all()
    assert max(1, length // 6) - 3 <= len(example.targets) <= max(1, length // 6)
    assert len(set(rank[example.targets])) == len(example.targets)
    assert reuse == length or rank[:reuse].max() < rank[reuse:].min(), "the reused part never sees the rest"
    if length >= 9:
        first_sep = ids.tolist().index(SEP)
        assert ids[-2:].tolist() == [SEP, CLS] and reuse < first_sep < length - 3
        assert example.inputs.segment.tolist() == [0] * (first_sep + 1) + [1] * (length - first_sep - 2) + [2]
        second = ids[first_sep + 1 : -2]
        remembered = min(50, length * 3 // 4)
        seen = range(window.tokens[0] - remembered * (not backward), window.tokens[-1] + 1 + remembered * backward)
        assert abs(int(second[0]) - ids[first_sep - 1]) == 1 or not set(second) & set(seen)


def test_targets_are_whole_words_and_half_the_pairs_are_unrelated():
    objective = choices("xlnet", 512)[0].objective
    whole, unrelated = [], []
    for seed in range(200):
        window, example = example_of(objective, seed)
        marked = np.isin(np.arange(256), example.targets)
        inside_words = window.starts[1:256] == 0
        whole.append(np.mean(marked[1:][inside_words] == marked[:-1][inside_words]))
        first_sep = example.inputs.ids.tolist().index(SEP)
        unrelated.append(example.inputs.ids[first_sep + 1] != example.inputs.ids[first_sep - 1] + 1)
    assert np.mean(whole) > 0.98 and 0.4 < np.mean(unrelated) < 0.6


def test_stretches_share_one_order():
    objective = choices("xlnet", 32, perm_size=4, num_predict=32, pairs=False)[0].objective
    order = example_of(objective)[1].inputs.rank[:16].reshape(4, 4)
    assert (order - order[0] == np.arange(0, 16, 4)[:, None]).all()


def test_a_stretch_that_does_not_divide_the_parts_is_refused():
    with pytest.raises(UserError, match="perm_size must divide"):
        choices("xlnet", 32, perm_size=5)
