"""Every objective marks where a document ends, and loses no text by that."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskwork.rows.packing import DOCUMENT
from tests.objectives.support import EOS, FIRST_TEXT, SEP, VOCABULARY, choices, example_of, window_for

EOD = 9


@pytest.mark.parametrize(
    ("family", "settings", "separator"),
    [
        *(("t5", {"name": name}, EOS) for name in ("span_corruption", "iid_denoising", "prefix_lm", "ul2")),
        ("xlnet", {}, EOS),
        ("xlnet", {"vocabulary": replace(VOCABULARY, named={**VOCABULARY.named, "eod": EOD})}, EOD),
        ("unilm", {}, SEP),
        ("bert", {"next_sentence": True}, SEP),
    ],
)
@given(seed=st.integers(0, 10**6), backward=st.booleans())
def test_documents_that_see_each_other_have_a_separator_between_them(family, settings, separator, seed, backward):
    for choice in choices(family, 64, **settings):
        window, example = example_of(choice.objective, seed, documents=0.1, backward=backward and family == "xlnet")
        ids, openers = example.inputs.ids.copy(), set(window.tokens[(window.starts & DOCUMENT) > 0])
        if not example.decoder:
            ids[example.targets] = example.labels
        for row in (ids, example.labels) if example.decoder else (ids,):
            assert not openers & set(np.maximum(row[1:], row[:-1])[abs(np.diff(row)) == 1])
        assert separator not in example.labels[example.hidden]
        used = (window.tokens[::-1] if window.backward else window.tokens)[: example.consumed]
        assert set(used) <= {*ids, *example.labels}, "the next row starts at the first token that this one lacks"


@pytest.mark.parametrize("family", ["llama", "gpt", "modernbert"])
def test_diffusion_learns_the_end_token_where_a_document_ends(family):
    vocabulary = replace(VOCABULARY, named={**VOCABULARY.named, "eos": EOD})
    objective = choices(family, 64, vocabulary, name="masked_diffusion", cut_rate=0)[0].objective
    window = replace(window_for(objective, documents=0.1), quantile=0.999)
    example = objective(window, np.random.default_rng(0))
    ended = window.tokens[:-1][(window.starts[1:] & DOCUMENT) > 0]
    before_ends = example.labels[:-1][example.labels[1:] == EOD]
    assert before_ends.tolist() == ended[ended < window.tokens[example.consumed]].tolist() != []
    assert example.divisor == len(example.labels) and example.consumed == (example.labels >= FIRST_TEXT).sum()
