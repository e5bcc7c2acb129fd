"""A setting is used or refused, and an absurd one is refused before it exhausts the machine."""

import json

import pytest

import maskwork
from maskwork.config import read_settings
from maskwork.errors import UserError
from maskwork.launcher.unused_settings import check_all_used
from maskwork.training.resolve import resolve_settings
from tests.corpus import tiny
from tests.ranks import launch


@pytest.mark.parametrize(
    "override",
    [
        "data.seq_len=1B",
        "data.vocab_size=1B",
        "model.vocab_size=1B",
        "model.width=1B",
        "model.layers=1M",
        "batch.global_size=1B",
        "train.valid_batches=1B",
        "train.skip_batches=[[1, 1T]]",
    ],
)
def test_absurd_sizes_are_refused_by_name(override):
    with pytest.raises(UserError, match=f"{override.partition('=')[0]} .* at most"):
        resolve_settings(read_settings("gpt-tiny", ["data.train=x", "out=y", override]))


def test_a_model_beyond_the_memory_is_refused(corpus, tmp_path):
    ended = launch(*tiny("gpt", corpus, tmp_path, "model.width=1M"))
    assert ended.status == 2 and "weights and gradients alone" in ended.err


def test_a_warm_up_longer_than_the_run_is_remarked(corpus, tmp_path):
    ended = launch(*tiny("gpt", corpus, tmp_path, "train.steps=1", "optimizer.warmup=10k", "optimizer.lr=1e-4")).ok()
    assert "reaches only 1e-08 of optimizer.lr=0.0001" in ended.err


@pytest.mark.parametrize(
    ("command", "override"),
    [
        ("finetune", "out=elsewhere"),
        ("finetune", "objective.name=masked_lm"),
        ("evaluate", "data.train=other.csv"),
        ("evaluate", "data.tokenizer=other"),
        ("evaluate lm", "task.input=body"),
        ("attack", "model.init_from=other"),
    ],
)
def test_a_setting_that_asks_for_another_result_is_refused(command, override):
    with pytest.raises(UserError, match=f"does not use {override.partition('=')[0]}"):
        check_all_used(command, read_settings({}, [override]))


def test_a_setting_without_effect_is_named(caplog):
    values = read_settings({}, ["optimizer.lr=1", "train.precision=bf16", "task.rows=4", "train.steps=2"])
    check_all_used("finetune", values)
    check_all_used("evaluate", values)
    assert caplog.messages == ["These settings have no effect on `evaluate`: optimizer.lr, train.steps."]


def test_evaluate_lm_keeps_the_runs_objective_and_names_it(trained, corpus):
    command = ("evaluate", "lm", trained("t5", "objective.name=iid_denoising"), "--data", corpus, "--limit", 4)
    result = json.loads(launch(*command, "objective.noise_density=0.5", "--json").ok().out)
    assert (result["objective"], result["seq_len"]) == ("iid_denoising", 21)
    assert result["objective_settings"]["noise_density"] == 0.5
    ended = launch(*command, "objective.mean_span=2")
    assert ended.status == 2 and "Unknown key 'objective.mean_span'" in ended.err


def test_predictions_never_replace_the_examples(cli):
    ended = cli("evaluate", "qa", "model", "--data", "valid.jsonl", "--predictions", "./valid.jsonl")
    assert ended.status == 2 and "would overwrite" in ended.err


def test_python_checks_its_arguments_as_the_commands_do(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(trained("gpt").parent))
    monkeypatch.chdir(tmp_path)
    model = maskwork.load(f"~/{trained('gpt').name}")
    with pytest.raises(UserError, match="must be a local path"):
        model.export("s3://bucket/model")
    for name, value in (("rows", 0), ("beams", "1B")):
        with pytest.raises(UserError, match=name):
            model.generate(["The"], **{name: value})
