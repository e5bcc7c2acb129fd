"""A run that lives in an object store: on nodes with disks of their own, which are wiped, it is the unbroken run."""

import asyncio
import ctypes
import json
import os
import shutil
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from aiohttp.http_writer import StreamWriter
from prometheus_client import generate_latest

import maskwork
from maskwork.checkpoint.weights import read_whole
from maskwork.config import StorageConfig, load_config
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io import lease
from maskwork.io.object_store import ObjectStore
from maskwork.io.storage import StorageError
from maskwork.runs import uploader
from maskwork.runs.directory import CheckpointDir
from maskwork.runs.disks import find_disk
from maskwork.runs.layout import KEEP, LEASE
from maskwork.runs.models import open_model
from maskwork.runs.remote_resume import connect
from maskwork.training.checkpointer import CheckpointManager
from tests.corpus import tiny
from tests.io.test_remote import SeaweedFs
from tests.launcher.test_launchers import hosts  # noqa: F401
from tests.ranks import Job, assert_same_run, history, launch, wait_for
from tests.tasks.support import QUICK, labelled

EVERY_STEP = ("checkpoint.every=1", "checkpoint.keep=6")


def node(rank, folders, namespaces=(), then=None):
    """Put a rank on a node: its own working folder, in which `out` lies, and perhaps its own network."""
    lease.RENEW_SECONDS, uploader.LONGEST_PAUSE = 0.3, 0.2
    if namespaces:
        with Path("/run/netns", namespaces[rank]).open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    folders[rank].mkdir(exist_ok=True)
    os.chdir(folders[rank])
    if then:
        then(rank)


def on(*folders, **options):
    return {"ranks": len(folders), "before": partial(node, folders=folders, **options)}


def stored_steps(folder):
    return sorted(int(path.parent.name[5:]) for path in folder.glob("checkpoints/*/manifest.json"))


def assert_same_weights(model, reference):
    ours, theirs = open_model(model), open_model(reference)
    for spec in theirs.specs.values():
        torch.testing.assert_close(read_whole(ours.weights, spec), read_whole(theirs.weights, spec), atol=1e-4, rtol=0)


def refuse_uploads(rank):
    def upload(self, file, name, moved):
        raise StorageError(f"Cannot write {name}: the store is down.")

    def finish(self, finish=CheckpointManager.finish):
        finish(self)
        Path(f"metrics-{rank}.txt").write_bytes(generate_latest(self.monitor.metrics))

    ObjectStore.upload, CheckpointManager.finish = upload, finish


def test_nodes_with_their_own_disks(corpus, trained, tmp_path, model_cache, cli):
    """The store accepts no data at first; the nodes later upload what they have; and then both disks are lost."""
    first, second, store = tmp_path / "a", tmp_path / "b", tmp_path / "store"
    url = f"file://{store}"
    command = tiny("gpt", corpus, "run", f"checkpoint.remote={url}", "checkpoint.every=1", "checkpoint.keep=1")
    command += ["checkpoint.keep_every=2"]
    ended = launch(
        *command, "train.stop_at=3", "checkpoint.remote_timeout=0.2", **on(first, second, then=refuse_uploads)
    )
    assert ended.status == 4 and "UPLOAD FAILED" in ended.err and "NOT step 2 and step 3" in ended.err
    metrics = dict(
        line.split() for line in (first / "metrics-0.txt").read_text().splitlines() if "_upload_" in line[:20]
    )
    assert float(metrics["maskwork_upload_backlog"]) == 2 and float(metrics["maskwork_upload_lag_seconds"]) > 0.2
    assert float(metrics["maskwork_upload_failures_total"]) > 0 and not stored_steps(store)
    assert [CheckpointDir(disk / "run").steps() for disk in (first, second)] == [[2, 3]] * 2

    ended = launch(*command, "train.stop_at=5", "parallel.tensor=2", **on(first, second)).ok()
    assert f"Resuming {url} after step 3" in ended.err and stored_steps(store) == [2, 4, 5]
    os.truncate(store / "checkpoints/step-00000005/rank-00001.safetensors", 100)
    assert "uploaded again" in launch(*command, "train.stop_at=5", "parallel.tensor=2", **on(first, second)).ok().err
    with pytest.raises(UserError, match="name that URL as the model"):
        open_model(second / "run")

    shutil.rmtree(first), shutil.rmtree(second)
    launch(*command, **on(first)).ok()
    assert_same_run(first / "run", trained("gpt"))
    assert_same_run(store, trained("gpt"))
    assert_same_weights(url, trained("gpt"))
    assert stored_steps(store) == [2, 4, 6] and not (store / LEASE).exists()
    status = json.loads(cli("status", url, "--json").out)
    assert (status["state"], status["last_checkpoint_step"], status["restarts"]) == ("finished", 6, 3)


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A local run with a checkpoint of each of its six steps."""
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(uploader, "LONGEST_PAUSE", 0.01)
    return shutil.copytree(trained("gpt", *EVERY_STEP), tmp_path / "run")


@contextmanager
def started(out, store, *overrides):
    """The store's side of a job of one process, and the checkpoint that it would resume from."""
    out.mkdir(exist_ok=True)
    settings = load_config("gpt-tiny", ["data.train=a", f"out={out}", f"checkpoint.remote=file://{store}", *overrides])
    alone = Collective()
    with connect(out, settings.checkpoint, settings.data.storage, alone, find_disk(out, alone, True)) as (
        resume,
        sender,
    ):
        checkpoint = resume.find_checkpoint()
        step = checkpoint.manifest.progress.step if checkpoint else None
        resume.begin(settings, checkpoint)
        yield SimpleNamespace(run=out, local=CheckpointDir(out), uploader=sender, fetched=resume.fetched), step


def queue(remote, source, step, kept=False, best=None):
    """As if the run had just saved this step."""
    folder = shutil.copytree(CheckpointDir(source).path(step), remote.local.path(step))
    if kept:
        (folder / KEEP).touch()
    for name in ("config.yaml", "tokenizer.json", "metrics.jsonl"):
        shutil.copy(source / name, remote.run)
    remote.uploader.add(step, remote.local.open(step).manifest.files, kept, best)


def uploaded(run, out, store, steps):
    with started(out, store) as (remote, _):
        for step in steps:
            queue(remote, run, step)
            assert remote.uploader.finish()


def test_a_frozen_store_holds_up_no_step_and_the_backlog_is_bounded(run, tmp_path, monkeypatch):
    order, thaw, upload = [], threading.Event(), ObjectStore.upload

    def frozen(self, file, name, moved):
        order.append(name)
        thaw.wait()
        upload(self, file, name, moved)

    monkeypatch.setattr(ObjectStore, "upload", frozen)
    with started(tmp_path / "out", tmp_path / "store", "checkpoint.keep=1") as (remote, _):
        queue(remote, run, 1)
        wait_for(lambda: remote.uploader.poll() or order)
        for step in range(2, 7):
            queue(remote, run, step, kept=step == 2, best=4 if step >= 4 else None)
            remote.uploader.poll()
        assert remote.uploader.waiting_steps == {1, 2, 4, 6}
        remote.uploader.timeout = 0.1
        assert not remote.uploader.finish() and "Nothing has arrived" in remote.uploader.problem
        thaw.set()
        remote.uploader.timeout = 60
        assert remote.uploader.finish() and remote.uploader.state() == (6, 0, 0, 0)
    assert [int(name[17:25]) for name in order if name.endswith("manifest.json")] == [1, 4, 2, 6]
    assert [name.rpartition("/")[2] for name in order[:5]] == [
        *("rank-00000.safetensors", "config.yaml", "tokenizer.json", "metrics.jsonl", "manifest.json")
    ]
    assert stored_steps(tmp_path / "store") == [2, 6]


def test_a_failure_at_any_request_leaves_a_whole_checkpoint(run, tmp_path, monkeypatch):
    """With keep=1, each new checkpoint removes the only other. The store fails for good at each write in turn."""
    uploaded(run, tmp_path / "first", tmp_path / "before", [1])
    left, retry = [0], ObjectStore.retry

    def failing(self, attempt, name, missing_is_final=False, writing=False):
        if writing and "status.json" not in name and LEASE not in name:
            left[0] -= 1
            if left[0] < 0:
                raise StorageError("It is down.")
        return retry(self, attempt, name, missing_is_final, writing)

    monkeypatch.setattr(ObjectStore, "retry", failing)
    found = []
    while left[0] <= 0:
        left[0] = len(found)
        store = shutil.copytree(tmp_path / "before", tmp_path / f"store-{len(found)}")
        with started(tmp_path / f"out-{len(found)}", store, "checkpoint.keep=1") as (remote, _):
            queue(remote, run, 2)
            wait_for(lambda: remote.uploader.poll() or remote.uploader.problem or not remote.uploader.waiting_steps)
        with started(tmp_path / f"wiped-{len(found)}", store) as (remote, step):
            assert remote.uploader.stored_step == step == stored_steps(store)[-1]
            found.append(step)
    assert found == sorted(found) and set(found) == {1, 2} and stored_steps(store) == [2]


def test_damage_is_passed_over_and_never_uploaded(run, tmp_path, caplog):
    store = tmp_path / "store"
    uploaded(run, tmp_path / "first", store, [1, 2, 3])
    (store / "checkpoints/step-00000003/rank-00000.safetensors").write_bytes(b"rotten")
    (store / "checkpoints/step-00000002/rank-00000.safetensors").unlink()
    with started(tmp_path / "wiped", store) as (remote, step):
        assert step == 1 and "is damaged" in caplog.text and "is missing" in caplog.text
        queue(remote, run, 2)
        (remote.local.path(2) / "rank-00000.safetensors").write_bytes(b"rotten")
        assert remote.uploader.finish() and "is left out" in caplog.text and stored_steps(store) == [1]
        assert remote.uploader.state().lag_seconds > 0
        queue(remote, run, 3)
        assert remote.uploader.finish() and stored_steps(store) == [1, 3] and not remote.uploader.state().lag_seconds
    with started(tmp_path / "again", store) as (_, step):
        assert step == 3


@pytest.mark.parametrize("name", ["rank-00000.safetensors", "manifest.json"])
def test_a_checkpoint_that_is_cut_in_the_store_is_uploaded_again(name, run, tmp_path):
    store = tmp_path / "store"
    uploaded(run, tmp_path / "first", store, [2])
    os.truncate(store / "checkpoints/step-00000002" / name, 100)
    with started(tmp_path / "first", store) as (remote, step):
        assert step == 2 and remote.uploader.stored_step is None and remote.uploader.finish()
    with started(tmp_path / "wiped", store) as (_, step):
        assert step == 2
    os.truncate(tmp_path / "first/checkpoints/step-00000002/rank-00000.safetensors", 100)
    with started(tmp_path / "first", store) as (remote, step):
        assert step == 2 and remote.fetched and remote.uploader.stored_step == 2 and not remote.uploader._store._damaged


def test_a_killed_run_whose_store_has_lost_its_checkpoints_does_not_start_over(run, corpus, tmp_path):
    with started(tmp_path / "first", tmp_path / "live") as (remote, _):
        queue(remote, run, 1)
        assert remote.uploader.finish()
        ignored = shutil.ignore_patterns("checkpoints", LEASE, "*.partial")
        store = shutil.copytree(tmp_path / "live", tmp_path / "store", ignore=ignored)
    ended = launch(*tiny("gpt", corpus, "run", f"checkpoint.remote=file://{store}"), **on(tmp_path / "wiped"))
    assert ended.status == 2 and "has saved before" in ended.err


def test_a_run_may_move_but_a_new_one_takes_no_store_over(corpus, tmp_path):
    store = tmp_path / "store"
    settings = (f"checkpoint.remote=file://{store}", "checkpoint.every=1", "checkpoint.keep=1")

    def train(out, *arguments):
        return launch(*tiny("gpt", corpus, out, *settings), *arguments, **on(tmp_path))

    train("first", "train.stop_at=4").ok()
    assert "after step 4" in train("moved").ok().err
    result = (store / "checkpoints/step-00000006/manifest.json").read_bytes()
    ended = train("longer", "train.steps=8")
    assert ended.status == 2 and "its own checkpoint.remote" in ended.err and stored_steps(store) == [6]
    ended = launch("train", "moved/config.yaml", "out=branch", "train.branch_from=moved", **on(tmp_path))
    assert ended.status == 2 and "error: checkpoint.remote=" in ended.err and "`out`" not in ended.err

    train("longer", "train.steps=8", "--amend").ok()
    assert stored_steps(store) == [6, 8] and (store / "checkpoints/step-00000006/manifest.json").read_bytes() == result
    ended = train("moved")
    assert ended.status == 2 and "train.steps=8" in ended.err and CheckpointDir(tmp_path / "moved").steps() == [6]


def test_the_store_keeps_as_many_checkpoints_as_the_run_does(corpus, tmp_path):
    command = tiny("gpt", corpus, "run", f"checkpoint.remote=file://{tmp_path}/store")
    for given in (("checkpoint.keep=3", "train.stop_at=1"), ("train.stop_at=2",), ("train.stop_at=3",)):
        launch(*command, *given, **on(tmp_path)).ok()
    assert stored_steps(tmp_path / "store") == CheckpointDir(tmp_path / "run").steps() == [1, 2, 3]


def test_a_late_checkpoint_leaves_the_stores_history_alone(run, tmp_path):
    """It may come from a node that rank 0 has not been on since."""
    uploaded(run, tmp_path / "first", tmp_path / "store", [6])
    with started(tmp_path / "first", tmp_path / "store") as (remote, _):
        queue(remote, run, 2, kept=True)
        (remote.run / "metrics.jsonl").write_text("")
        assert remote.uploader.finish()
    assert stored_steps(tmp_path / "store") == [2, 6] and history(tmp_path / "store") == history(run)


def test_no_other_run_or_job_is_written_over(run, trained, tmp_path):
    store = tmp_path / "store"
    uploaded(run, tmp_path / "first", store, [1])
    with pytest.raises(UserError, match="hold different runs"), started(run, store):
        pass
    with pytest.raises(UserError, match="is not a run"), started(tmp_path / "out", run / "checkpoints"):
        pass
    with pytest.raises(UserError, match="must be another folder"), started(run, run):
        pass
    with started(tmp_path / "first", store) as (remote, _):
        # This job is cut off for so long that another takes over, saves, and ends.
        remote.uploader._store._lease._held = False
        time.sleep(0.3)  # For a renewal that is under way.
        uploaded(run, tmp_path / "second", store, [2])
        queue(remote, run, 3)
        wait_for(lambda: remote.uploader.poll() or remote.uploader.problem)
        assert "Another job has saved step 2" in remote.uploader.problem and stored_steps(store) == [1, 2]


def test_of_two_courses_the_later_jobs_counts(run, corpus, tmp_path, caplog):
    """One node has step 6, which never reached the store. Another job then saves step 2 there."""
    store, other = tmp_path / "store", tmp_path / "other"
    uploaded(run, tmp_path / "first", store, [1])
    shutil.copy(store / ".run-id", run)
    command = tiny("gpt", corpus, "run", f"checkpoint.remote=file://{store}", "train.stop_at=2", "optimizer.lr=1e-5")
    ended = launch(*command, **on(other))
    assert ended.status == 2 and "optimizer.lr was" in ended.err and "another checkpoint.remote too" in ended.err
    launch(*command, "--amend", **on(other)).ok()
    assert "after_step: 1" in (store / "config.yaml").read_text()
    with started(run, store) as (remote, step):
        assert step == 2 and "Step 6 in" in caplog.text and remote.local.steps() == [1]
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().split("\n") if line]
    assert lines[1]["lr"] < 2e-5 and lines[-1]["step"] == 6


def test_a_store_that_is_down_at_the_start(run, tmp_path, monkeypatch):
    """An empty folder does not start over. One with a checkpoint goes on, and uploads later."""

    def down(self, *arguments, **options):
        raise StorageError("It is down.")

    with monkeypatch.context() as patch:
        patch.setattr(ObjectStore, "retry", down)
        with pytest.raises(UserError, match="only the store can tell"), started(tmp_path / "out", tmp_path / "store"):
            pass
        with started(run, tmp_path / "store") as (remote, step):
            patch.undo()
            assert step == 6 and remote.uploader.finish() and stored_steps(tmp_path / "store") == [6]


def test_urls_as_models_branches_and_exports(run, corpus, trained, tmp_path, model_cache, cli):
    url, branch = f"file://{tmp_path}/store", tmp_path / "branch"
    uploaded(run, tmp_path / "first", tmp_path / "store", [3, 6])
    launch(*tiny("gpt", corpus, branch, f"train.branch_from={url}/checkpoints/step-00000003")).ok()
    assert_same_run(branch, trained("gpt", *EVERY_STEP), tolerance=0)
    exported = f"file://{tmp_path}/exported"
    assert cli("export", url, "--out", exported).status == 0
    assert_same_weights(exported, run)
    assert_same_weights(f"{exported}/model.safetensors", run)
    assert maskwork.load(exported).generate(["The"], max_new_tokens=3) == maskwork.load(run).generate(
        ["The"], max_new_tokens=3
    )
    with pytest.raises(UserError, match="nothing is overwritten"):
        maskwork.load(run).export(exported)
    for name, message in (
        (f"{url}/checkpoints/step-00000004", "It has those of: 3, 6"),
        (f"{url}-2", "does not exist"),
        (f"file://{corpus}", "is a prepared corpus"),
    ):
        with pytest.raises(UserError, match=message):
            open_model(name)


@pytest.mark.slow
def test_nodes_with_different_copies_of_a_model_are_refused(run, trained, corpus, tmp_path):
    shutil.copytree(run, tmp_path / "a/model")
    shutil.copytree(trained("gpt", "seed=1"), tmp_path / "b/model")
    command = tiny("gpt", corpus, tmp_path / "new", "model.init_from=model")
    ended = launch(*command, **on(tmp_path / "a", tmp_path / "b"))
    assert ended.status == 2 and "different checkpoints in model" in ended.err
    shutil.rmtree(CheckpointDir(tmp_path / "b/model").path(6))
    ended = launch(*command, **on(tmp_path / "a", tmp_path / "b"))
    assert ended.status == 2 and "step-00000006 is gone" in ended.err


@pytest.mark.slow
def test_a_server_that_never_answers_keeps_no_job_from_ending(run, corpus, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        environment = SeaweedFs(tmp_path).environment
        environment["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        settings = ("checkpoint.remote=s3://runs/gpt", "checkpoint.remote_timeout=0.2", "train.steps=8")
        settings += ("data.storage.timeout=0.2", "data.storage.retries=0")
        ended = launch(*tiny("gpt", corpus, run, *settings), environment=environment)
    assert ended.status == 5 and "The run resumes from" in ended.err and "NOT step 8" in ended.err, ended.err
    assert "Traceback" not in ended.err and len(history(run)) == 8


@pytest.mark.slow
def test_raw_text_needs_a_shared_disk(text_file, tmp_path):
    command = tiny("gpt", text_file, "run", f"checkpoint.remote=file://{tmp_path}/store")
    ended = launch(*command, **on(tmp_path / "a", tmp_path / "b"))
    assert ended.status == 2 and "they need prepared data" in ended.err


@pytest.mark.slow
def test_fine_tuning_resumes_without_its_model_and_keeps_its_best(trained, tmp_path, model_cache):
    model, store = shutil.copytree(trained("bert"), tmp_path / "model"), tmp_path / "store"
    data = ["--train", labelled(tmp_path / "train.csv", 40), "--valid", labelled(tmp_path / "valid.csv", 9)]
    command = ["finetune", "classify", model, *data, *QUICK, "train.steps=6", "train.valid_every=1", "--out", "run"]
    launch(*command, "--predictions", "answers", **on(tmp_path / "whole")).ok()
    command += [f"checkpoint.remote=file://{store}"]
    launch(*command, "train.stop_at=4", **on(tmp_path / "a", tmp_path / "b")).ok()
    shutil.rmtree(model)
    launch(*command, "--predictions", "answers", **on(tmp_path / "c", tmp_path / "d")).ok()
    assert_same_run(tmp_path / "c/run", tmp_path / "whole/run")
    assert stored_steps(store) == CheckpointDir(tmp_path / "whole/run").steps()
    assert (tmp_path / "c/answers").read_text() == (tmp_path / "whole/answers").read_text()


def save_in_step(rank, meeting, pauses=(), dies_at=None):
    """Each upload is awaited, except between the first and the last of `pauses`, at which rank 0 waits for the test.

    A rank is killed while it sends the file `dies_at`, with half of it on the wire.
    """
    save, upload = CheckpointManager.save, ObjectStore.upload

    def paced(self, state, snapshot):
        if state.step in pauses and rank == 0:
            (meeting / f"at-{state.step}").touch()
            wait_for((meeting / f"go-{state.step}").exists)
        save(self, state, snapshot)
        self.poll(block=True)
        if pauses and pauses[0] <= state.step < pauses[-1]:
            while not self.writer.uploads().failures:
                self.writer.poll_uploads()
                time.sleep(0.1)
        else:
            self.writer.flush(lambda: None)

    def dying(self, file, name, moved):
        async def write_half(self, chunk, write=StreamWriter.write, **options):
            if bytes(chunk[:64]) == file.read_bytes()[:64]:
                await write(self, chunk[: len(chunk) // 2])
                await asyncio.sleep(0.2)
                signal.raise_signal(signal.SIGKILL)
            await write(self, chunk, **options)

        if name == dies_at:
            StreamWriter.write = write_half
        upload(self, file, name, moved)

    CheckpointManager.save, ObjectStore.upload = paced, dying


def never_take_over(rank):
    """On a busy machine a live job may miss the short leases of these tests."""
    lease._MISSED_RENEWALS = 1000


def wait_for_bucket(rank):
    store = ObjectStore("s3://runs/ready", StorageConfig(retries=0))

    def works():
        with suppress(Exception):
            store.fs.makedirs("runs", exist_ok=True)
            store.put("probe", b"x" * 100_000)
            return True
        return time.sleep(0.3)

    wait_for(works)


@pytest.mark.slow
def test_two_hosts_against_seaweedfs(hosts, corpus, trained, tmp_path, model_cache):  # noqa: F811
    """After each job both disks are wiped, and the next has another layout."""
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS (weed) is not installed")
    (tmp_path / "weed").mkdir()
    server, names = SeaweedFs(tmp_path / "weed", "10.77.0.1", hosts[0]), [host[-1] for host in hosts]
    environment = server.environment | {"MASTER_ADDR": "10.77.0.1"}
    disks, length = [tmp_path / "a", tmp_path / "b"], "train.steps=20"
    command = tiny("t5", corpus, "run", length, "checkpoint.remote=s3://runs/t5", "checkpoint.every=2")

    def alone(*arguments, **options):
        where = on(tmp_path / "c", namespaces=names[1:], then=never_take_over)
        return launch(*arguments, **where, environment=environment, **options)

    def job(places, *overrides, **faults):
        for disk in disks:
            shutil.rmtree(disk, ignore_errors=True)
        pace = partial(save_in_step, meeting=tmp_path, **faults)
        where = on(*(disks[place] for place in places), namespaces=[names[place] for place in places], then=pace)
        return Job(*command, *overrides, **where, environment=environment)

    server.start()
    try:
        alone(program=wait_for_bucket).ok()
        with job([0, 1], dies_at="checkpoints/step-00000004/rank-00001.safetensors") as killed:
            assert killed.wait(ranks=[1]).status == -signal.SIGKILL
        with job([0, 1], "parallel.tensor=2", dies_at="checkpoints/step-00000006/manifest.json") as killed:
            ended = killed.wait(ranks=[0])
            assert ended.status == -signal.SIGKILL and "Resuming s3://runs/t5 after step 2" in ended.err
        with job([0, 0, 1, 1], "parallel.pipeline=2", "train.stop_at=16", pauses=(8, 14)) as cut_off:
            wait_for((tmp_path / "at-8").exists)
            second = alone(*command)
            assert second.status == 2 and "is using s3://runs/t5" in second.err
            server.stop()
            (tmp_path / "go-8").touch()
            wait_for((tmp_path / "at-14").exists)
            server.start()
            alone(program=wait_for_bucket).ok()
            (tmp_path / "go-14").touch()
            ended = cut_off.wait().ok()
            assert all(text in ended.err for text in ("after step 4", "UPLOAD FAILED", "Uploads work again"))
        with job([0, 1], "parallel.zero=3") as last:
            assert "after step 16" in last.wait().ok().err
        assert_same_run(disks[0] / "run", trained("t5", length))
        alone("export", "s3://runs/t5", "--out", "s3://runs/exported").ok()
        alone("export", "s3://runs/exported", "--out", tmp_path / "exported").ok()
        assert_same_weights(tmp_path / "exported", trained("t5", length))
        refusal = alone("export", "s3://runs/t5/checkpoints/step-00000002", "--out", "unused")
        assert "It has those of: 16, 18, 20." in refusal.err
    finally:
        server.stop()
