"""Each fault is caused for real."""

import functools
import json
import math
import os
import resource
import shutil
import signal

import pytest
import torch

from maskwork.runs.directory import CheckpointDir
from tests.corpus import tiny
from tests.ranks import Job, assert_same_run, history, launch, wait_for
from tests.simulated_cuda.gpu import SimulatedGpu
from tests.training.test_resume import final_state

ENDLESS = ("train.steps=1000000", "train.valid_every=0", "checkpoint.every=0")


def status(run):
    return json.loads((run / "status.json").read_text())


@pytest.mark.parametrize("how", ["SIGTERM", "SIGUSR1", "STOP", "time limit"])
def test_all_ranks_save_at_one_step_and_exit_cleanly(how, corpus, tmp_path):
    with Job(
        *tiny("xlnet", corpus, tmp_path, *ENDLESS, *["train.time_limit=2"] * (how == "time limit")), ranks=2
    ) as job:
        if how != "time limit":
            wait_for(lambda: history(tmp_path))
            (tmp_path / "STOP").touch() if how == "STOP" else job.signal(1, getattr(signal, how))
        ended = job.wait().ok()
    steps = len(history(tmp_path))
    assert how in ended.out and CheckpointDir(tmp_path).steps() == [steps] and status(tmp_path)["state"] == "stopped"
    if how == "STOP":
        launch(*tiny("xlnet", corpus, tmp_path, *ENDLESS, f"train.stop_at={steps + 1}")).ok()
        assert len(history(tmp_path)) == steps + 1


def spoil(steps, factor, rank):
    """One element of one gradient, on the last rank alone."""
    from maskwork.models import Model

    forward = Model.forward

    def spoiled(model, run, *arguments):
        result = forward(model, run, *arguments)
        if run.training and run.values.step in steps and rank == int(os.environ["WORLD_SIZE"]) - 1:
            return result._replace(total=result.total * factor)
        return result

    Model.forward = spoiled


@pytest.mark.parametrize(
    "layout",
    [
        (2,),
        (2, "parallel.pipeline=2"),
        (2, "parallel.zero=3"),
        (2, "train.precision=bf16"),
        *(
            pytest.param(layout, marks=pytest.mark.slow)
            for layout in (
                (2, "parallel.zero=2", "train.precision=bf16"),
                (2, "parallel.zero=3", "train.precision=bf16"),
                (2, "parallel.offload=true"),
                (8, "parallel.tensor=2", "parallel.pipeline=2", "train.precision=bf16"),
            )
        ),
    ],
    ids=str,
)
def test_a_step_that_is_not_finite_changes_nothing(layout, corpus, tmp_path):
    ranks, *overrides = layout
    command = tiny("t5", corpus, tmp_path, *overrides, "checkpoint.every=1", "checkpoint.keep=9")
    poison = functools.partial(spoil, {3}, torch.inf)
    launch(*command, ranks=ranks, before=poison).ok()
    lines, states = history(tmp_path), []
    assert [bool(line.get("skipped")) for line in lines] == [False, False, True, False, False, False]
    assert (
        lines[2]["grad_norm"] is None
        and lines[5]["loss"] < lines[0]["loss"]
        and CheckpointDir(tmp_path).newest().manifest.progress.skipped == 1
    )
    for step in (6, 5, 4, 3):
        shutil.rmtree(CheckpointDir(tmp_path).path(step))
        states.append({name: tensor for name, tensor in final_state(tmp_path).items() if name != "lanes/cursors"})
    torch.testing.assert_close(states[-1], states[-2], atol=0, rtol=0)


def test_many_skipped_steps_stop_the_run(corpus, tmp_path):
    ended = launch(
        *tiny("gpt", corpus, tmp_path, "train.max_skipped=3"),
        ranks=2,
        before=functools.partial(spoil, range(2, 9), torch.nan),
    )
    assert ended.status == 4 and "3 steps in a row were skipped" in ended.err and status(tmp_path)["state"] == "failed"


def enlarge_t5s_feed_forward(rank):
    from maskwork.checkpoint.weights import InitialWeights

    read = InitialWeights.read
    InitialWeights.read = lambda weights, name, box: read(weights, name, box) * (1000 if "feed_forward" in name else 1)


def test_activations_past_the_range_of_fp16_stop_the_run_with_advice_and_bf16_trains(corpus, tmp_path):
    """Every weight fits fp16, but the feed-forward's output is about 1e9. No loss scale can help a forward pass."""

    def train(precision):
        settings = (f"train.precision={precision}", "train.steps=2", "train.max_skipped=2", "train.valid_every=0")
        command = tiny("t5", corpus, tmp_path / precision, *settings)
        return launch(*command, gpu=SimulatedGpu(), before=enlarge_t5s_feed_forward)

    train("bf16").ok()
    assert [math.isfinite(line["loss"]) and not line.get("skipped") for line in history(tmp_path / "bf16")] == [
        True
    ] * 2
    ended = train("fp16")
    assert ended.status == 4 and "set train.precision=bf16" in ended.err
    assert [line["loss"] for line in history(tmp_path / "fp16")] == [None, None]


def test_a_gradient_spike_is_skipped(corpus, tmp_path):
    settings = ("train.steps=13", "train.spike_factor=5", "checkpoint.every=1", "checkpoint.keep=9")
    launch(*tiny("gpt", corpus, tmp_path, *settings), ranks=2, before=functools.partial(spoil, {13}, 100.0)).ok()
    assert [line["step"] for line in history(tmp_path) if line.get("skipped")] == [13]
    after = final_state(tmp_path)["weights/embedding.tokens"]
    shutil.rmtree(CheckpointDir(tmp_path).path(13))
    assert torch.equal(after, final_state(tmp_path)["weights/embedding.tokens"])


def test_batches_can_be_passed_over_on_resume(corpus, trained, tmp_path):
    frozen = ("optimizer.lr=0", "model.dropout=0")
    launch(*tiny("gpt", corpus, tmp_path, *frozen, "train.stop_at=2")).ok()
    launch(*tiny("gpt", corpus, tmp_path, *frozen, "train.stop_at=4", "train.skip_batches=[[3, 4]]")).ok()
    every = [line["loss"] for line in history(trained("gpt", *frozen))]
    assert [line["loss"] for line in history(tmp_path)] == [*every[:2], *every[4:]]


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "manifest"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, corpus, trained, tmp_path):
    command = tiny("xlnet", corpus, tmp_path, "checkpoint.every=2", "checkpoint.keep=2")
    launch(*command, "train.stop_at=4", ranks=2).ok()
    path = CheckpointDir(tmp_path).path(4) / ("manifest.json" if damage == "manifest" else "rank-00001.safetensors")
    data = path.read_bytes()
    changed = {
        "flip": data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        "cut": data[:-4],
        "manifest": data.replace(b'"updates": 4', b'"updates": 5'),
    }
    path.unlink() if damage == "delete" else path.write_bytes(changed[damage])
    ended = launch(*command, ranks=2).ok()
    assert "DAMAGED CHECKPOINT" in ended.err and path.name in ended.err and CheckpointDir(tmp_path).steps() == [4, 6]
    assert_same_run(tmp_path, trained("xlnet"))


def test_without_a_whole_checkpoint_the_run_does_not_start_over(corpus, trained, tmp_path):
    run = shutil.copytree(trained("gpt"), tmp_path / "run")
    (CheckpointDir(run).path(6) / "rank-00000.safetensors").write_bytes(b"")
    ended = launch(*tiny("gpt", corpus, run))
    assert ended.status == 2 and "No checkpoint" in ended.err and len(history(run)) == 6


def die_after_writing(name, rank):
    from maskwork.checkpoint import format
    from maskwork.runs import directory

    def dying(function):
        def call(path, *arguments):
            result = function(path, *arguments)
            if "step-00000004" in str(path) and name in str(path):
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return call

    format.make_durable = dying(format.make_durable)
    directory.write_atomically = dying(directory.write_atomically)


@pytest.mark.parametrize("name", ["rank-00000", "rank-00001", "manifest"])
def test_a_kill_during_a_save_costs_only_that_checkpoint(name, corpus, trained, tmp_path):
    command = tiny("t5", corpus, tmp_path, "checkpoint.every=2", "checkpoint.keep=1")
    assert 0 not in launch(*command, ranks=2, before=functools.partial(die_after_writing, name)).statuses
    assert CheckpointDir(tmp_path).steps() == [2]
    launch(*command, ranks=2).ok()
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000006"]
    assert_same_run(tmp_path, trained("t5"))


def limit_files(rank):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if rank:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))


def test_a_rank_that_cannot_write_leaves_the_earlier_checkpoints_whole(corpus, trained, tmp_path):
    command = tiny("t5", corpus, tmp_path, "checkpoint.every=2", "checkpoint.keep=1")
    launch(*command, "train.stop_at=2", ranks=2).ok()
    ended = launch(*command, ranks=2, before=limit_files)
    assert (
        ended.status == 4 and "CHECKPOINT FAILED at step 4 (rank 1" in ended.err and "resume from step 2" in ended.err
    )
    launch(*command, ranks=2).ok()
    assert_same_run(tmp_path, trained("t5"))


def test_a_full_disk(corpus, trained, tmp_path):
    import subprocess

    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1200k", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system")
    try:
        command = tiny("t5", corpus, tmp_path, "checkpoint.every=2", "checkpoint.keep=1")
        ended = launch(*command)
        assert (
            ended.status == 4
            and "No space left" in ended.err
            and CheckpointDir(tmp_path).newest().manifest.progress.step == 2
        )
        subprocess.run(["mount", "-o", "remount,size=9m", tmp_path], check=True)
        launch(*command).ok()
        assert_same_run(tmp_path, trained("t5"), tolerance=0)
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_a_second_job_on_the_folder_is_refused(corpus, tmp_path):
    with Job(*tiny("gpt", corpus, tmp_path, *ENDLESS)) as job:
        wait_for(lambda: history(tmp_path))
        second = launch(*tiny("gpt", corpus, tmp_path, *ENDLESS))
        assert second.status == 2 and "Another job is using" in second.err
        job.signal(0, signal.SIGTERM)
        job.wait().ok()
    assert [line["step"] for line in history(tmp_path)] == list(range(1, len(history(tmp_path)) + 1))


def test_a_shard_that_goes_bad_saves_and_is_named(corpus, tmp_path):
    copy = shutil.copytree(corpus, tmp_path / "corpus")
    with Job(*tiny("gpt", copy, tmp_path / "run", *ENDLESS), ranks=2) as job:
        wait_for(lambda: history(tmp_path / "run"))
        (copy / "00000-00000.tar").unlink()
        ended = job.wait()
    assert (
        ended.status == 2
        and "00000-00000.tar" in ended.err
        and CheckpointDir(tmp_path / "run").steps() == [len(history(tmp_path / "run"))]
    )


def test_nodes_that_do_not_share_the_folder_are_refused(corpus, tmp_path, monkeypatch):
    for rank in "01":
        (tmp_path / rank).mkdir()
    monkeypatch.chdir(tmp_path)
    ended = launch(*tiny("gpt", corpus, "run"), ranks=2, before=enter_own_folder)
    assert ended.status == 2 and "Rank 1 does not see the same run" in ended.err


def enter_own_folder(rank):
    os.chdir(str(rank))
