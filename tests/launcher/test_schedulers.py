"""The Slurm script with stand-ins for Slurm's commands, and the Kubernetes manifest's pods on network namespaces."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from maskwork.config import load_config
from maskwork.distributed.context import init_distributed
from maskwork.distributed.stopping import StopRequests
from maskwork.launcher.commands.train import print_summary
from maskwork.training.run import Summary
from tests.corpus import tiny
from tests.launcher.test_launchers import BIN, hosts, started  # noqa: F401
from tests.monitoring.test_prometheus import DEPLOY, needs_prometheus
from tests.ranks import history, launch, wait_for

SETTINGS, SERVICE, JOB = yaml.safe_load_all((DEPLOY / "kubernetes" / "job.yaml").read_text())
POD = JOB["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]


@pytest.mark.parametrize(
    ("stopped_by", "status", "requeued"),
    [
        *(("SIGUSR1", 75, True), ("STOP", 75, False), ("train.stop_at", 75, False)),
        *((None, 0, False), (None, 2, False), (None, 5, True)),
    ],
)
def test_the_slurm_script_requeues_a_run_that_nobody_asked_to_stop(stopped_by, status, requeued, tmp_path, capsys):
    (tmp_path / "STOP").touch()
    print_summary(
        Summary(Path("run"), 5, StopRequests().due(tmp_path / "STOP", None) if stopped_by == "STOP" else stopped_by),
        True,
    )
    (tmp_path / "summary").write_text(capsys.readouterr().out)
    for name, rest in (("srun", f"cat summary; exit {status}"), ("scontrol", "")):
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s\\n" "$@" > {name}.arguments; {rest}')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7", "SLURM_GPUS_ON_NODE": "8"}
    command = ["bash", DEPLOY / "slurm.sbatch", "gpt-tiny", "out=a run"]
    ended = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    assert ended.returncode == (0 if status in (75, 5) else status) and json.loads(ended.stdout)["step"] == 5
    assert "train\ngpt-tiny\nout=a run\ntrain.stopped_status=75\n" in (tmp_path / "srun.arguments").read_text()
    assert [path.read_text() for path in tmp_path.glob("scontrol.arguments")] == ["requeue\n7\n"] * requeued
    if status == 5:  # An outage that does not end.
        again = subprocess.run(command, cwd=tmp_path, env=environment | {"MAX_OUTAGES": "1"}, capture_output=True)
        assert again.returncode == 5 and not list(tmp_path.glob(".maskwork*"))


def test_the_manifests_parts_agree(tmp_path):
    variables, name = {each["name"]: each.get("value") for each in CONTAINER["env"]}, JOB["metadata"]["name"]
    assert JOB["spec"]["completions"] == JOB["spec"]["parallelism"] == int(variables["WORLD_SIZE"])
    assert variables["MASTER_ADDR"] == f"{name}-0.{POD['spec']['subdomain']}"
    assert (SERVICE["metadata"]["name"], *SERVICE["spec"]["selector"].values()) == (POD["spec"]["subdomain"], name)
    (tmp_path / "run.yaml").write_text(SETTINGS["data"]["run.yaml"])
    settings = load_config(tmp_path / "run.yaml", [each for each in CONTAINER["args"] if not each.startswith("--")])
    gpus = CONTAINER["resources"]["limits"]["nvidia.com/gpu"]
    assert f"--ranks={gpus}" in CONTAINER["args"]
    assert [port["containerPort"] - settings.monitoring.port for port in CONTAINER["ports"]] == list(range(gpus))
    ignored = [
        rule.get("onExitCodes") for rule in JOB["spec"]["podFailurePolicy"]["rules"] if rule["action"] == "Ignore"
    ]
    assert {"operator": "In", "values": [settings.train.stopped_status]} in ignored


@needs_prometheus
def test_prometheus_keeps_the_ranks_of_running_pods(tmp_path):
    """The shipped relabelling, on the labels that Kubernetes' discovery gives. Debian's Prometheus lacks that."""
    (scrape,) = yaml.safe_load((DEPLOY / "kubernetes" / "prometheus.yml").read_text())["scrape_configs"]
    del scrape["kubernetes_sd_configs"]

    def target(phase, app):
        labels = {"label_app_kubernetes_io_name": app, "phase": phase, "controller_name": "pretrain"}
        labels |= {"container_port_name": CONTAINER["ports"][3]["name"]}
        labels |= {"annotation_batch_kubernetes_io_job_completion_index": "1"}
        return {"targets": ["127.0.0.1:1"], "labels": {f"__meta_kubernetes_pod_{k}": v for k, v in labels.items()}}

    ours = POD["metadata"]["labels"]["app.kubernetes.io/name"]
    scrape["static_configs"] = [target("Running", ours), target("Succeeded", ours), target("Running", "other")]
    (tmp_path / "prometheus.yml").write_text(yaml.dump({"scrape_configs": [scrape]}))
    command = ["promtool", "check", "service-discovery", "--timeout=1s", tmp_path / "prometheus.yml", "maskwork"]
    kept = [each["labels"] for each in json.loads(subprocess.check_output(command)) if each["labels"]]
    assert [(each["job"], each["run"], each["rank"]) for each in kept] == [("maskwork", "pretrain", "1/3")]


def pod(host, index, folder):
    """The manifest's command and variables, with one rank. Names resolve by `folder`'s hosts file alone."""
    variables = {each["name"]: each.get("value", str(index)) for each in CONTAINER["env"]}
    program, *arguments = (*CONTAINER["command"], *CONTAINER["args"], "--ranks=1")
    mounts = " && ".join(f"mount --bind {folder / name} /etc/{name}" for name in ("hosts", "nsswitch.conf"))
    inside = ["unshare", "--mount", "--uts", "sh", "-c", f'{mounts} && hostname pretrain-{index} && exec "$@"', "pod"]
    return started(*host, *inside, BIN / program, *(a.replace("/config", str(folder)) for a in arguments), **variables)


@pytest.mark.slow
def test_pods_meet_when_the_first_comes_late_and_all_report_an_eviction(hosts, corpus, tmp_path):  # noqa: F811
    run = tmp_path / "run"
    _, preset, *overrides = tiny("gpt", corpus, run, "train.steps=1M")
    settings = dict(override.split("=") for override in overrides if "monitoring" not in override)
    (tmp_path / "run.yaml").write_text(yaml.dump({"extends": preset} | settings))
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    (tmp_path / "hosts").write_text("127.0.0.1 localhost\n10.77.0.2 pretrain-1.pretrain pretrain-1\n")
    with ExitStack() as stack:
        second = stack.enter_context(pod(hosts[1], 1, tmp_path))
        assert "Waiting for the first process of the job at pretrain-0.pretrain" in second.stdout.readline()
        with (tmp_path / "hosts").open("a") as file:
            file.write("10.77.0.1 pretrain-0.pretrain pretrain-0\n")
        first = stack.enter_context(pod(hosts[0], 0, tmp_path))
        wait_for(lambda: history(run), 300)
        fetch = "import urllib.request as r; print(r.build_opener(r.ProxyHandler({})).open('%s').read().decode())"
        address = f"http://10.77.0.2:{CONTAINER['ports'][0]['containerPort']}/metrics"
        assert 'data_rank="1"' in subprocess.check_output([*hosts[0], BIN / "python", "-c", fetch % address], text=True)
        second.terminate()
        outputs = [each.communicate(timeout=100)[0] for each in (first, second)]
    assert (first.returncode, second.returncode) == (75, 75), outputs
    assert f"saved at step {len(history(run))} " in outputs[0] and "Restarting" not in "".join(outputs)


def meet_with_another_count_of_restarts(rank):
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
    with init_distributed() as world:
        assert world.collective.gather(rank) == [0, 1]


def test_the_ranks_of_a_new_pod_meet_those_of_one_that_has_restarted():
    launch(program=meet_with_another_count_of_restarts, ranks=2).ok()
