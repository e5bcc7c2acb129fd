"""A real Prometheus on loopback, with the shipped rules and dashboard, watching a live run."""

import json
import re
import shutil
import signal
import socket
import statistics
import subprocess
import time
import urllib.parse
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from maskwork.distributed.launcher_env import free_port
from tests.corpus import tiny
from tests.ranks import Job, history, wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
ENDLESS = ("train.steps=1000000", "phases=[]", "train.valid_every=20", "checkpoint.every=20")
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as response:
        return response.read().decode()


def scrape(run, rank):
    return fetch(f"http://{json.loads((run / 'prometheus-targets.json').read_text())[rank]['targets'][0]}/metrics")


def samples(text):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_each_rank_answers_while_the_job_hangs_and_a_busy_port_ends_nothing(corpus, tmp_path):
    run = tmp_path / 'a "run"'
    with (
        socket.create_server(("127.0.0.1", 0)) as busy,
        Job(
            *tiny("unilm", corpus, run, *ENDLESS, "parallel.tensor=2", f"monitoring.port={busy.getsockname()[1]}"),
            ranks=2,
        ) as job,
    ):
        wait_for(lambda: len(history(run)) > 25)
        job.signal(1, signal.SIGSTOP)
        time.sleep(1)
        first, recent = samples(scrape(run, 0)), history(run)[-20:]
        last = recent[-1]
        job.signal(1, signal.SIGCONT)
        second = samples(scrape(run, 1))
        job.signal(0, signal.SIGTERM)
        assert "taking a free port" in job.wait().ok().err
    assert (
        first["maskwork_phase", "waiting"] == 1 and time.time() - first["maskwork_heartbeat_timestamp_seconds",] > 0.5
    )
    assert [first[f"maskwork_{name}",] for name in ("step", "loss", "grad_norm")] == [
        last["step"],
        last["loss"],
        last["grad_norm"],
    ]
    assert first["maskwork_tokens_total",] == last["step"] * 12 * 21 and ("maskwork_tokens_total",) not in second
    seconds = statistics.median_low(line["step_seconds"] for line in recent)
    assert first["maskwork_remaining_seconds",] == pytest.approx((10**6 - last["step"]) * seconds)
    assert ("maskwork_objective_loss", "unilm_seq2seq") in first and second["maskwork_own_work_seconds_total",] > 0
    assert first["maskwork_skipped_steps_total",] == 0 and first["maskwork_last_checkpoint_step",] >= 20
    assert json.loads((run / "prometheus-targets.json").read_text()) == []


@needs_prometheus
def test_promtool_accepts_the_configuration_and_every_alert_has_a_test():
    folder = DEPLOY / "prometheus"
    for arguments in (("check", "config", "prometheus.yml"), ("test", "rules", "alerts.test.yml")):
        subprocess.run(["promtool", *arguments], cwd=folder, check=True)
    rules = yaml.safe_load((folder / "alerts.yml").read_text())["groups"][0]["rules"]
    alerts = {rule["alert"] for rule in rules if "record" not in rule}
    assert alerts == {test["name"] for test in yaml.safe_load((folder / "alerts.test.yml").read_text())["tests"]}
    assert all(alert in (DEPLOY.parent / "docs" / "monitoring.md").read_text() for alert in alerts)


@contextmanager
def prometheus(folder, run):
    """The shipped files, with minutes turned into seconds."""
    (folder / "targets").mkdir(parents=True)
    (folder / "targets" / "run.json").symlink_to(run / "prometheus-targets.json")
    rules = re.sub(r"\b(\d+)m\b", r"\1s", (DEPLOY / "prometheus" / "alerts.yml").read_text()).replace(", 300)", ", 5)")
    (folder / "alerts.yml").write_text(rules)
    (folder / "prometheus.yml").write_text(
        re.sub(r"\d+s\b", "500ms", (DEPLOY / "prometheus" / "prometheus.yml").read_text())
    )
    address = f"127.0.0.1:{free_port()}"
    server = subprocess.Popen(
        [
            "prometheus",
            "--config.file=prometheus.yml",
            f"--web.listen-address={address}",
            "--storage.tsdb.path=data",
            "--log.level=error",
        ],
        cwd=folder,
    )

    def query(expression):
        with suppress(OSError):
            return json.loads(fetch(f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"))[
                "data"
            ]["result"]
        return []

    try:
        yield query
    finally:
        server.kill()
        server.wait()


def slow_down_when_told(rank):
    from maskwork.models import Model

    forward = Model.forward

    def slowed(model, *arguments):
        time.sleep(0.2 if rank == 1 and Path("slow").exists() else 0)
        return forward(model, *arguments)

    Model.forward = slowed


@needs_prometheus
@pytest.mark.slow
def test_prometheus_finds_a_run_and_tells_what_is_wrong_with_it(corpus, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = tmp_path / "watched"
    panels = json.loads((DEPLOY / "grafana" / "maskwork.json").read_text())["panels"]
    with (
        Job(
            *tiny("xlnet", corpus, run, *ENDLESS, "monitoring.layers_every=2"), ranks=2, before=slow_down_when_told
        ) as job,
        prometheus(tmp_path / "server", run) as query,
    ):

        def firing(alert):
            return [series["metric"] for series in query(f'ALERTS{{alertname="Maskwork{alert}", alertstate="firing"}}')]

        wait_for(
            lambda: query("count(rate(maskwork_own_work_seconds_total[5s])) == 2") and query("maskwork_valid_loss")
        )
        for rank in (0, 1):
            subprocess.run(["promtool", "check", "metrics"], input=scrape(run, rank), text=True, check=True)
        expressions = [target["expr"] for panel in panels for target in panel.get("targets", ())]
        empty = [e for e in expressions if not query(e.replace("$run", "watched").replace("$__rate_interval", "10s"))]
        # This run has no scores, no object store and no experts.
        lacking = ("score", "upload_failures_total", "upload_lag_seconds")
        lacking += ("expert_load_max", "expert_load_min", "experts_starved")
        assert empty == [f'maskwork_{name}{{run="$run"}}' for name in lacking]
        assert not firing("Stalled") and not firing("RankLost")
        (tmp_path / "slow").touch()
        assert [alert["rank"] for alert in wait_for(lambda: firing("Straggler"))] == ["1"]
        job.signal(1, signal.SIGSTOP)
        assert [alert["run"] for alert in wait_for(lambda: firing("Stalled"))] == ["watched"]
        assert [alert["rank"] for alert in wait_for(lambda: firing("RankLost"))] == ["1"]
