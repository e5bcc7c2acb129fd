"""W&B offline and MLflow on a folder, read back from their files; and `on_step`."""

import json
import os
import shutil
import struct
import sys
import threading
from pathlib import Path

import pytest

import maskwork
from maskwork.config import read_settings
from maskwork.monitoring.sinks import tracking
from tests.corpus import tiny
from tests.ranks import assert_same_run, history, launch, wait_for

QUIET = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


def wandb_records(run):
    """The records in W&B's log of each start: a header of 7 bytes, then LevelDB's blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(run.glob("wandb/offline-run-*/*.wandb")):
        data, at, record = path.read_bytes(), 7, b""
        while at < len(data):
            _, length, kind = struct.unpack_from("<IHB", data, at)
            record, at = record + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):  # A whole record, or the last part of one.
                yield Record.FromString(record)
                record = b""
            at += -at % 32768 if -at % 32768 < 7 else 0


@pytest.mark.slow
def test_both_trackers_go_on_with_the_same_run_after_a_move(corpus, tmp_path, monkeypatch):
    homes = {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in (QUIET | homes).items():
        monkeypatch.setenv(name, value)
    store, run = tmp_path / "store", tmp_path / "moved"
    tracked = ("monitoring.wandb=trial", f"monitoring.mlflow={store}", "checkpoint.every=2", "phases=[]", "--json")
    first = launch(*tiny("unilm", corpus, tmp_path / "run", *tracked, "train.stop_at=4")).ok()
    (tmp_path / "run").rename(run)
    shutil.rmtree(run / "checkpoints" / "step-00000004")  # Steps 3 and 4 are done twice.
    second = launch(*tiny("unilm", corpus, run, *tracked), ranks=2).ok()
    assert "warning" not in first.err + second.err and json.loads(second.out)["step"] == 6
    losses = {line["step"]: pytest.approx(line["loss"], rel=1e-4) for line in history(run)}

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    from mlflow import MlflowClient

    client = MlflowClient(str(store))
    (found,) = client.search_runs([client.get_experiment_by_name("maskwork").experiment_id])
    logged = client.get_metric_history(found.info.run_id, "loss")
    assert sorted((each.step, each.value) for each in logged) == list(losses.items())
    assert (found.info.status, found.data.params["model.family"]) == ("FINISHED", "unilm")
    assert (found.data.params["train.stop_at"], found.data.tags["now.train.stop_at"]) == ("4", "None")
    assert {"valid_loss", "objective_loss/unilm_seq2seq"} <= found.data.metrics.keys()

    records = list(wandb_records(run))
    runs = {(record.run.project, record.run.run_id) for record in records if record.HasField("run")}
    assert runs == {("trial", (run / "tracker-id").read_text().strip())}
    rows = [{"".join(i.nested_key) or i.key: i.value_json for i in r.history.item} for r in records if r.history.item]
    assert [(int(row["_step"]), float(row["loss"])) for row in rows] == [
        (n, losses[n]) for n in (1, 2, 3, 4, 3, 4, 5, 6)
    ]


class Unreliable:
    """A tracker that has the steps before 2, and answers only while it is `up`."""

    def __init__(self):
        self.up, self.steps, self.state, self.refusals = False, [], None, 0

    def open(self, run_id):
        self.send([])
        return 2

    def send(self, points):
        if not self.up:
            self.refusals += 1
            raise ConnectionError("no answer from http://me:secret@tracker")
        self.steps += [point.step for point in points]

    def finish(self, state):
        self.state = state


def add_steps(run, steps):
    with (run / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps({"step": n, "loss": None, "tokens": 8, "step_seconds": 1}) + "\n" for n in steps)


def test_a_tracker_gets_what_it_missed_once_it_is_back(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tracking, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(tracking, "_LONGEST_PAUSE_SECONDS", 0.02)
    tracker = Unreliable()
    (tmp_path / "status.json").write_text('{"state": "stopped"}')
    add_steps(tmp_path, range(1, 500))
    sink = tracking.TrackerSink("it", tracker, tmp_path, 400)
    wait_for(lambda: tracker.refusals > 2)
    tracker.up = True
    wait_for(lambda: 499 in tracker.steps)
    add_steps(tmp_path, [500])
    sink.close()
    assert (tracker.steps, tracker.state) == (list(range(2, 501)), "stopped")
    assert len(caplog.messages) == 1 and "secret" not in caplog.text


def test_a_tracker_that_hangs_does_not_hold_the_job(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tracking, "CLOSING_SECONDS", 0.05)
    tracker, released = Unreliable(), threading.Event()
    tracker.open = lambda run_id: released.wait()
    tracking.TrackerSink("it", tracker, tmp_path, 0).close()
    assert "may lack the last steps" in caplog.text
    released.set()


def test_the_first_line_has_step_0_too():
    line = {"step": 1, "time": 5, "tokens": 8, "step_seconds": 2, "grad_norm": None, "first_scores": {"f1": 3}}
    after = {"tokens": 8, "step_seconds": 2, "tokens_per_second": 4}
    assert tracking.points_of(line) == [(0, 5, {"scores/f1": 3}), (1, 5, after)]


def without_wandb(rank):
    sys.modules["wandb"] = None


def test_a_tracker_that_is_not_installed_is_refused_before_the_first_step(corpus, tmp_path):
    ended = launch(*tiny("gpt", corpus, tmp_path, "monitoring.wandb=trial"), before=without_wandb, environment=QUIET)
    assert ended.status == 2 and "pip install '.[wandb]'" in ended.err and not history(tmp_path)


def train_with_a_failing_callback(rank):
    corpus, out, seen = Path(os.environ["CORPUS"]), Path(os.environ["OUT"]), []

    def on_step(line):
        seen.append(line)
        raise KeyError("lost")

    _, preset, _, _, *overrides = tiny("gpt", corpus, out)
    maskwork.train(preset, *overrides, {"data": {"train": [corpus]}, "out": out}, on_step=on_step)
    assert seen == ([] if rank else history(out))
    assert {"deepspeed", "megatron", "wandb", "mlflow"} & sys.modules.keys() == {"deepspeed", "megatron"}


def test_on_step_sees_the_history_and_cannot_end_the_run(corpus, trained, tmp_path):
    paths = {"CORPUS": str(corpus), "OUT": str(tmp_path)}
    ended = launch(program=train_with_a_failing_callback, environment=paths, ranks=2).ok()
    assert ended.err.count("on_step (KeyError: 'lost')") == 1
    assert_same_run(tmp_path, trained("gpt"))


def test_dictionaries_override_as_strings_do():
    nested = {"train": {"tokens": "1M"}, "data.valid": {"a.b": Path("x")}, "monitoring": {"mlflow": Path("~/store")}}
    strings = ["train.tokens=1M", "data.valid={a.b: x}", "monitoring.mlflow=~/store", "seed=3"]
    assert read_settings("bert-base", [nested, "seed=2", {"seed": 3}]) == read_settings("bert-base", strings)
