"""`evaluate lm` scores all of a raw text, or says how much it leaves out."""

import json

import pytest

import maskwork
from tests.corpus import documents


@pytest.fixture
def scored(cli, tmp_path):
    """The result on the first characters of a document, the log, and the number of tokens there are."""

    def score(run, characters, *settings):
        (path := tmp_path / "text.txt").write_text(text := documents()[3][:characters])
        ended = cli("evaluate", "lm", run, "--data", path, *settings, "--json")
        tokens = len(maskwork.load(run).tokenizer.encode(text, add_special_tokens=False).ids)
        return json.loads(ended.out), ended.err, tokens

    return score


@pytest.mark.parametrize("length", [7, 16, 100])
@pytest.mark.parametrize("objective", ["{name: masked_diffusion}", "{name: masked_lm, mask_rate: 1}"])
def test_the_ends_of_lanes_are_scored_at_any_row_length(objective, length, trained, scored):
    """Both count every token of text as a target. Eight equal lanes leave fewer than eight over."""
    result, log, tokens = scored(trained("bert"), 1500, f"data.seq_len={length}", f"objective={objective}")
    assert tokens - 8 < result["targets"] <= tokens and "whole rows" not in log


def test_a_causal_model_misses_only_the_first_token_of_a_block_or_lane(trained, scored):
    result, _, tokens = scored(trained("gpt"), 1500, "data.seq_len=100")
    assert 0.95 * tokens < result["targets"] < tokens


def test_a_text_shorter_than_a_row_is_scored_once(trained, scored):
    result, _, tokens = scored(trained("gpt"), 60, "data.seq_len=100")
    assert result["examples"] == 1 and result["targets"] < tokens


def test_an_objective_that_needs_whole_rows_says_what_it_leaves_out(trained, scored):
    _, log, tokens = scored(trained("t5"), 1500)
    assert "Only whole rows are scored" in log and f"of {tokens:,} tokens" in log
