"""Experts under the objectives and steps that do more than predict the next token, and in a run that upcycles."""

import json

import pytest

from tests.corpus import tiny
from tests.embedders import pairs, source, written
from tests.marks import exhaustive, slow
from tests.models.experts.test_layouts import assert_same_routing
from tests.ranks import history, launch

SHORT = ("model.layers=2", "model.dropout=0.1", "train.steps=3", "train.valid_batches=1")
EXPERTS = ("model.experts=4", "model.balance_loss=0.3")


@pytest.mark.parametrize(
    ("family", "objective"),
    [
        slow("modernbert", "replaced_tokens"),
        exhaustive("llama", "contrastive"),
        exhaustive("llama", "block_diffusion"),
        exhaustive("modernbert", "pseudo_masked_lm"),
        exhaustive("llama", "distillation"),
    ],
)
def test_the_micro_batch_changes_no_loss_and_no_load(family, objective, corpus, trained, tmp_path):
    own = [f"objective.name={objective}"]
    if objective == "distillation":
        own = [f"teacher.model={trained(family, *SHORT, *EXPERTS)}"]
    elif objective == "contrastive":
        corpus = json.dumps([source(written(tmp_path / "pairs.jsonl", pairs(60)))])
        own += ["data.vocab_size=601"]
    for size in (12, 4):
        launch(*tiny(family, corpus, tmp_path / str(size), *SHORT, *EXPERTS, *own, f"batch.micro_size={size}")).ok()
    assert_same_routing(tmp_path / "4", tmp_path / "12")


@pytest.mark.slow
def test_a_run_of_ours_is_upcycled_and_the_same_command_resumes_it(corpus, trained, tmp_path):
    parent = trained("llama", *SHORT)
    command = tiny("llama", corpus, tmp_path, *SHORT, *EXPERTS, f"model.init_from={parent}")
    launch(*command, "train.stop_at=1").ok()
    refused = launch(*command, "model.experts=8")
    assert refused.status == 2 and "model.experts" in refused.err
    launch(*command).ok()
    lines = history(tmp_path)
    assert lines[0]["first_valid_loss"] == pytest.approx(history(parent)[-1]["valid_loss"], rel=1e-6)
    assert [len(line["expert_load_min"]) for line in lines] == [2, 2, 2]
