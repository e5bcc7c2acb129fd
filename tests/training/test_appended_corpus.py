"""Runs whose corpus is appended to, each against a run that saw no append or was never stopped."""

import json
import shutil
from pathlib import Path

import pytest

from maskwork.config.loading import load_command
from maskwork.planning.amendment import stored_phases
from maskwork.planning.facts import StoredRun
from maskwork.planning.recipe import Recipe
from maskwork.planning.resuming import record_of
from maskwork.runs.run import Run
from tests.corpus import documents, tiny
from tests.data_pipeline.prepare.support import pages, write
from tests.marks import EXHAUSTIVE
from tests.ranks import assert_same_run, launch

PHASES = "phases=[{after_step: 3, batch: {global_size: 6}}, {after_step: 6, data: {seq_len: 13}}]"
MIXTURE = "data.train=[{path: text}, {path: other}]"


@pytest.fixture
def append(cli, corpus, tmp_path, monkeypatch):
    """The working folder has the corpora `text` and `other`. This appends a file of this name to the first."""
    monkeypatch.chdir(tmp_path)

    def prepare(name, texts, *options):
        ended = cli("data", "prepare", write(Path(name), texts), *options)
        assert ended.status == 0, ended.err

    prepare("a.jsonl", documents()[:12], "--out", "text", "--tokenizer", corpus)
    prepare("other.jsonl", documents()[12:20], "--out", "other", "--tokenizer", corpus)
    return lambda name: prepare(name, pages(70, seed=name), "--out", "text", "--append")


@pytest.fixture
def files_read(cli):
    def read(run, *steps):
        shown = [cli("data", "preview", run, "--step", step, "--json") for step in steps]
        assert not any(each.status for each in shown), [each.err for each in shown]
        rows = (row for each in shown for row in json.loads(each.out)["examples"])
        return {Path(origin["file"]).name for row in rows for origin in row["documents"]}

    return read


def train(out, *more):
    return launch(*tiny("gpt", "text", out, "train.steps=9", "checkpoint.every=2", "checkpoint.keep=9", *more)).ok()


def from_config(run, *more):
    return launch("train", f"{run}/config.yaml", "train.stop_at=null", *more).ok()


@pytest.mark.slow
def test_the_settings_of_a_run_from_before_an_append_give_that_run_again(append):
    train("run", MIXTURE, PHASES)
    append("b.jsonl")
    from_config("run", "out=afresh")
    assert_same_run("afresh", "run", tolerance=0)
    from_config("run", "out=branch", "train.branch_from=run/checkpoints/step-00000002")
    assert_same_run("branch", "run", tolerance=0)


@pytest.mark.parametrize("first", [pytest.param(each, marks=EXHAUSTIVE) for each in ([], ["b.jsonl"])])
def test_planned_phases_keep_their_version_when_the_corpus_grows_and_moves(first, append, files_read):
    for name in first:
        append(name)
    train("unbroken", PHASES)
    train("run", PHASES, "train.stop_at=2")
    append("c.jsonl")
    train("run", PHASES, "train.stop_at=4")
    from_config("run", "train.stop_at=5")
    Path("text").rename("moved")
    train("run", PHASES, "data.train=moved")
    assert_same_run("run", "unbroken", tolerance=0)
    assert files_read("run", 1, 4, 9) == {"a.jsonl", *first}


@pytest.mark.parametrize("sources", [pytest.param(each, marks=EXHAUSTIVE) for each in ("data.train=text", MIXTURE)])
def test_an_amendment_holds_in_later_phases_and_in_a_branch_from_either_side(sources, append, files_read, cli):
    train("run", sources, PHASES, "train.stop_at=2")
    append("b.jsonl")
    from_config("run", "train.stop_at=4", "--amend")
    append("c.jsonl")
    train("run", sources, PHASES, "train.stop_at=7")
    from_config("run")
    assert "b.jsonl" not in files_read("run", 1, 2) and "c.jsonl" not in files_read("run", *range(3, 10))
    assert all("b.jsonl" in files_read("run", *steps) for steps in ((3,), (4, 5, 6), (7, 8, 9)))
    for step in (2, 4):
        from_config("run", f"out=branch-{step}", f"train.branch_from=run/checkpoints/step-{step:08d}")
        assert_same_run(f"branch-{step}", "run", tolerance=0)
    from_config("run", "train.steps=12", "--amend")
    assert "c.jsonl" in files_read("run", 10, 11, 12)
    shutil.rmtree("run/checkpoints/step-00000002")
    ended = cli("evaluate", "lm", "run", "--data", "text", "--json")
    assert ended.status == 0, ended.err


@pytest.mark.slow
@pytest.mark.exhaustive
def test_pairs_are_taken_up_by_an_amendment(cli, corpus, files_read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def prepare(name, *options):
        pairs = ({"q": text[:20], "d": text[20:]} for text in pages(60, seed=name, length=9))
        Path(name).write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        assert cli("data", "prepare", name, "--out", "text", "--input", "q", "--target", "d", *options).status == 0

    command = tiny("bert", "text", "run", "objective.name=contrastive")
    prepare("a.jsonl", "--tokenizer", corpus)
    launch(*command, "train.stop_at=1").ok()
    prepare("b.jsonl", "--append")
    launch(*command, "train.stop_at=2").ok()
    launch(*command, "--amend").ok()
    assert files_read("run", 1, 2) == {"a.jsonl"} and files_read("run", 3, 4) == {"a.jsonl", "b.jsonl"}


def test_a_checkpoint_from_before_sources_had_appends_still_knows_since_when_its_sources_were_given():
    """Or the same command again would put its first sources in the place of a later phase's."""
    folder = Path(__file__).parents[1] / "stored" / "3" / "run"
    manifest = Run(folder).newest_unverified().manifest
    phases = stored_phases(manifest.config, "llama", folder)
    run = StoredRun(folder, phases, manifest.progress.step, amend=False, digests=manifest.digests)
    record = record_of(load_command("llama-tiny", ["data.train=corpus"]), run, Recipe(phases))
    assert record["given data.train"] == manifest.digests["given data.train"]
