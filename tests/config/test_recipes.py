"""Writing a recipe: `extends`, budgets in tokens, and phases."""

import json
import math

import pytest
import yaml

import maskwork
from maskwork.config import dump_config, load_config, preset_names, read_settings
from maskwork.config.phases import phases_of
from maskwork.errors import UserError
from tests.recipes import settings_of


def resolved(source, *overrides):
    return settings_of(read_settings(source, ["data.train=a", "out=run", *overrides]))


def test_a_file_extends_a_file_that_extends_a_preset(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/short.yaml").write_text("extends: bert-base\ndata.seq_len: 128\nobjective: {mask_rate: 0.3}")
    (tmp_path / "base/own.yaml").write_text("extends: short.yaml\nmodel: {layers: 2}\ntrain: {tokens: 1M}\nbatch:")
    settings = resolved(tmp_path / "base/own.yaml", "optimizer.lr=1")
    assert (settings.model.layers, settings.model.width, settings.data.seq_len) == (2, 768, 128)
    assert (settings.objective.mask_rate, settings.objective.next_sentence, settings.optimizer.lr) == (0.3, True, 1)
    assert settings.train.steps == math.ceil(1e6 / (256 * 128))
    assert resolved(tmp_path / "base/own.yaml", "train.steps=5").train.steps == 5
    assert (
        resolved({"extends": "bert-base", "objective": {"name": "unilm"}, "model.family": "unilm"}).objective.name
        == "unilm"
    )


def test_only_a_presets_shape_gives_way_to_a_saved_model():
    values = read_settings({"extends": "gpt-tiny", "model": {"init_from": "saved", "width": 8}})
    assert values["model"] == {"family": "gpt", "init_from": "saved", "width": 8}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: recipe.yaml", "extends itself"),
        ("extends: gpt-tinny", "extends 'gpt-tinny', which is neither.*gpt-tiny"),
        ("extends: [gpt-tiny, t5-tiny]", "one preset or file"),
        ("train: {steps: 5, tokens: 1M}", "not in both"),
        ("optimizer: {warmup: 1.5}", "whole number of steps, or a share"),
        ("optimizer: {warmup: 100%}", "must be below 100%"),
        ("optimizer: {decay: 1.0}", "one step or the whole run"),
        ("phases: [{data: {seq_len: 8}}]", "phases.0: A phase begins either"),
        ("phases: [{after_step: 5, parallel: {zero: 2}}]", "cannot change 'parallel'"),
        ("phases: [{after_step: 5, model: {layers: 2}}]", "cannot change model.layers"),
        ("phases: [{after_step: 5, optimizer.name: sgd}]", "cannot change optimizer.name"),
        ("phases: [{after_step: 5, optimizer: {rl: 1}}]", "Unknown key 'phases.0.optimizer.rl'"),
        ("phases: [{after_step: 5, data: {seq_len: 0}}]", "phases.0.data.seq_len: input should be greater"),
        ("phases: [{after_step: 5, model: {rope_base: 5}}]", "'rope_base' applies to"),
        ("phases: [{after_step: 5, objective: {name: permutation}}]", "does not suit gpt|cannot .* gpt|gpt cannot"),
        ("phases: [{after_step: 5, batch.global_size: 8}, {after_tokens: 9, data.seq_len: 8}]", "in their order"),
        ("phases: [{after_step: 5, data.seq_len: 99}]\nmodel.positions: 64", "only 64 positions"),
        ("data.valid: [a/x.txt, b/x.txt]", "same file name"),
        ("data.valid: {a: {path: x, weight: 2}}", "takes no 'weight'"),
    ],
)
def test_a_mistake_is_named(text, message, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text if text.startswith("extends") else f"extends: gpt-tiny\n{text}")
    with pytest.raises(UserError, match=message):
        resolved(tmp_path / "recipe.yaml")


def test_paths_in_phases_and_sets_stay_text_and_survive_being_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("TEXTS", "/texts")
    (tmp_path / "recipe.yaml").write_text(
        "extends: gpt-tiny\ndata.valid: {en.wiki: $TEXTS/wiki, 2024: 2024}\n"
        "phases: [{after_tokens: 2k, data: {train: [2025, $TEXTS/b], seq_len: 1k}}]"
    )
    settings = resolved(tmp_path / "recipe.yaml", "data.valid.code=010")
    paths = {name: source.path for name, source in settings.data.valid.items()}
    assert paths == {"en.wiki": "/texts/wiki", "2024": "2024", "code": "010"}
    _, later = phases_of(settings)
    assert (later.start, [source.path for source in later.config.data.train]) == (2, ["2025", "/texts/b"])
    assert settings.model.positions == 1000
    (tmp_path / "stored.yaml").write_text(dump_config(settings))
    assert dump_config(resolved(tmp_path / "stored.yaml")) == dump_config(settings)
    assert list(resolved("gpt-tiny", "data.valid={news: a, code: b}").data.valid) == ["news", "code"]
    assert list(resolved("gpt-tiny", "data.valid=texts/{a,b}.txt").data.valid) == ["{a,b}.txt"]


def test_plan_fits_the_longest_rows_and_divides_every_batch(cli):
    def best(*overrides):
        plan = cli("plan", "bert-base", "--devices", 8, "--memory", "16GiB", "batch.micro_size=8", *overrides, "--json")
        return json.loads(plan.out)["layouts"][0]

    later = "phases=[{after_step: 9, data.seq_len: 512}]"
    assert best("data.seq_len=64", later)["total_memory_bytes"] == best()["total_memory_bytes"]
    assert best()["data"] == 8 and best("phases=[{after_step: 9, batch.global_size: 4}]")["data"] <= 4


def test_presets_and_the_version_are_printed(cli):
    assert [line.split()[0] for line in cli("presets").out.splitlines()] == preset_names()
    assert yaml.safe_load(cli("presets", "bert-base").out)["model"]["width"] == 768
    assert "bert-base" in cli("presets", "bert-bass").err
    assert cli("--version").out == f"maskwork {maskwork.__version__}\n"


def test_a_presets_settings_for_its_objective_do_not_pass_to_another():
    def objective(*overrides):
        return read_settings("modernbert-tiny", overrides)["objective"]

    own = {"name": "masked_lm", "mask_rate": 0.3, "valid_mask_rate": 0.15}
    assert objective("objective.name=masked_lm") == objective() == own
    other = objective("objective.cut_rate=0", "objective.name=masked_diffusion")
    assert other == {"name": "masked_diffusion", "cut_rate": 0}


def test_a_share_of_the_run_may_be_a_percentage():
    settings = ["data.train=corpus", "out=run", "optimizer.warmup=0.7%", "optimizer.decay=1"]
    optimizer = load_config("gpt-tiny", settings).optimizer
    assert (optimizer.warmup, optimizer.decay) == (0.007, 1)
