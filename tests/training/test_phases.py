"""A run with phases is one run: on any layout, across stops, and however its phases came about."""

import functools
import json
import math
import shutil
import signal

import pytest
import torch
import yaml

from maskwork.data_pipeline.loader.sources import CorpusSource
from maskwork.runs.directory import CheckpointDir
from maskwork.runs.models import open_model
from maskwork.training.checkpointer import CheckpointManager
from tests.corpus import documents, tiny
from tests.ranks import assert_same_run, history, launch
from tests.runs.test_run_folder import assert_refused, contents
from tests.simulated_cuda import SimulatedGpu
from tests.training.test_resume import final_state

COMMON = ("train.steps=9", "checkpoint.every=1", "checkpoint.keep=1", "checkpoint.keep_every=4")
OBJECTIVES = {"xlnet": ({"bi_data": False}, {"num_predict": 3}), "t5": ({"name": "prefix_lm"}, {"name": "ul2"})}


@pytest.fixture(scope="module")
def recipe(corpus, tmp_path_factory):
    """`recipe(family)` is the second and the third phase, as dotted keys. The third's lanes resume at the second's."""
    other = tmp_path_factory.mktemp("other") / "other.txt"
    other.write_text("\n\n".join(documents()[40:60]))

    def phases(family):
        second, third = OBJECTIVES[family]
        sources = [{"path": str(other), "weight": 1}, {"path": str(corpus), "weight": 2}]
        return {
            3: {
                "data.seq_len": 30,
                "batch.global_size": 8,
                "data.train": sources,
                "objective": second,
                "optimizer.lr": 0.01,
            },
            6: {
                "data.seq_len": 24,
                "objective": third,
                "model.dropout": 0.3,
                "optimizer.clip": 0.5,
                "optimizer.lr": 0.002,
            },
        }

    return phases


def written(phases):
    return f"phases={json.dumps([{'after_step': step, **changes} for step, changes in phases.items()])}"


def overrides(changes):
    return [f"{key}={json.dumps(value)}" for key, value in changes.items()]


@pytest.fixture(scope="module")
def command(corpus, recipe):
    return lambda family, out, *more: tiny(family, corpus, out, *COMMON, written(recipe(family)), *more)


@pytest.fixture(scope="module")
def whole(command, tmp_path_factory):
    @functools.cache
    def run(family):
        out = tmp_path_factory.mktemp(family) / "run"
        (out.parent / "log").write_text(launch(*command(family, out)).ok().err)
        return out

    return run


def test_each_phase_takes_effect(whole, trained, cli, tmp_path):
    run = whole("xlnet")
    lines, log = history(run), (run.parent / "log").read_text()
    assert [line["phase"] for line in lines] == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert [line["tokens"] for line in lines] == [12 * 21] * 3 + [8 * 30] * 3 + [8 * 24] * 3
    assert [lines[step]["lr"] for step in (1, 3, 6)] == pytest.approx([0.003, 0.00950484, 0.00077748], rel=1e-5)
    assert len({name for line in lines[3:] for name in line["source_loss"]}) == 2
    assert lines[2]["valid_loss"] == history(trained("xlnet"))[2]["valid_loss"]
    assert "9 steps and 2,052 tokens" in log and "Phase 2, steps 4 to 6: 8 rows of 30" in log and "Passes over" in log
    assert CheckpointDir(run).steps() == [4, 8, 9]
    assert open_model(run).run_config.data.seq_len == 24 and open_model(run).config.dropout == 0.3
    assert cli("report", run, "--out", tmp_path / "report.html").status == 0
    assert "data.seq_len=30, batch.global_size=8" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("family", "ranks", "layout", "gpu"),
    [
        ("xlnet", 4, ("parallel.tensor=2", "parallel.pipeline=2", "batch.micro_size=3"), False),
        pytest.param("xlnet", 2, ("parallel.zero=3",), False, marks=pytest.mark.slow),
        pytest.param("xlnet", 2, ("parallel.pipeline=2",), True, marks=pytest.mark.slow),
        pytest.param(
            "t5", 2, ("parallel.zero=2", "parallel.offload=true", "batch.micro_size=2"), False, marks=pytest.mark.slow
        ),
    ],
)
def test_a_layout_does_not_change_it(family, ranks, layout, gpu, command, whole, tmp_path):
    launch(*command(family, tmp_path, *layout), ranks=ranks, gpu=SimulatedGpu(bf16=False) if gpu else None).ok()
    assert_same_run(tmp_path, whole(family))


def die_after_the_next_save(rank):
    """The step after the checkpoint is done and recorded, and then lost."""
    save, saves = CheckpointManager.save, iter([True, False])

    def save_once(self, *arguments):
        save(self, *arguments) if next(saves) else signal.raise_signal(signal.SIGKILL)

    CheckpointManager.save = save_once


@pytest.mark.slow
def test_killed_and_resumed_elsewhere_around_each_boundary(command, whole, tmp_path):
    layouts = [(1,), (2, "parallel.zero=3"), (2, "parallel.pipeline=2"), (2, "parallel.tensor=2")] * 2
    launch(*command("xlnet", tmp_path, "train.stop_at=1")).ok()
    for step, (ranks, *layout) in zip(range(2, 8), layouts, strict=False):
        arguments = command("xlnet", tmp_path, *layout, "checkpoint.background=false")
        assert -signal.SIGKILL in launch(*arguments, ranks=ranks, before=die_after_the_next_save).statuses
        assert CheckpointDir(tmp_path).steps()[-1] == step
    launch(*command("xlnet", tmp_path)).ok()
    assert_same_run(tmp_path, whole("xlnet"))
    torch.testing.assert_close(final_state(tmp_path), final_state(whole("xlnet")), atol=2e-4, rtol=1e-3)


def test_amended_replayed_and_branched_runs_equal_it(corpus, recipe, whole, tmp_path):
    amended, (second, third) = tmp_path / "amended", recipe("xlnet").values()
    launch(*tiny("xlnet", corpus, amended, *COMMON, "train.stop_at=3")).ok()
    changed = tiny("xlnet", corpus, amended, *COMMON, *overrides(second))
    assert_refused(changed, amended, "optimizer.lr was 0.003, now 0.01\nAdd --amend to continue with them after step 3")
    launch(*changed, "train.stop_at=5", "--amend").ok()
    launch(*changed, "train.stop_at=6").ok()  # It now agrees with the run.
    # The top-level keys of this command count, although the phase in config.yaml sets them too.
    third |= {f"objective.{key}": value for key, value in third.pop("objective").items()}
    launch("train", amended / "config.yaml", "train.stop_at=null", *overrides(third), "--amend").ok()
    assert_same_run(amended, whole("xlnet"), tolerance=0)
    stored, planned = (yaml.safe_load((run / "config.yaml").read_text()) for run in (amended, whole("xlnet")))
    assert stored | {"out": ""} == planned | {"out": ""} and [each["after_step"] for each in stored["phases"]] == [3, 6]

    launch("train", amended / "config.yaml", f"out={tmp_path / 'replayed'}").ok()
    assert_same_run(tmp_path / "replayed", whole("xlnet"), tolerance=0)

    before, origin = contents(amended), CheckpointDir(amended).path(4)
    branch = ("train", amended / "config.yaml", f"train.branch_from={origin}", f"out={tmp_path / 'branch'}")
    launch(*branch).ok()
    assert_same_run(tmp_path / "branch", whole("xlnet"), tolerance=0)
    assert contents(amended) == before
    assert_refused((*branch, f"out={amended}"), amended, "no branch from")


def test_a_cooldown_needs_its_run_only_to_begin(corpus, trained, tmp_path):
    run = shutil.copytree(trained("gpt", "optimizer.schedule=constant"), tmp_path / "run")
    cooldown = (f"train.branch_from={run}", "train.steps=10", "optimizer.schedule=wsd", "optimizer.decay=4")
    launch(*tiny("gpt", corpus, tmp_path / "cooled", *cooldown, "train.stop_at=7")).ok()
    shutil.rmtree(run)
    launch(*tiny("gpt", corpus, tmp_path / "cooled", *cooldown)).ok()
    assert [line["lr"] / 0.003 for line in history(tmp_path / "cooled")[5:]] == pytest.approx([1, 1, 0.75, 0.5, 0.25])
    launch("train", tmp_path / "cooled/config.yaml", "train.branch_from=null", f"out={tmp_path / 'replayed'}").ok()
    assert_same_run(tmp_path / "replayed", tmp_path / "cooled", tolerance=0)


def test_a_longer_run_warms_up_again_and_can_be_replayed(corpus, trained, tmp_path):
    run = shutil.copytree(trained("gpt"), tmp_path / "run")
    longer = tiny("gpt", corpus, run, "train.steps=20")
    assert "warms up again" in launch(*longer, "train.stop_at=8").ok().err
    launch(*longer, "train.stop_at=15").ok()  # The same command, in the middle of that warm-up.
    rates = [line["lr"] for line in history(run)]
    scheduled = [0.003 * (1 + math.cos(math.pi * (step - 3) / 18)) / 2 for step in range(7, 16)]
    climb = [rates[5] + min(1, done / 8) * (rate - rates[5]) for done, rate in enumerate(scheduled, start=1)]
    assert rates[6:] == pytest.approx(climb) and rates[6] < 2 * rates[5] < scheduled[0]
    launch(*tiny("gpt", corpus, run, "train.steps=18", "optimizer.start_step=15", "--amend")).ok()
    assert [line["lr"] for line in history(run)[15:]] == pytest.approx([0.0015, 0.003, 0.003])
    launch("train", run / "config.yaml", f"out={tmp_path / 'replayed'}").ok()
    assert_same_run(tmp_path / "replayed", run, tolerance=0)


def log_the_text(rank):
    read = CorpusSource.read

    def logged(self, lane, objective, rng):
        example, cursor = read(self, lane, objective, rng)
        for at in range(lane.cursor, cursor):
            print(self.corpus.name, self.lanes.locate(lane.row, at, False).offset)
        return example, cursor

    CorpusSource.read = logged


def test_a_source_that_returns_goes_on_where_it_was(corpus, tmp_path):
    (other := tmp_path / "other.txt").write_text("\n\n".join(documents()[40:60]))
    phases = {2: {"data.train": str(other), "batch.global_size": 5}, 4: {"data.train": str(corpus), "data.seq_len": 9}}
    arguments = tiny("gpt", corpus, tmp_path / "run", written(phases), "checkpoint.every=1")
    arguments.append("data.workers=0")  # Workers read ahead, and drop what no step has taken.
    read = launch(*arguments, "train.stop_at=4", before=log_the_text).ok().out.splitlines()[:-1]
    other.unlink()  # Its phase is over.
    read += launch(*arguments, before=log_the_text).ok().out.splitlines()[:-1]
    assert len(set(read)) == len(read) == pytest.approx(2 * (12 * 21 + 5 * 21 + 5 * 9), abs=10)  # Less start tokens.


def test_a_later_phase_is_checked_before_the_first_step(corpus, tmp_path):
    for changes, message in (
        ({"batch.global_size": 3}, "after step 5: 2 data-parallel ranks do not divide"),
        ({"data.train": str(tmp_path / "missing")}, "missing does not exist"),
        ({"data.seq_len": 20000}, "fewer than one batch"),
    ):
        ended = launch(*tiny("gpt", corpus, tmp_path / "run", written({5: changes})), ranks=2)
        assert ended.status == 2 and message in ended.err and not history(tmp_path / "run")


def test_named_sets_are_scored_whole_and_before_the_first_step(corpus, trained, cli, tmp_path):
    (news := tmp_path / "news.txt").write_text(" ".join(reversed(documents()[3][:1500].split())))
    settings = (
        f"model.init_from={trained('gpt')}",
        f"data.valid={{news: {news}, own: {corpus}}}",
        "batch.global_size=8",
    )
    # Three replicas do not divide the first phase's batch, whose rows validation keeps.
    later = written({3: {"batch.global_size": 6, "data.seq_len": 9}})
    arguments = tiny(
        "gpt", corpus, tmp_path / "run", *settings, later, "train.valid_batches=null", "optimizer.lr=0", "--json"
    )
    assert "Before training: held-out loss" in launch(*arguments, "train.stop_at=3").ok().err
    summary = json.loads(launch(*arguments, ranks=3).ok().out)
    first, *_, last = history(tmp_path / "run")
    alone = json.loads(cli("evaluate", "lm", trained("gpt"), "--data", news, "--json").out)
    held_out = json.loads(cli("evaluate", "lm", trained("gpt"), "--data", corpus, "--json").out)
    expected = pytest.approx({"news": alone["loss"], "own": held_out["loss"]}, rel=1e-5)
    assert last["valid_loss_by_set"].pop("phase 2") > 0
    assert first["first_valid_loss_by_set"] == expected and last["valid_loss_by_set"] == expected
    assert summary["first_valid_loss"] == pytest.approx((alone["loss"] + held_out["loss"]) / 2, rel=1e-5)
