"""Full disks and files that are cut short end in the right result, or in one sentence."""

import json
import os
import resource
import shutil
import signal
from functools import partial

import pytest

from maskwork.monitoring.monitor import Monitor
from maskwork.runs.run import Run
from maskwork.runs.status import Status
from tests.corpus import tiny
from tests.ranks import assert_same_run, history, launch


def limit_files(rank, size=resource.RLIM_INFINITY):
    """A write beyond this size fails, as on a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def full_for_two_steps(rank):
    begin, record = Monitor.__init__, Monitor.record

    def begun(self, *arguments):
        limit_files(rank, 10)
        begin(self, *arguments)

    def recorded(self, line):
        record(self, line)
        if line.step == 4:
            limit_files(rank)

    Monitor.__init__, Monitor.record = begun, recorded


def test_a_job_that_starts_on_a_full_disk_writes_its_history_once_there_is_room(corpus, trained, tmp_path):
    whole = trained("gpt", "checkpoint.every=1", "checkpoint.keep=6")
    run = shutil.copytree(whole, tmp_path / "run")
    for step in range(3, 7):
        shutil.rmtree(run / f"checkpoints/step-{step:08d}")
    launch(*tiny("gpt", corpus, run), before=full_for_two_steps).ok()
    assert_same_run(run, whole)
    assert history(run)[2]["time"] > history(whole)[-1]["time"]
    assert list(map(json.loads, (run / "metrics.dropped.jsonl").read_text().splitlines())) == history(whole)[2:]


def test_a_failure_is_recorded_where_no_new_file_fits(tmp_path):
    Status(state="running", restarts=0).write(tmp_path)
    (tmp_path / f".status.json.{os.getpid()}.partial").symlink_to("/dev/full")
    Status(state="failed", restarts=0, error="No space left.").write(tmp_path)
    assert Run(tmp_path).status().shown().items() >= {"state": "failed", "error": "No space left."}.items()


@pytest.mark.parametrize(("name", "steps"), [("status.json", 6), ("config.yaml", None)])
def test_status_copes_with_a_file_that_is_cut(name, steps, trained, tmp_path):
    run = shutil.copytree(trained("gpt"), tmp_path / "run")
    whole = (run / name).read_bytes()
    for size in range(0, len(whole) * 2 // 3, 7 if steps else 97):
        (run / name).write_bytes(whole[:size])
        assert Run(run).status().shown().items() >= {"state": "finished", "step": 6, "steps": steps}.items()


def test_a_damaged_copy_of_raw_text_is_prepared_again(text_file, tmp_path):
    launch(*tiny("gpt", text_file, tmp_path, "train.stop_at=2")).ok()
    for step, pattern in enumerate(("*.tar", "split.safetensors"), start=3):
        file = next(tmp_path.glob(f"data/*/{pattern}"))
        whole = file.read_bytes()
        os.truncate(file, len(whole) // 2)
        assert "prepared again" in launch(*tiny("gpt", text_file, tmp_path, f"train.stop_at={step}")).ok().err
        assert file.read_bytes() == whole and len(history(tmp_path)) == step


@pytest.mark.parametrize("command", ["export", "prepare", "train", "embed"])
def test_a_full_disk_is_one_sentence(command, text_file, trained, tmp_path):
    out = tmp_path / "out.hdf5"
    (lines := tmp_path / "lines.txt").write_text("The value of an expression.\n" * 40)
    arguments = {
        "export": ["export", trained("gpt"), "--out", out],
        "prepare": ["data", "prepare", text_file, "--out", out],
        "train": tiny("gpt", text_file, out),
        "embed": ["embed", trained("gpt"), "--input", lines, "--out", out],
    }[command]
    ended = launch(*arguments, before=partial(limit_files, size=5000))
    assert ended.status == 2 and "File too large" in ended.err and "Traceback" not in ended.err, ended.err
