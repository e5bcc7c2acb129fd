import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from maskwork.runs import status
from maskwork.runs.run import Run
from tests.corpus import tiny
from tests.ranks import Job, history, launch, wait_for
from tests.test_release import STORED


@pytest.fixture
def asked(cli):
    def ask(run):
        ended = cli("status", run, "--json")
        assert ended.status == 0, ended.err
        return json.loads(ended.out)

    return ask


def let_time_pass(run, seconds):
    for path in run.iterdir():
        os.utime(path, (path.stat().st_mtime - seconds,) * 2)


def test_a_run_is_running_then_dead_then_stopped_then_finished(corpus, tmp_path, asked, cli):
    command = tiny("gpt", corpus, tmp_path, "checkpoint.every=2", "train.steps=1M", "optimizer.schedule=constant")
    with Job(*command) as job:
        wait_for(lambda: len(history(tmp_path)) > 6)
        live = asked(tmp_path)
        job.signal(0, signal.SIGKILL)
        job.wait()
    assert (live["state"], live["steps"]) == ("running", 10**6) and live["last_checkpoint_step"] >= 2
    assert live["seconds_left"] == pytest.approx((10**6 - live["step"]) * 12 * 21 / live["tokens_per_second"], 0.01)

    let_time_pass(tmp_path, 120)
    dead, last = asked(tmp_path), history(tmp_path)[-1]
    assert dead["state"] == "dead" and dead["seconds_since_heartbeat"] >= 120
    assert [dead[key] for key in ("step", "loss", "tokens")] == [last["step"], last["loss"], last["total_tokens"]]

    end = last["step"] + 2
    ended = launch(*command, f"train.stop_at={end - 1}", "train.stopped_status=75", ranks=2)
    assert ended.status == 75 and "Stopped by train.stop_at" in ended.out
    let_time_pass(tmp_path, 120)
    assert "stopped by train.stop_at" in cli("status", tmp_path).out

    launch(*command, f"train.steps={end}", "train.stopped_status=75").ok()
    done = asked(tmp_path)
    assert (done["state"], done["seconds_left"], done["restarts"]) == ("finished", 0, 2)
    assert done["step"] == done["steps"] == done["last_checkpoint_step"] == end


def test_a_job_that_only_prepares_text_is_alive(tmp_path, monkeypatch, asked, cli):
    monkeypatch.setattr(status, "BEAT_SECONDS", 0.01)
    with status.heartbeat(tmp_path):
        let_time_pass(tmp_path, 1000)
        wait_for(lambda: asked(tmp_path)["state"] == "running", 10)
        assert "not begun" in cli("status", tmp_path).out
    ended = cli("status", tmp_path)
    assert ended.status == 2 and "is not a run" in ended.err


def test_a_failure_is_shown_until_another_job_takes_the_folder(tmp_path, asked):
    run = shutil.copytree(STORED / "gpt", tmp_path / "run")
    assert [asked(run)[key] for key in ("state", "step", "steps")] == ["stopped", 2, 5]
    (run / "status.json").write_text('{"state": "failed", "restarts": 0, "error": "out of memory"}')
    let_time_pass(run, 5)
    assert (asked(run)["state"], asked(run)["error"]) == ("failed", "out of memory")
    with status.heartbeat(run):
        assert (asked(run)["state"], asked(run)["error"]) == ("running", None)


@pytest.mark.parametrize(("age", "state"), [(30, "running"), (119, "dead")])
def test_a_url_gives_what_the_job_last_sent(age, state, tmp_path, asked):
    sent = Run(STORED / "gpt").status().model_dump() | {"state": "running", "alive_at": time.time() - age}
    (tmp_path / "status.json").write_text(json.dumps(sent))
    assert [asked(tmp_path.as_uri())[key] for key in ("state", "step", "steps")] == [state, 2, 5]


def test_status_does_not_wait_for_torch():
    probe = "import atexit, runpy, sys; atexit.register(lambda: print('torch' in sys.modules)); "
    probe += "runpy.run_module('maskwork', run_name='__main__')"
    shown = subprocess.check_output([sys.executable, "-c", probe, "status", STORED / "gpt"], text=True)
    assert "2 of 5" in shown and shown.endswith("False\n")
