"""Rows in which each document has its own marks, and the objectives that are made of them."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskwork import UserError
from maskwork.batch import PADDING
from maskwork.rows.packing import BREAK, DOCUMENT
from tests.objectives.support import CLS, EOS, FIRST_TEXT, MASK, SEP, VOCABULARY, choices, example_of, window_for

START = 8
WITH_START = replace(VOCABULARY, template=(f"{{{START}}}:0 $A:0", "$A $B"))
MARKS = {"modernbert": (VOCABULARY, [CLS], [SEP]), "llama": (WITH_START, [START], []), "gpt": (VOCABULARY, [], [])}
MARKS["bert"] = MARKS["modernbert"]


def documents_of(example, ids):
    """Each document's ids, after checking that its positions count from 0."""
    cuts = np.flatnonzero(np.diff(example.inputs.document)) + 1
    for positions in np.split(example.inputs.position, cuts):
        assert positions.tolist() == list(range(len(positions)))
    return [part.tolist() for part in np.split(ids, cuts)]


def texts_of(window, count):
    cuts = np.flatnonzero(window.starts[1:count] & DOCUMENT) + 1
    return [part.tolist() for part in np.split(window.tokens[:count], cuts)]


@given(
    st.sampled_from(list(MARKS)),
    st.sampled_from(["masked_lm", "masked_next_token", "masked_diffusion"]),
    st.integers(4, 70),
    st.integers(0, 10**6),
)
def test_each_masked_document_looks_as_it_will_downstream(family, name, length, seed):
    vocabulary, opening, closing = MARKS[family]
    objective = choices(family, length, vocabulary, name=name)[0].objective
    window = replace(window_for(objective, seed, documents=0.1), held_out=True)
    example = objective(window, np.random.default_rng(seed))
    places = example.targets + (name == "masked_next_token")
    ids = example.inputs.ids.copy()
    ids[places] = example.labels
    *whole, last = texts_of(window, example.consumed)
    ends = window.ends if example.consumed == len(window) else window.starts[example.consumed] & DOCUMENT
    expected = [opening + text + (closing or [EOS]) for text in whole] + [
        opening + last + (closing or [EOS] * bool(ends))
    ]
    assert documents_of(example, ids) == expected
    assert 0 <= length - len(ids) <= len(opening) + 1, "padding only where no further document fits"
    assert example.inputs.rank == 0 and (example.labels >= FIRST_TEXT).all()
    assert (example.inputs.document[example.targets] == example.inputs.document[places]).all()


@given(st.sampled_from(["llama", "modernbert"]), st.integers(2, 70), st.integers(0, 10**6))
def test_after_a_start_mark_each_token_of_the_text_is_predicted_once(family, length, seed):
    vocabulary, opening, _ = MARKS[family]
    objective = choices(family, length, vocabulary, name="causal_lm")[0].objective
    window, example = example_of(objective, seed, documents=0.1)
    texts = texts_of(window, example.consumed)
    assert documents_of(example, example.inputs.ids) == [opening + text for text in texts]
    expected = [label for text in texts for label in (*text, EOS)]
    expected[-1] = EOS if window.starts[example.consumed] & DOCUMENT else PADDING
    assert example.labels.tolist() == expected and (np.diff(example.inputs.rank) > 0).all()
    assert objective.scored_text(example).tolist() == window.tokens[: example.consumed].tolist()


def test_a_text_that_breaks_off_has_no_end_and_gpt_keeps_its_rows():
    objective = choices("llama", 7, WITH_START)[0].objective
    window = window_for(objective)
    window.starts[:] = [0, 0, DOCUMENT | BREAK, 0, 0, 0, 0]
    assert objective(window, None).labels.tolist() == [*window.tokens[:2], PADDING, *window.tokens[2:5], PADDING]
    assert START not in example_of(choices("gpt", 7, WITH_START)[0].objective)[1].inputs.ids


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_the_recipes_of_modernbert_and_optimus(family):
    objective = choices(family, 202, mask_rate=0.3, valid_mask_rate=0.15, random_share=0, kept_share=0)[0].objective
    window, example = example_of(objective)
    assert len(example.targets) == 60 and (example.inputs.ids[example.targets] == MASK).all() and example.hidden.all()
    assert len(objective(replace(window, held_out=True), np.random.default_rng(0)).targets) == 30


def test_diffusion_meets_short_texts_only_in_training():
    objective = choices("llama", 40, name="masked_diffusion", cut_rate=0.25)[0].objective
    window = window_for(objective)
    for held_out, share in ((False, 0.25), (True, 0)):
        rows = [objective(replace(window, held_out=held_out), np.random.default_rng(seed)) for seed in range(300)]
        assert np.mean([row.inputs.document.max() for row in rows]) == pytest.approx(share, rel=0.3)


@pytest.mark.parametrize(
    ("family", "length", "objective", "reason"),
    [
        ("llama", 32, {"name": "span_corruption"}, "does not suit llama: it needs an encoder and a decoder"),
        ("modernbert", 32, {"name": "permutation"}, "it needs a second stream"),
        ("t5", 32, {"name": "masked_diffusion"}, "it needs a single stream"),
        ("elmo", 32, {"name": "fill_in_the_middle"}, "it needs a single stream"),
        ("llama", 32, {"name": "unilm"}, "it needs token types"),
        ("llama", 32, {"name": "masked_lm", "next_sentence": True}, "needs 2 token types"),
        ("modernbert", 2, {"name": "masked_diffusion"}, "at least 3"),
        ("bert", 32, {"random_share": 0.6, "kept_share": 0.6}, "add up to at most 1"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(family, length, objective, reason):
    with pytest.raises(UserError, match=reason):
        choices(family, length, **objective)
