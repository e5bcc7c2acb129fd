"""A command goes on with the same run, or is refused and leaves the folder as it was."""

import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest

import maskwork
from maskwork.checkpoint import format as checkpoint_format
from maskwork.config import read_settings
from maskwork.config.run import decides_the_run
from maskwork.data_pipeline.tokenizer.training import train_tokenizer
from maskwork.errors import UserError
from maskwork.planning.amendment import changed_settings, stored_phases
from maskwork.runs.directory import CheckpointDir
from maskwork.runs.models import open_model
from maskwork.tasks.classify import ClassifyTask
from maskwork.training import checkpointer
from tests.corpus import documents, tiny
from tests.ranks import Job, assert_same_run, history, launch, wait_for
from tests.recipes import settings_of
from tests.tasks.support import QUICK, labelled


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def assert_refused(arguments, run, message):
    before = contents(run)
    ended = launch(*arguments)
    assert ended.status == 2 and message in ended.err, ended.err
    assert contents(run) == before


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained("gpt"), tmp_path / "run")


def resolved(*overrides):
    return settings_of(read_settings("t5-tiny", ["data.train=a", "out=run", *overrides]))


def test_stored_settings_get_todays_defaults_before_they_are_compared():
    now = resolved("objective={name: mixture, parts: [{name: span_corruption}]}")
    stored = now.model_dump(mode="json")
    del stored["model"]["head_size"], stored["optimizer"]["name"], stored["optimizer"]["eps"]
    del stored["objective"]["parts"][0]["mean_span"]
    stored = stored_phases(stored, "t5", Path("run"))[0].config
    assert changed_settings(stored, now) == {}
    assert changed_settings(stored, now.changed(optimizer={"eps": 1e-3})) == {"optimizer.eps": (1e-8, 1e-3)}


def test_changes_are_listed_by_dotted_key():
    stored = resolved()
    changes = changed_settings(stored, resolved("data.train=[{path: b, weight: 2}]", "train.steps=7", "seed=1"))
    assert changes == {
        "seed": (0, 1),
        "train.steps": (1000, 7),
        "data.train[0].path": ("a", "b"),
        "data.train[0].weight": (None, 2),
    }
    assert list(filter(decides_the_run, changes)) == ["seed", "data.train[0].weight"]
    assert changed_settings(stored, resolved("data.train=[a, b]")) == {"data.train": (["a"], ["a", "b"])}
    foreign = stored.changed(model={"family": "never_imported:FAMILY"}).model_dump(mode="json")
    with pytest.raises(UserError, match=r'model\.family was "never_imported:FAMILY", now "t5"'):
        stored_phases(foreign, "t5", Path("run"))


def test_a_refusal_touches_nothing(run, corpus, tmp_path):
    (run / "STOP").touch()
    (run / "checkpoints/step-00000003.old").mkdir()
    (run / "checkpoints/step-00000009").mkdir()  # damaged
    (run / "data").mkdir(exist_ok=True)
    (other := tmp_path / "other.txt").write_text("".join(documents()[:9]))
    both = f"data.train=[{corpus}, {other}]"
    assert_refused(tiny("gpt", corpus, run, both), run, f'data.train was ["{corpus}"], now ["{corpus}", "{other}"]')
    assert_refused(tiny("gpt", other, run), run, "The data is not what")


def test_a_run_whose_checkpoints_have_gone_does_not_start_over(run, corpus, tmp_path):
    shutil.move(run / "checkpoints", tmp_path / "elsewhere")
    assert_refused(tiny("gpt", corpus, run), run, "has saved before")
    (run / "checkpoints").mkdir()  # As a mount point without its disk, after a job that was killed.
    (run / "status.json").write_text('{"state": "running", "restarts": 0}')
    assert_refused(tiny("gpt", corpus, run), run, "has saved before")
    (run / "checkpoints").rmdir()
    (run / "status.json").unlink()
    (run / "checkpoints").symlink_to(tmp_path / "not-mounted")
    assert_refused(tiny("gpt", corpus, run), run, "not-mounted")


def test_no_line_of_the_history_is_lost(run, corpus):
    first, *rest = (run / "metrics.jsonl").read_text().splitlines()
    kept = "\n".join([first, "", "# a note", *rest])
    (run / "metrics.jsonl").write_text(kept)
    launch(*tiny("gpt", corpus, run, "train.steps=8", "checkpoint.every=1")).ok()
    lines = (run / "metrics.jsonl").read_text().splitlines()
    assert lines[:-2] == kept.split("\n") and [json.loads(line)["step"] for line in lines[-2:]] == [7, 8]
    shutil.rmtree(CheckpointDir(run).path(8))
    assert_refused(tiny("gpt", corpus, run, "--amend"), run, "has reached step 7")
    assert "has reached step 7" in launch(*tiny("gpt", corpus, run)).ok().err
    assert (run / "metrics.dropped.jsonl").read_text() == lines[-1] + "\n"


def test_a_finished_run_keeps_its_length(run, corpus):
    assert "has reached step 6" in launch(*tiny("gpt", corpus, run, "train.steps=3")).ok().err
    assert read_settings(run / "config.yaml")["train"]["steps"] == 6


@pytest.mark.parametrize("name", ["metrics.jsonl", "checkpoints/step-00000006/manifest.json"])
def test_no_result_replaces_a_file_of_a_run(name, run, cli):
    before = contents(run)
    assert cli("report", run, "--out", run / name).status == 2
    assert "part of the run" in cli("evaluate", "qa", run, "--data", "x", "--predictions", run / name).err
    assert contents(run) == before


def test_a_tokenizer_is_tied_to_its_checkpoint(run, corpus):
    (run / "tokenizer.json").write_text(train_tokenizer(documents()[:5], 500).to_str())
    with pytest.raises(UserError, match="is not the one that"):
        maskwork.load(run).generate(["The"])
    assert_refused(tiny("gpt", corpus, run), run, "is not the one that")


def test_a_run_needs_its_source_only_to_begin(run, corpus, trained, tmp_path):
    def command(out, source, *more):
        return tiny("gpt", corpus, tmp_path / out, f"model.init_from={source}", *more)

    launch(*command("whole", run)).ok()
    launch(*command("broken", run, "train.stop_at=2")).ok()
    moved = run.rename(tmp_path / "moved")
    launch(*command("broken", run, "train.stop_at=4")).ok()
    assert_refused(command("broken", tmp_path / "whole"), tmp_path / "broken", f"began from {run}")
    launch(*command("broken", moved)).ok()
    assert_same_run(tmp_path / "broken", tmp_path / "whole", tolerance=0)


def finetuning(model, folder, *more, valid=6):
    files = ("--train", labelled(folder / "train.csv", 16), "--valid", labelled(folder / "valid.csv", valid))
    return ("finetune", "classify", model, *files, "--out", folder / "tuned", *QUICK, "train.steps=4", *more)


def test_fine_tuning_goes_on_only_with_its_own_model_and_examples(run, trained, tmp_path):
    launch(*finetuning(run, tmp_path, "train.stop_at=2")).ok()
    shutil.rmtree(run)
    other = trained("gpt", "optimizer.lr=0", "model.dropout=0")
    assert_refused(finetuning(other, tmp_path), tmp_path / "tuned", f"began from {run}")
    assert_refused(finetuning(run, tmp_path, valid=7), tmp_path / "tuned", "other examples than those of --valid")
    launch(*finetuning(run, tmp_path)).ok()
    assert len(history(tmp_path / "tuned")) == 4


def lose_the_best_save(rank):
    """Step 2 scores best, and its save fails."""
    accuracies = iter([10, 20, 90, 15, 15])
    ClassifyTask.scores = lambda *arguments: {"accuracy": next(accuracies)}

    def write(folder, *arguments):
        if "step-00000002" in folder.name:
            raise OSError("No space left on device")
        return checkpoint_format.write_rank_file(folder, *arguments)

    checkpointer.write_rank_file = write


def test_a_failed_save_of_the_best_step_keeps_the_best_before_it(run, tmp_path):
    ended = launch(*finetuning(run, tmp_path, "train.valid_every=1", "--json"), before=lose_the_best_save).ok()
    assert "CHECKPOINT FAILED at step 2" in ended.err and json.loads(ended.out)["best_step"] == 1
    assert open_model(tmp_path / "tuned").checkpoint.manifest.progress.step == 1


def fill_the_logs_disk(rank):
    os.dup2(os.open("/dev/full", os.O_WRONLY), 2)
    os.dup2(2, 1)
    mock.patch("os.pwrite", side_effect=OSError(28, "No space left on device")).start()


def test_no_output_that_fails_ends_training(run, corpus):
    for name in ("tensorboard", "profiles"):
        shutil.rmtree(run / name, ignore_errors=True)
        (run / name).touch()
    launch(*tiny("gpt", corpus, run, "train.steps=8", "monitoring.profile=[7]"), before=fill_the_logs_disk).ok()
    assert CheckpointDir(run).steps() == [6, 8]


def not_under_nohup(rank):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


def test_a_terminal_that_closes_saves_the_run(run, corpus):
    with Job(*tiny("gpt", corpus, run, "train.steps=1M"), before=not_under_nohup) as job:
        wait_for(lambda: len(history(run)) > 6)
        job.signal(0, signal.SIGHUP)
        assert "Stopped by SIGHUP" in job.wait().ok().out
    assert CheckpointDir(run).steps()[-1] == len(history(run))
