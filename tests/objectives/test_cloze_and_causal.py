import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskwork.batch import PADDING
from maskwork.rows.packing import BREAK, DOCUMENT
from tests.objectives.support import CLS, EOS, FIRST_TEXT, MASK, SEP, choices, example_of, window_for


def restored(example):
    ids = example.inputs.ids.copy()
    ids[example.targets] = example.labels
    return ids.tolist()


def test_targets_are_masked_replaced_and_kept_as_80_10_10():
    objective = choices("bert", 512)[0].objective
    examples = [example_of(objective, seed)[1] for seed in range(100)]
    shown = np.concatenate([example.inputs.ids[example.targets] for example in examples])
    labels, hidden = (
        np.concatenate([getattr(example, field) for example in examples]) for field in ("labels", "hidden")
    )
    assert len(labels) == 100 * 76 and (labels >= FIRST_TEXT).all() and ((shown == MASK) | (shown >= FIRST_TEXT)).all()
    assert [np.mean(shown == MASK), np.mean(shown == labels)] == pytest.approx([0.8, 0.1], abs=0.015)
    assert (shown == labels)[~hidden].all() and np.mean(hidden) == pytest.approx(0.9, abs=0.015)


@given(st.integers(3, 70), st.integers(0, 10**6))
def test_whole_words_are_masked_together(length, seed):
    window, example = example_of(choices("bert", length, whole_word=True)[0].objective, seed)
    assert restored(example) == [CLS, *window.tokens, SEP]
    marked = np.isin(np.arange(length - 2), example.targets - 1)
    assert (marked[1:] != marked[:-1])[window.starts[1:] == 0].sum() <= 1, "only the budget's end may cut a word"


def test_the_pair_label_says_whether_the_second_segment_follows():
    objective = choices("bert", 33, next_sentence=True)[0].objective
    labels = []
    for seed in range(300):
        window, example = example_of(objective, seed)
        ids = restored(example)
        cut = ids.index(SEP)
        assert example.pair_label == (ids[cut + 1] != ids[cut - 1] + 1)
        assert not example.pair_label or not set(ids[cut + 1 :]) & set(window.tokens)
        assert example.inputs.segment.tolist() == [0] * (cut + 1) + [1] * (32 - cut)
        labels.append(example.pair_label)
    assert 0.4 < np.mean(labels) < 0.6


@given(st.integers(5, 70), st.integers(0, 10**6))
def test_unilm_has_the_published_shares_ranks_and_segments(length, seed):
    parts = choices("unilm", length)
    assert [part.weight for part in parts] == pytest.approx([1 / 3, 1 / 6, 1 / 6, 1 / 3])
    both, left, right, pair = (example_of(part.objective, seed)[1] for part in parts)
    assert both.inputs.rank == 0 and set(both.inputs.segment) == {0, 1} and both.pair_label in (0, 1)
    assert left.inputs.segment == 2 and (np.diff(left.inputs.rank) > 0).all() and left.pair_label == PADDING
    assert right.inputs.segment == 3 and (np.diff(right.inputs.rank) < 0).all()
    source = restored(pair).index(SEP) + 1
    assert pair.inputs.rank.tolist() == [0] * source + list(range(source, length))
    assert pair.inputs.segment.tolist() == [4] * source + [5] * (length - source)


def test_a_fifth_of_unilms_picks_are_ngrams():
    objective = choices("unilm", 512, mask_rate=0.02)[1].objective
    runs = [
        len(run)
        for seed in range(400)
        for targets in [example_of(objective, seed)[1].targets]
        for run in np.split(targets, np.flatnonzero(np.diff(targets) > 1) + 1)
    ]
    assert np.mean(np.array(runs) > 1) == pytest.approx(0.2, abs=0.035)


def test_causal_lm_ends_documents_and_ignores_breaks():
    objective = choices("gpt", 7)[0].objective
    window = window_for(objective)
    window.starts[:] = [0, 0, DOCUMENT, 0, DOCUMENT | BREAK, 0, 0, 0]
    example, tokens = objective(window, None), window.tokens
    assert example.inputs.ids.tolist() == [*tokens[:2], EOS, *tokens[2:6]], "only a real start gets the start token"
    assert example.labels.tolist() == [tokens[1], EOS, tokens[2], tokens[3], PADDING, tokens[5], tokens[6]]
    assert example.inputs.document.tolist() == [0, 0, 1, 1, 1, 2, 2] and example.consumed == 6
    assert example.inputs.position.tolist() == [0, 1, 0, 1, 2, 0, 1]


def test_a_mixture_multiplies_weights():
    parts = [
        {"name": "span_corruption", "weight": 6},
        {"name": "span_corruption", "mean_span": 8},
        {"name": "prefix_lm"},
    ]
    assert [(part.name, part.weight) for part in choices("t5", 64, name="mixture", parts=parts)] == [
        ("span_corruption", 0.75),
        ("span_corruption_2", 0.125),
        ("prefix_lm", 0.125),
    ]
