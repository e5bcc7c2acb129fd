"""A run's life of resumes, amendments and branches. What is expected comes from what the user typed."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import maskwork
from maskwork.config import dotted, dump_config
from maskwork.config.phases import in_force, sources_of
from maskwork.errors import UserError
from maskwork.planning.amendment import stored_phases, with_places
from maskwork.planning.facts import Facts, StoredRun
from maskwork.planning.resolve import resolve, with_vocab_size
from maskwork.planning.resuming import log_kept, record_of
from maskwork.runs.directory import CheckpointDir
from maskwork.training.written import read_command
from tests.corpus import documents, tiny
from tests.ranks import assert_same_run, history, launch
from tests.recipes import recipe_of
from tests.runs.test_run_folder import assert_refused, finetuning

STEPS = 60
CHOICES = {
    "optimizer.lr": (0.004, 0.002, 0.001),
    "optimizer.clip": (1.0, 0.5, 0.25),
    "batch.global_size": (4, 8, 16),
    "data.seq_len": (16, 24, 32),
    "data.train": ("/a/first.txt", "/b/second.txt", "/c/third.txt"),
    "model.dropout": (0.1, 0.0, 0.2),
    "objective.name": ("causal_lm", "fill_in_the_middle", "masked_next_token"),
    "train.precision": ("fp32", "bf16", "fp16"),
    "train.spike_factor": (None, 3.0, 5.0),
}
"""The recipe has the first of each of `IN_RECIPE`, and the first command has those of the others."""
IN_RECIPE = ("optimizer.lr", "batch.global_size", "data.train")


def typed(settings):
    return [f"{key}={json.dumps(value)}".replace('"', "") for key, value in settings.items()]


def start(run, source, *arguments, amend=False, until):
    """What `maskwork train` makes of the settings, without data or a model: the run as it is saved at step `until`."""
    command, run = read_command(source, arguments), run and replace(run, amend=amend)
    recipe = with_vocab_size(resolve(command, Facts(stored=run)), 100)
    texts = {source.origin: Path(source.path).name for source in sources_of(recipe.to_come)}
    recipe = with_places(recipe, run, texts) if run else recipe
    config = recipe.settings
    config.out.mkdir(exist_ok=True)
    (config.out / "config.yaml").write_text(dump_config(config))
    return StoredRun(
        config.out,
        stored_phases(config.model_dump(mode="json"), config.model.family, config.out),
        step=until,
        amend=False,
        batches=until,
        fingerprints=texts | dict(run.fingerprints if run else {}),
        digests=dict(run.digests if run else {}) | record_of(command, run, recipe),
        missing=frozenset(source.path for source in config.data.train),
    )


def settings_by_step(folder):
    """Those of the run's config.yaml, started afresh."""
    phases = recipe_of(yaml.load((folder / "config.yaml").read_text(), yaml.CSafeLoader)).phases
    flat = {phase.start: dotted(phase.config.model_dump(mode="json")) for phase in phases}
    for values in flat.values():
        values["data.train"] = values["data.train"][0]["path"]
    return [{key: flat[in_force(phases, step).start][key] for key in CHOICES} for step in range(1, STEPS + 1)]


@pytest.mark.parametrize("seed", range(6))
def test_a_given_key_holds_and_the_same_command_twice_means_the_same(seed, tmp_path):
    rng, out, recipe = random.Random(seed), tmp_path / "run", tmp_path / "recipe.yaml"
    first = {key: values[0] for key, values in CHOICES.items()}
    planned = {
        step: {key: rng.choice(CHOICES[key][1:]) for key in rng.sample(sorted(CHOICES), 3)}
        for step in sorted(rng.sample(range(1, 30), 3))
    }
    phases = [{"after_step": step, **changes} for step, changes in planned.items()]
    top = {"extends": "llama-tiny", "train.steps": STEPS, **{key: first[key] for key in IN_RECIPE}}
    recipe.write_text(yaml.safe_dump(top | {"phases": phases}))
    in_recipe = {*IN_RECIPE, *(key for changes in planned.values() for key in changes)}
    expected = [dict(first) for _ in range(STEPS)]

    def holds(changes, after, from_recipe=True):
        """Until a planned phase sets the key. A run's config.yaml lists only what a phase changes."""
        for key, value in changes.items():
            setting = (step for step in planned if step > after and key in planned[step])
            end = next((at for at in setting if from_recipe or expected[at][key] != expected[at - 1][key]), STEPS)
            for step in range(after, end):
                expected[step][key] = value

    for step, changes in planned.items():
        holds(changes, step)
    given = {key: value for key, value in first.items() if key not in IN_RECIPE}
    run = start(None, recipe, f"out={out}", *typed(given), "checkpoint.keep=9", until=rng.randint(1, 8))
    through_recipe, last = seed % 2, dict(given)

    for number in range(5):
        # A value that was the last one typed for its key would be the same command again.
        changes = {
            key: rng.choice([value for value in CHOICES[key] if value != last.get(key, ...)])
            for key in rng.sample(sorted(CHOICES), 2)
        }
        last |= changes
        if through_recipe:  # The recipe's own keys are given too, so those that were amended must be typed again.
            source, arguments = recipe, typed({key: last[key] for key in last.keys() & in_recipe} | changes)
        else:
            source, arguments = out / "config.yaml", typed(changes)
        now = expected[run.step]
        deciding = [key for key in changes if changes[key] != now[key] and not key.startswith(("train.", "data.train"))]
        if deciding:
            with pytest.raises(UserError, match=deciding[0]):
                start(run, source, f"out={out}", *arguments, until=run.step)
        if branches := rng.random() < 0.3:
            arguments.append(f"train.branch_from={out}")
            out = tmp_path / f"branch-{number}"
        holds(changes, run.step, through_recipe)
        for amend in (True, not branches and rng.random() < 0.5):
            run = start(run, source, f"out={out}", *arguments, amend=amend, until=run.step + rng.randint(1, 5))
            assert settings_by_step(out) == expected, (number, arguments)
    assert run.phases[0].config.checkpoint.keep == 9


def test_a_phase_s_value_can_be_amended_back_to_the_file_s_first(tmp_path):
    recipe = {"model.family": "gpt", "out": tmp_path, "data.train": "a", "optimizer.lr": 0.5}
    recipe["phases"] = [{"after_step": 2, "optimizer.lr": 0.1}]
    run = start(None, recipe, until=4)
    for _ in range(2):
        run = start(run, recipe, "optimizer.lr=0.5", amend=True, until=run.step + 2)
        assert [(phase.start, phase.config.optimizer.lr) for phase in run.phases] == [(0, 0.5), (2, 0.1), (4, 0.5)]


def test_a_budget_in_tokens_is_counted_alike_at_every_start(tmp_path):
    ramp = "phases=[{after_tokens: 640, batch.global_size: 8}]"
    first = ("gpt-tiny", f"out={tmp_path}/run", "data.train=a", "data.seq_len=16", "train.tokens=2560", ramp)
    run = start(None, *first, "batch.global_size=4", until=15)
    for step in (20, 25):
        run = start(run, *first, "batch.global_size=2", amend=True, until=step)
        assert run.phases[0].config.train.steps == 10 + 5 + (2560 - 640 - 5 * 8 * 16) // (2 * 16)


def test_a_preset_gives_only_defaults_but_another_preset_is_given(tmp_path):
    place = (f"out={tmp_path}/run", "data.train=a")
    own = {"optimizer.lr": 0.5, "model.layers": 1, "train.steps": 70, "checkpoint.every": 7, "train.valid_every": 0}
    run = start(None, "bert-base", *place, *typed(own), "train.stop_at=5", "parallel.zero=3", until=5)
    again = start(run, "bert-base", *place, "optimizer.clip=0.3", amend=True, until=6)
    values = dotted(again.phases[-1].config.model_dump())
    assert {key: values[key] for key in own} == own and values["optimizer.clip"] == 0.3
    assert (values["train.stop_at"], values["parallel.zero"]) == (None, 1)
    with pytest.raises(UserError, match=r"data\.seq_len was 512, now 128"):
        start(run, "bert-base-phased", *place, *typed(own), until=6)
    with pytest.raises(UserError, match=r"model\.width was 768, now 1024"):
        start(replace(run, digests={}), "bert-large", *place, *typed(own), until=6)


def test_a_preset_s_phases_go_on_under_the_same_arguments(tmp_path):
    command = ("bert-base-phased", f"out={tmp_path}/run", "data.train=a", "data.seq_len=64")
    began = start(None, *command, until=950_000)
    for run in (began, replace(began, digests={})):  # An earlier release kept no record of the command.
        assert start(run, *command, amend=True, until=950_001).phases == began.phases


@pytest.mark.parametrize("family", ["bert", "unilm"])
def test_another_objective_through_the_run_s_own_file(family, tmp_path):
    out = tmp_path / "run"
    run = start(None, f"{family}-tiny", f"out={out}", "data.train=a", until=2)
    run = start(run, out / "config.yaml", "objective.mask_rate=0.2", amend=True, until=4)
    for setting in ("objective.name=masked_diffusion", "objective.cut_rate=0.5"):
        run = start(run, out / "config.yaml", setting, amend=True, until=run.step + 2)
    assert [phase.start for phase in run.phases[:-2]] == [0, 2, 4, 6]  # The last two are the preset's.
    assert (run.phases[-1].config.objective.name, run.phases[-1].config.objective.cut_rate) == ("masked_diffusion", 0.5)


@pytest.mark.parametrize(
    ("preset", "first", "again", "kept"),
    [
        ("bert-tiny", ["train.tokens=3M", "data.valid={a.b: v}"], ["train.tokens=3M", "data.valid={a.b: v}"], None),
        ("xlnet-tiny", ["train.steps=20"], ["train.steps=20"], None),
        ("gpt-tiny", ["model.layers=1", "data.valid=v"], [], "model.layers, data.valid.v.path"),
        ("gpt-tiny", ["objective.name=fill_in_the_middle"], [], "objective.name"),
        ("bert-tiny", ["objective.name=masked_diffusion"], ["objective.cut_rate=0.5"], None),
    ],
)
def test_the_log_names_what_a_run_keeps(preset, first, again, kept, tmp_path, caplog):
    place = [f"out={tmp_path}/run", "data.train=a"]
    run, command = (
        replace(start(None, preset, *place, *first, until=2), amend=True),
        read_command(preset, place + again),
    )
    with caplog.at_level("INFO", "maskwork"):
        log_kept(command, run, resolve(command, Facts(stored=run)))
    assert f"keeps its own {kept}" in caplog.text if kept else "keeps its own" not in caplog.text


def test_a_stored_run_does_not_decide_what_code_runs(tmp_path):
    place = (f"out={tmp_path}/run", "data.train=a")
    own = start(None, "gpt-tiny", *place, until=2)
    phases = [replace(own.phases[0], config=own.phases[0].config.changed(objective={"name": "unknown:code"}))]
    with pytest.raises(UserError, match=r"unknown:code\. To run that code, name it yourself"):
        start(replace(own, phases=phases), "gpt-tiny", *place, until=3)


def test_precision_spikes_and_skipped_batches_are_recorded_with_their_steps(corpus, trained, tmp_path):
    def command(*settings):
        return tiny("gpt", corpus, run, "train.steps=8", *settings)

    run = tmp_path / "run"
    launch(*command("train.stop_at=3", "train.skip_batches=[[2, 3]]", "checkpoint.every=1", "checkpoint.keep=9")).ok()
    assert_refused(command("train.skip_batches=[[4, 7]]"), run, "has trained up to batch 5")
    later = command("train.precision=bf16", "train.spike_factor=3", "train.skip_batches=[[7, 7]]")
    log = launch(*later, "train.stop_at=6").ok().err
    assert 'train.precision was "fp32", now "bf16"' in log and "keeps its own" in log
    launch(*command()).ok()
    stored = yaml.safe_load((run / "config.yaml").read_text())
    assert (stored["train"]["precision"], stored["train"]["skip_batches"]) == ("fp32", [[2, 3], [7, 7]])
    assert stored["phases"] == [{"after_step": 3, "train": {"precision": "bf16", "spike_factor": 3}}]
    assert CheckpointDir(run).steps() == list(range(1, 9))
    assert "Finished at step 8" in launch("train", run / "config.yaml", f"out={tmp_path / 'replayed'}").ok().out
    assert_same_run(tmp_path / "replayed", run, tolerance=0)
    maskwork.load(run).export(tmp_path / "export")
    assert "| After step 3 | `train.precision=bf16`" in (tmp_path / "export/README.md").read_text()


def test_a_finished_run_takes_its_last_command_again_and_its_first_text_may_move(corpus, tmp_path):
    for name, texts in (("second", documents()[40:50]), ("third", documents()[50:60])):
        (tmp_path / f"{name}.txt").write_text("\n\n".join(texts))
    first, run = shutil.copytree(corpus, tmp_path / "first"), tmp_path / "run"
    phases = f"phases=[{{after_step: 1, data.train: {tmp_path}/second.txt}}]"
    launch(*tiny("gpt", first, run, phases, "train.stop_at=2")).ok()
    (tmp_path / "elsewhere").mkdir()
    moved = first.rename(tmp_path / "elsewhere/first")
    launch(*tiny("gpt", moved, run, phases, "train.stop_at=3")).ok()
    for _ in range(2):
        launch(*tiny("gpt", tmp_path / "third.txt", run, phases, "--amend")).ok()
    read = [Path(source).name for line in history(run)[1:] for source in line["source_loss"]]
    assert read == ["second.txt"] * 2 + ["third.txt"] * 3
    assert yaml.safe_load((run / "config.yaml").read_text())["data"]["train"][0]["path"] == str(moved)


def test_a_store_is_not_dropped_unasked(corpus, tmp_path):
    launch(*tiny("gpt", corpus, tmp_path / "run", f"checkpoint.remote=file://{tmp_path}/store", "train.stop_at=1")).ok()
    assert_refused(tiny("gpt", corpus, tmp_path / "run"), tmp_path / "run", "checkpoint.remote=null")
    launch(*tiny("gpt", corpus, tmp_path / "run", "checkpoint.remote=null", "train.stop_at=2")).ok()


def test_fine_tuning_keeps_what_is_left_out_too(trained, tmp_path):
    command = finetuning(trained("gpt"), tmp_path)
    launch(*command, "checkpoint.every=1", "checkpoint.keep=9", "optimizer.clip=0.3", "train.stop_at=2").ok()
    launch(*command, "train.precision=bf16").ok()
    assert CheckpointDir(tmp_path / "tuned").steps() == [1, 2, 3, 4]
    stored = yaml.safe_load((tmp_path / "tuned/config.yaml").read_text())
    assert stored["phases"] == [{"after_step": 2, "train": {"precision": "bf16"}}]
