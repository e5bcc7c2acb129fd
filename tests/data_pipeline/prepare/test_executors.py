"""However the work is shared out, and wherever it is written, the folder has the same bytes."""

import functools
import http.server
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from maskwork.data_pipeline.executors import indexed
from maskwork.data_pipeline.prepare.stages import Stage
from tests.data_pipeline.prepare.support import contents, dropped, make_small, pages, write
from tests.io.test_remote import store  # noqa: F401
from tests.ranks import Job, launch

pytest.importorskip("datatrove")
LOCAL = ("--executor", "local", "--workers")


@pytest.fixture
def crawl(tmp_path, small):
    """The arguments of a job with a large file, small ones, copies, an overlap and a bad record."""
    texts = pages(200)
    write(tmp_path / "in" / "a.jsonl", [*texts[:150], texts[3]])
    write(tmp_path / "in" / "b.jsonl", [*texts[150:], *texts[::20], *(f"Also {text}" for text in texts[5::20])])
    (tmp_path / "in" / "c.jsonl").write_text('{"text": "One more."}\n{"text": "And another."}\n{bad\n')
    (tmp_path / "task.txt").write_text(texts[77][:200])
    return tmp_path / "in", "--deduplicate", "near", "--decontaminate", tmp_path / "task.txt", "--skip-bad"


@pytest.fixture
def expected(crawl, prepare, tmp_path):
    prepare(*crawl, out=tmp_path / "plain")
    assert len(dropped(tmp_path / "plain")) == 22 and len(list(tmp_path.glob("plain/00001-*.tar"))) > 1
    return contents(tmp_path / "plain")


def small_and_killed(stage_name, rank):
    """At its second task of this stage, the command is killed, and not its workers."""
    make_small()
    run, command = Stage.run, os.getpid()

    def or_kill(stage, task, *others):
        if stage.name == stage_name and task.number == 1:
            os.kill(command, signal.SIGKILL)
            signal.pause()
        run(stage, task, *others)

    Stage.run = or_kill


def test_workers_and_indexed_tasks_in_any_order(crawl, expected, prepare, tmp_path):
    for workers in (1, 4):
        prepare(*crawl, *LOCAL, workers, out=tmp_path / str(workers))
        assert contents(tmp_path / str(workers)) == expected
    finished = [prepare(*crawl, "--shard", f"{index}/4")["finished"] for index in (2, 0, 3, 1, 2)]
    assert finished == [False, False, False, True, True]
    assert contents(tmp_path / "out") == expected and not (tmp_path / "out" / ".work").exists()


@pytest.mark.slow
def test_indexed_tasks_at_once_train_one_tokenizer(crawl, prepare, tmp_path):
    prepare(*crawl, "--vocab-size", 500, out=tmp_path / "plain", tokenizer=None)
    command = ("data", "prepare", *crawl, "--vocab-size", 500, "--out", tmp_path / "out", "--shard")
    with ExitStack() as running:
        for job in [running.enter_context(Job(*command, f"{n}/3", before=make_all_small)) for n in range(3)]:
            job.wait().ok()
    assert contents(tmp_path / "out") == contents(tmp_path / "plain")


@pytest.mark.slow
def test_under_mpi(crawl, expected, corpus, tmp_path):
    program = f"from {make_small.__module__} import *; from maskwork.launcher.cli import main; make_small(); main()"
    command = ("data", "prepare", *crawl, "--tokenizer", corpus, "--out", tmp_path / "out")
    mpirun = (Path(sys.executable).with_name("mpirun"), "-n", "3", sys.executable, "-c", program)
    subprocess.run([*mpirun, *command], cwd=Path(__file__).parents[3], check=True, timeout=200)
    assert contents(tmp_path / "out") == expected


def make_all_small(rank):
    make_small()


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["matching", "tokenising"])
def test_a_killed_job_resumes_by_task_and_only_as_it_was(stage, crawl, expected, corpus, prepare, cli, tmp_path):
    command = ("data", "prepare", *crawl, "--tokenizer", corpus, "--out", tmp_path / "out")
    assert launch(*command, *LOCAL, 1, before=functools.partial(small_and_killed, stage)).status == -signal.SIGKILL
    files = [*tmp_path.glob("out/*.tar"), *tmp_path.glob("out/signatures/*")]
    kept = {path: path.stat().st_mtime_ns for path in files}
    assert "other files or settings" in cli(*command, "--deduplicate", "exact").err
    times = (tmp_path / "task.txt").stat()
    os.utime(tmp_path / "task.txt", (0, 0))
    assert "other files or settings" in cli(*command).err
    os.utime(tmp_path / "task.txt", ns=(times.st_atime_ns, times.st_mtime_ns))
    prepare(*crawl)
    assert kept == {path: path.stat().st_mtime_ns for path in files} != {} and contents(tmp_path / "out") == expected


@pytest.mark.slow
def test_an_indexed_task_stands_in_for_one_that_has_died(crawl, expected, corpus, prepare, tmp_path, monkeypatch):
    command = ("data", "prepare", *crawl, "--tokenizer", corpus, "--out", tmp_path / "out", "--shard", "1/2")
    assert launch(*command, before=functools.partial(small_and_killed, "scanning")).status == -signal.SIGKILL
    monkeypatch.setattr(indexed, "_SILENT_SECONDS", 1)
    assert [prepare(*crawl, "--shard", f"{index}/2")["finished"] for index in (0, 1)] == [False, True]
    assert contents(tmp_path / "out") == expected


def test_a_workers_mistake_and_its_death_are_reported(crawl, corpus, cli, tmp_path, monkeypatch):
    command = ("data", "prepare", *crawl, "--tokenizer", corpus, "--out", tmp_path / "out", *LOCAL, 2)
    monkeypatch.setattr("maskwork.data_pipeline.prepare.preparation._FILES_TO_GLIMPSE", 1)
    ended = cli(*(each for each in command if each != "--skip-bad"))
    assert ended.status == 2 and "c.jsonl, line 3" in ended.err and "Traceback" not in ended.err
    shutil.rmtree(tmp_path / "out")
    monkeypatch.setattr(Stage, "run", lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    assert (ended := cli(*command)).status == 5 and "lower --workers" in ended.err


@pytest.mark.slow
def test_in_an_s3_server(store, crawl, corpus, prepare, cli, tmp_path):  # noqa: F811
    def fetched(name):
        store.client.get(f"box/{name}/", str(tmp_path / name), recursive=True)
        return contents(tmp_path / name)

    store.client.pipe({f"box/in/{path.name}": path.read_bytes() for path in crawl[0].iterdir()})
    job = ("s3://box/in", *crawl[1:])
    prepare(*job, out=tmp_path / "plain")
    prepare(*job, *LOCAL, 3, out="s3://box/workers")
    for index in (1, 0):
        prepare(*job, "--shard", f"{index}/2", out="s3://box/indexed")
    killed = ("data", "prepare", *job, "--tokenizer", corpus, "--out", "s3://box/killed")
    before = functools.partial(killed_in_a_store, store.environment)
    assert launch(*killed, *LOCAL, 2, before=before).status == -signal.SIGKILL
    assert "other files or settings" in cli(*killed, "--documents", "line").err
    prepare(*job, out="s3://box/killed")
    assert fetched("workers") == fetched("indexed") == fetched("killed") == contents(tmp_path / "plain")
    assert "already exists" in cli(*killed).err

    more = write(tmp_path / "more.jsonl", [*pages(9, seed=1), *pages(2)])
    for out in (tmp_path / "plain", "s3://box/killed"):
        assert prepare(more, "--append", "--deduplicate", "near", out=out)["dropped"]["exact copy"][str(more)] == 2
    shutil.rmtree(tmp_path / "killed")
    assert fetched("killed") == contents(tmp_path / "plain") and cli("data", "verify", "s3://box/killed").status == 0


def killed_in_a_store(environment, rank):
    os.environ.update(environment)
    small_and_killed("tokenising", rank)


@pytest.fixture
def signed_url(tmp_path):
    """Of a file that is served only with its query."""
    write(tmp_path / "served" / "a.jsonl", pages(20) * 2)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if self.path.endswith("?sig=hunter2") else self.send_error(403)

    handler = functools.partial(Handler, directory=tmp_path / "served")
    Handler.log_message = lambda *_: None
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/a.jsonl?sig=hunter2"
        server.shutdown()


@pytest.mark.slow
def test_the_scripts_that_slurm_gets(signed_url, corpus, prepare, cli, tmp_path, monkeypatch):
    """A stand-in for sbatch runs each script, as the only job of its array."""
    run = 'SLURM_ARRAY_TASK_ID=0 SLURM_NODELIST=here bash "${@: -1}" >&2 && echo Submitted batch job 1'
    (tmp_path / "bin").mkdir()
    for name, line in (("sbatch", run), ("scontrol", "echo here")):
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash\n{line}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    (tmp_path / "a folder").mkdir()
    monkeypatch.chdir(tmp_path / "a folder")
    prepare(signed_url, "--deduplicate", "exact", out=tmp_path / "plain")
    ended = cli(
        "data",
        "prepare",
        signed_url,
        "--deduplicate",
        "exact",
        "--tokenizer",
        corpus,
        "--out",
        "out",
        "--executor=slurm",
    )
    assert ended.status == 0 and contents(Path("out")) == contents(tmp_path / "plain"), ended.err
    written = [path.read_bytes() for path in Path().rglob("*") if path.is_file()]
    assert not any(b"hunter2" in content for content in [*written, (ended.out + ended.err).encode()])
    scripts = [path.read_text() for path in Path().rglob("*.slurm")]
    assert len(scripts) == 4 and all("#SBATCH --array=0-0%256" in script for script in scripts)


SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES
"""
WITH_SLURM = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, getaddrinfo says that there is no IPv4.
mungekey --create --keyfile munge.key
munged --force --key-file="$PWD/munge.key" --socket="$PWD/munge.socket" --pid-file="$PWD/munge.pid" \\
    --log-file="$PWD/munge.log" --seed-file="$PWD/munge.seed"
slurmctld -D 2>slurmctld.log &
slurmd -D 2>slurmd.log &
timeout 60 bash -c 'until sinfo 2>/dev/null | grep -q idle; do sleep 1; done'
cd "a folder"
"$@"
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_on_a_real_slurm(corpus, prepare, tmp_path, monkeypatch):
    """It has namespaces of its own: there it can listen only on loopback, and its daemons end with the command."""
    alone = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged", "ip"))) or subprocess.call([*alone, "true"]):
        pytest.skip("Slurm is not installed, or this user cannot make namespaces")
    for number in range(2):
        write(tmp_path / "in" / f"{number}.jsonl", pages(9, seed=number) + pages(3))
    for name in ("state", "spool", "a folder"):
        (tmp_path / name).mkdir()
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(host=socket.gethostname().split(".")[0], folder=tmp_path))
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setattr("maskwork.data_pipeline.prepare.parts.PART_BYTES", 1)
    prepare(*(job := (tmp_path / "in", "--deduplicate", "near")), out=tmp_path / "plain")
    program = "import maskwork.data_pipeline.prepare.parts as p, maskwork.launcher.cli as c; p.PART_BYTES = 1; c.main()"
    command = ["data", "prepare", *job, "--tokenizer", corpus, "--out", "out", "--executor", "slurm"]
    on_slurm = [*alone, "bash", "-c", WITH_SLURM, "bash", sys.executable, "-c", program, *command]
    subprocess.run(on_slurm, cwd=tmp_path, check=True, timeout=500)
    assert contents(tmp_path / "a folder" / "out") == contents(tmp_path / "plain")
    assert len(list(tmp_path.glob("a folder/slurm_logs/*/*.out"))) == 2 + 1 + 1 + 2


def test_the_kubernetes_job_runs_as_written(corpus, cli, tmp_path):
    job = yaml.safe_load((Path(__file__).parents[3] / "deploy/kubernetes/prepare.yaml").read_text())["spec"]
    (container,) = job["template"]["spec"]["containers"]
    places = {"s3://BUCKET/crawl": write(tmp_path / "a.jsonl", pages(9)), "s3://BUCKET/corpus": tmp_path / "out"}
    places["HuggingFaceTB/SmolLM2-135M"] = corpus
    arguments = [str(places.get(each, each)) for each in container["command"][1:] + container["args"]]
    assert job["completionMode"] == "Indexed" and arguments[-1] == f"$(INDEX)/{job['completions']}"
    assert json.loads(cli(*arguments[:-1], arguments[-1].replace("$(INDEX)", "0"), "--json").out)["documents"] == 9
