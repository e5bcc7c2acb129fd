from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskwork.errors import UserError
from tests.objectives.support import EOS, FIRST_TEXT, PAD, VOCABULARY, choices, example_of


def rebuilt(example):
    spans = {}
    for label in example.labels[:-1]:
        if label < FIRST_TEXT:
            assert label not in spans
            spans[label] = span = []
        else:
            span.append(label)
    assert list(spans) == list(VOCABULARY.sentinels[: len(spans)]) and all(spans.values())
    return [token for given in example.inputs.ids[:-1] for token in spans.get(given, [given])]


@pytest.mark.parametrize(
    ("length", "mean_span", "density", "raw", "target"),
    [
        (512, 3, 0.15, 568, 114),
        (128, 3, 0.15, 141, 29),
        (1024, 3, 0.15, 1137, 229),
        (512, 8, 0.15, 588, 100),
        (512, 64, 0.15, 600, 92),
        (512, 3, 0.5, 766, 512),
    ],
)
def test_the_published_lengths(length, mean_span, density, raw, target):
    objective = choices("t5", length, mean_span=mean_span, noise_density=density)[0].objective
    assert (objective.window, len(example_of(objective)[1].labels)) == (raw, target)


def test_the_published_corruption():
    objective = choices("t5", 16, replace(VOCABULARY, sentinels=(32099, 32098)))[0].objective
    example = objective.corrupt(np.arange(10, 20), np.isin(np.arange(10), [2, 3, 8, 9]))
    assert example.inputs.ids.tolist() == [10, 11, 32099, 14, 15, 16, 17, 32098, 1]
    assert example.labels.tolist() == [32099, 12, 13, 32098, 18, 19, 1]
    assert example.decoder.ids.tolist() == [0, 32099, 12, 13, 32098, 18, 19]


@given(
    st.integers(3, 600),
    st.sampled_from([0.05, 0.15, 0.3]),
    st.sampled_from([2, 3, 64]),
    st.integers(0, 10**6),
    st.booleans(),
)
def test_input_and_target_rebuild_the_text(length, density, mean_span, seed, iid):
    settings = {"name": "iid_denoising"} if iid else {"mean_span": mean_span}
    window, example = example_of(choices("t5", length, noise_density=density, **settings)[0].objective, seed)
    assert rebuilt(example) == window.tokens.tolist() and len(example.inputs.ids) <= length
    assert example.inputs.ids[-1] == example.labels[-1] == EOS
    assert example.decoder.ids.tolist() == [PAD, *example.labels[:-1]]
    assert (example.hidden == (example.labels >= FIRST_TEXT)).all()


def test_every_position_is_sometimes_hidden():
    objective = choices("t5", 64)[0].objective
    examples = [example_of(objective, seed) for seed in range(300)]
    assert {label for _, example in examples for label in example.labels} >= set(examples[0][0].tokens)


@given(st.integers(3, 100), st.integers(0, 10**6))
def test_prefix_lm_continues_its_input(length, seed):
    window, example = example_of(choices("t5", length, name="prefix_lm")[0].objective, seed)
    assert [*example.inputs.ids[:-1], *example.labels[:-1]] == window.tokens.tolist()
    assert 2 <= len(example.inputs.ids) <= length and len(example.labels) >= 2


def test_ul2_has_seven_equal_parts_that_announce_themselves():
    parts = choices("t5", 512, name="ul2")
    inputs = [example_of(part.objective)[1].inputs.ids for part in parts]
    assert [part.weight for part in parts] == pytest.approx([1 / 7] * 7)
    assert [ids[0] for ids in inputs] == [5, 5, 6, 6, 6, 6, 7] and max(map(len, inputs)) == 512


@pytest.mark.parametrize(
    ("length", "vocabulary", "settings", "message"),
    [
        (4096, VOCABULARY, {}, "has 128 sentinels"),
        (64, VOCABULARY, {"noise_density": 0.9, "mean_span": 1}, "cannot be kept apart"),
        (64, replace(VOCABULARY, modes=()), {"name": "ul2"}, r"\[NLU\]"),
        (64, replace(VOCABULARY, named={}), {}, "<pad> or"),
        (2, VOCABULARY, {}, "at least 3"),
        (64, VOCABULARY, {"mean_spans": 2}, "Did you mean 'objective.mean_span'"),
        (64, VOCABULARY, {"name": "permutation"}, "does not suit t5"),
    ],
)
def test_what_cannot_work_is_refused(length, vocabulary, settings, message):
    with pytest.raises(UserError, match=message):
        choices("t5", length, vocabulary, **settings)
