"""A setting is used or refused, and an absurd one is refused before it exhausts the machine."""

import json
import re
import shutil

import pytest

import maskwork
from maskwork.config import read_settings
from maskwork.config.loading import preset_names
from maskwork.errors import UserError
from maskwork.launcher.planner import make_plans
from maskwork.planning.limits import check_schedule, warn_of_unused_settings
from maskwork.runs.writer import RunWriter
from maskwork.tasks.commands.unused_settings import check_all_used
from maskwork.training.written import read_command
from tests.corpus import tiny
from tests.ranks import launch
from tests.recipes import recipe_of, settings_of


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
        settings_of(read_settings("gpt-tiny", ["data.train=x", "out=y", override]))


def test_a_model_beyond_the_memory_is_refused(corpus, tmp_path):
    ended = launch(*tiny("gpt", corpus, tmp_path, "model.width=1M"))
    assert ended.status == 2 and "weights and gradients alone" in ended.err


def test_a_warm_up_longer_than_the_run_is_remarked(corpus, tmp_path):
    ended = launch(*tiny("gpt", corpus, tmp_path, "train.steps=1", "optimizer.warmup=10k", "optimizer.lr=1e-4")).ok()
    assert "reaches only 1e-08 of optimizer.lr=0.0001" in ended.err
    assert "with 601 entries; data.vocab_size does not apply" in ended.err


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


def test_a_setting_that_another_leaves_without_effect_is_named(caplog):
    def warned(preset, *overrides):
        caplog.clear()
        recipe = recipe_of(read_settings(preset, ["data.train=x", "out=y", *overrides]))
        warn_of_unused_settings(recipe)
        return [message.rpartition(": ")[2] for message in caplog.messages]

    given = ("optimizer.betas=[0.5, 0.6]", "optimizer.final_lr_ratio=0.1", "data.temperature=3")
    assert not warned("gpt-tiny", *given, "data.train=[a, b]")
    weighted = "data.train=[{path: a, weight: 1}, {path: b, weight: 2}]"
    unused = warned("gpt-tiny", *given, "optimizer.name=sgd", "optimizer.schedule=constant", weighted)
    assert unused == ["optimizer.betas.", "optimizer.final_lr_ratio.", "data.temperature."]
    assert warned("gpt-tiny", "data.storage.cache=blocks") == ["data.storage.cache."]
    assert not warned("gpt-tiny", "data.storage.cache=blocks", "data.train=s3://bucket/corpus")
    assert not any(map(warned, preset_names()))


@pytest.mark.parametrize("point", ["after_step", "after_tokens"])
def test_two_phases_at_one_point_are_refused(point):
    phases = f"phases=[{{{point}: 9, optimizer: {{lr: 1}}}}, {{{point}: 9, optimizer: {{lr: 2}}}}]"
    with pytest.raises(UserError, match=r"phases\.0 and phases\.1 begin at the same point"):
        settings_of(read_settings("gpt-tiny", ["data.train=x", "out=y", phases]))
    with pytest.raises(UserError, match="'phases' is a list"):
        read_settings("gpt-tiny", [phases, "phases.1.optimizer.lr=3"])


def test_a_warm_up_that_cuts_the_decay_short_is_named(caplog):
    for warmup in (42, 50):
        schedule = f"optimizer={{schedule: wsd, warmup: {warmup}, decay: 12}}"
        recipe = recipe_of(read_settings("gpt-tiny", ["data.train=x", "out=y", "train.steps=54", schedule]))
        check_schedule(recipe)
    assert len(caplog.messages) == 1 and "50 steps leaves only 4 for the decay of 12" in caplog.text


def test_only_an_unreached_phase_that_the_user_wrote_is_a_warning(corpus, tmp_path):
    def remark(out, *settings):
        log = launch(*tiny("bert", corpus, tmp_path / out, "train.steps=1", "train.valid_every=0", *settings)).ok().err
        return next(line for line in log.splitlines() if "never reaches" in line)

    assert remark("preset") == "The run ends at step 1, and never reaches its phase after step 1,600."
    assert remark("own", "phases=[{after_step: 5, optimizer.lr: 0}]").startswith("warning: ")


def test_a_preset_with_experts_says_how_to_upcycle_a_dense_model(trained, corpus, tmp_path, caplog):
    def planned(*settings):
        caplog.clear()
        return make_plans("moe-tiny", [f"model.init_from={parent}", *settings], 1, "80GiB", 8)[0].parameters

    parent = trained("llama")
    dense, advice = planned(), re.findall(r"model\.\w+=\d+", caplog.text)
    assert advice == ["model.experts=8", "model.experts_per_token=2"]
    assert planned(*advice) == dense + 3 * (7 * 3 * 32 * 48 + 8 * 32) and "upcycle" not in caplog.text
    assert planned("model.experts=0") == dense and "upcycle" not in caplog.text
    settings = (f"model.init_from={parent}", f"data.train={corpus}", f"out={tmp_path}", "monitoring.port=0")
    assert "To upcycle it" in launch("train", "moe-tiny", *settings, "train.steps=1", "train.valid_every=0").ok().err


def stop_while_saving(rank):
    commit = RunWriter.commit
    RunWriter.commit = lambda writer, *arguments: writer.files.stop.touch() or commit(writer, *arguments)


def test_a_stop_just_before_a_new_engine_is_not_lost(corpus, tmp_path):
    phases = "phases=[{after_step: 1, train.only: embedding}]"
    ended = launch(*tiny("gpt", corpus, tmp_path, phases), before=stop_while_saving).ok()
    assert "Stopped by the STOP file and saved at step 1" in ended.out


@pytest.mark.parametrize(
    ("command", "remedy"),
    [(["plan", "--devices=1", "--memory=8GiB"], "teacher.family="), (["data", "preview"], "--import ")],
)
def test_a_file_that_is_only_looked_at_does_not_name_a_teachers_code(command, remedy, tmp_path, cli):
    (file := tmp_path / "run.yaml").write_text("extends: gpt-tiny\nteacher: {model: run, family: 'mine:FAMILY'}")
    ended = cli(*command, file)
    assert ended.status == 2 and f"name it yourself: {remedy}mine:FAMILY" in ended.err


def test_the_log_gives_each_phases_shares(corpus, text_file, tmp_path):
    mixed = f"[{{path: {corpus}, weight: 1}}, {{path: {text_file}, weight: 3}}]"
    phases = f"phases=[{{after_step: 1, data: {{train: {mixed}}}}}]"
    log = launch(*tiny("gpt", corpus, tmp_path, phases, "train.stop_at=1")).ok().err
    assert f"Rows from {corpus} 100%." in log and f"Rows from {text_file} 75%, {corpus} 25%." in log


def test_a_run_that_has_reached_its_stop_says_how_to_go_on(corpus, tmp_path):
    remedy = "add train.stop_at=null"
    assert remedy not in launch(*tiny("gpt", corpus, tmp_path, "train.stop_at=1")).ok().err
    assert remedy in launch("train", tmp_path / "config.yaml").ok().err


def test_the_settings_in_a_copy_of_a_run_never_go_on_with_the_original(trained, tmp_path, cli):
    file = shutil.copytree(trained("gpt"), tmp_path / "copy") / "config.yaml"
    ended = cli("train", file)
    assert ended.status == 2 and f"Add out={file.parent} to resume this run" in ended.err
    assert read_command(file, [f"out={file.parent}"]).values["out"] == str(file.parent)
    assert read_command(trained("gpt") / "config.yaml", []).values["out"] == str(trained("gpt"))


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
    with pytest.raises(UserError, match="is not a folder in an object store"):
        model.export("ftp://127.0.0.1/model")
    for name, value in (("rows", 0), ("beams", "1B")):
        with pytest.raises(UserError, match=name):
            model.generate(["The"], **{name: value})
