"""The clients of W&B and MLflow, online, against stand-ins for their servers on loopback."""

import gzip
import http.server
import json
import os
import threading
from unittest import mock

import pytest

from maskwork.config import load_config
from maskwork.monitoring.sinks import trackers
from maskwork.monitoring.sinks.tracking import Point

pytestmark = pytest.mark.slow


@pytest.fixture
def server():
    """It gives every request `server.answer`, from which each client takes the fields that it has asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            made.requests.append((self.path, gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body))
            answer = json.dumps(made.answer).encode()
            self.send_response(200 if made.answer else 503)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        def do_GET(self):
            self.do_POST()

        def log_message(self, *arguments):
            pass

    made = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    made.url, made.requests, made.answer = f"http://127.0.0.1:{made.server_port}", [], None
    made.bodies = lambda end: [json.loads(body) for path, body in made.requests if path.endswith(end)]
    threading.Thread(target=made.serve_forever, args=(0.02,), daemon=True).start()
    with mock.patch.dict(os.environ):  # The trackers set variables.
        yield made
    made.shutdown()
    made.server_close()


@pytest.fixture
def config(tmp_path):
    return load_config("gpt-tiny", ["data.train=a", f"out={tmp_path}"])


def test_wandb_gets_the_run_although_it_was_down_at_the_start(server, config, tmp_path, monkeypatch, capfd):
    os.environ |= {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    os.environ |= {"WANDB_MODE": "online", "WANDB_BASE_URL": server.url, "WANDB_API_KEY": "0" * 40}
    # Nothing may leave loopback: neither error reports nor the search for a cloud's metadata.
    os.environ |= {"WANDB_ERROR_REPORTING": "false", "WANDB_X_DISABLE_STATS": "true"}
    os.environ["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = server.url
    tracker = trackers.WandbTracker("trial", config)
    try:
        settings = tracker.wandb.setup().settings
        assert settings.x_disable_stats and settings.x_stats_coreweave_metadata_base_url == settings.base_url
        assert settings.login_timeout == trackers.CLOSING_SECONDS
        with monkeypatch.context() as patch, pytest.raises(tracker.wandb.errors.CommError):
            patch.setattr(trackers, "CLOSING_SECONDS", 0.3)
            tracker.open("abc")

        run = {"id": "1", "name": "abc", "project": {"id": "2", "name": "trial", "entity": {"id": "3", "name": "me"}}}
        kept = {
            **dict.fromkeys(("historyLineCount", "eventsLineCount", "logLineCount"), 1),
            "historyTail": json.dumps(['{"_step": 4}']),
            "eventsTail": "[]",
            "summaryMetrics": '{"_step": 4}',
            "config": "{}",
            "wandbConfig": '{"t": 1}',
        }
        data = {"model": {"bucket": run | kept}, "upsertBucket": {"bucket": run}}
        server.answer = {"data": data | {"createRunFiles": {"runID": "abc", "uploadHeaders": [], "files": []}}}
        assert tracker.open("abc") == 5
        tracker.send([Point(5, None, {"loss": 2.0})])
        tracker.finish("finished")
    finally:
        tracker.wandb.teardown()
    files = [body.get("files", {}).get("wandb-history.jsonl", {}) for body in server.bodies("file_stream")]
    rows = [json.loads(row) for file in files for row in file.get("content", [])]
    assert [(row["_step"], row["loss"]) for row in rows] == [(5, 2)] and not capfd.readouterr().out


def test_mlflow_gets_requests_within_its_limits_and_prints_nothing(server, config, capfd):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    info = {"run_id": "1", "run_uuid": "1", "experiment_id": "2", "status": "RUNNING", "lifecycle_stage": "active"}
    server.answer = {"experiment": {"experiment_id": "2"}, "run": {"info": info}, "run_info": info}
    tracker = trackers.MlflowTracker(server.url, config)
    assert tracker.open("abc") == 0
    tracker.send([Point(step, 1.0, {"loss": 2.0}) for step in range(600)])
    tracker.finish("finished")
    batches = server.bodies("log-batch")
    assert all(len(batch.get("metrics", [])) <= 1000 and len(batch.get("params", [])) <= 100 for batch in batches)
    sent = [(int(each["step"]), each["key"]) for batch in batches for each in batch.get("metrics", [])]
    assert sent == [(step, key) for step in range(600) for key in ("loss", "step")]
    assert server.bodies("runs/update")[-1]["status"] == "FINISHED" and not capfd.readouterr().out
