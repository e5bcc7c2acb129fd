"""Rows against the tokenizers library's reading of a template, and against what their targets can see."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from maskwork.config import FAMILIES
from maskwork.models import get_model_spec
from maskwork.rows import Vocabulary

ROLES = {"pad": 0, "eos": 1, "cls": 2, "sep": 3, "mask": 4, "bos": 5}
VOCABULARY = Vocabulary(40, frozenset(range(7)), ROLES, sentinels=(6,))
READ_TOKENS = [family for family in FAMILIES if not get_model_spec(family).rows.predicts_words]
TEXTS = st.lists(st.integers(7, 39), min_size=1, max_size=12).map(np.array)


def rows_of(family, template=None):
    return replace(get_model_spec(family).rows, family=family, vocabulary=replace(VOCABULARY, template=template))


@given(st.sampled_from(READ_TOKENS), st.lists(TEXTS, min_size=1, max_size=2), st.integers(2, 30))
def test_a_row_is_what_the_tokenizers_library_makes_of_its_template(family, texts, most):
    rows = rows_of(family)
    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(40)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = [(f"{{{role}}}", token) for role, token in ROLES.items()]
    tokenizer.post_processor = processors.TemplateProcessing(*rows.template, special)
    kept = rows.truncate(texts, most)
    assert sum(map(len, kept)) == min(most, sum(map(len, texts)))
    expected, row = tokenizer.encode(*(" ".join(map(str, text)) for text in kept)), rows.lay_out(*kept)
    assert (row.tokens.ids.tolist(), row.tokens.segment.tolist()) == (expected.ids, expected.type_ids)
    assert row.starts == [expected.sequence_ids.index(side) for side in range(len(texts))]
    assert rows.special_tokens(len(texts)) == sum(expected.special_tokens_mask)


def seen_by_targets(example, rows):
    """The ids that each target's prediction can depend on."""
    side = example.decoder or example.inputs
    rank = np.broadcast_to(side.rank, len(side.ids))
    encoded = example.inputs.ids.tolist() if example.decoder else []
    return [encoded + side.ids[rank <= rank[target] - rows.has_query_stream].tolist() for target in example.targets]


@given(st.sampled_from(READ_TOKENS), st.booleans(), st.lists(st.integers(7, 39), min_size=1, max_size=9, unique=True))
def test_scoring_predicts_each_token_once_without_seeing_it(family, causal, tokens):
    rows, sentence = rows_of(family).in_direction(causal), np.array(tokens)
    examples = [rows.to_score(sentence, index) for index in range(rows.rows_to_score(sentence))]
    assert np.concatenate([example.labels for example in examples]).tolist() == tokens == sentence.tolist()
    seen = [ids for example in examples for ids in seen_by_targets(example, rows)]
    for index, ids in enumerate(seen):
        others = tokens[:index] if rows.reads_causally else tokens[:index] + tokens[index + 1 :]
        assert [token for token in ids if token > 6] == others


@given(st.sampled_from(["t5", "llama", "unilm"]), TEXTS, TEXTS)
def test_a_model_writes_from_the_rows_that_it_learned_from(family, source, target):
    rows = rows_of(family)
    learned = rows.to_write(source, target)
    assert learned.labels.tolist() == [*target, ROLES[rows.stop_role]]
    for written, seen in enumerate(seen_by_targets(learned, rows)):
        (asked,) = seen_by_targets(rows.to_continue(rows.prompt(source), target[:written].tolist()), rows)
        assert asked == ([*seen[:-1], ROLES["mask"]] if rows.learns_to_write_by_masks else seen)


@pytest.mark.parametrize("family", ["t5", "xlnet"])
def test_every_row_opens_as_the_template_says(family):
    rows, text = rows_of(family, ("{bos} $A {sep}", "{bos} $A $B {sep}")), np.array([7, 8])
    made = [*rows.to_predict(text), rows.to_score(text, 1), rows.to_continue(rows.prompt(text), [9])]
    made += [rows.to_write(text, text)] if rows.has_decoder else []
    assert all(example.inputs.ids[:2].tolist() == [ROLES["bos"], 7] for example in made)
    assert not rows.has_decoder or all(example.inputs.ids[-1] == ROLES["sep"] for example in made)
