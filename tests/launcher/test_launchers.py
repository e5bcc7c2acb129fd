"""The real launchers, as users start them."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.soak import soak
from maskwork.distributed.launcher_env import discover_ranks, free_port
from maskwork.runs.directory import CheckpointDir
from tests.corpus import tiny
from tests.ranks import assert_same_run, history, wait_for

BIN = Path(sys.executable).parent
ENDLESS = ("train.steps=1000000", "train.valid_every=0", "checkpoint.every=5")


def prefix(launcher):
    return {
        "deepspeed": [
            BIN / "deepspeed",
            "--num_gpus",
            2,
            "--master_addr",
            "127.0.0.1",
            "--master_port",
            free_port(),
            "--module",
            "maskwork",
        ],
        "torchrun": [
            BIN / "torchrun",
            "--nproc-per-node",
            2,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            free_port(),
            "-m",
            "maskwork",
        ],
        "mpirun": [BIN / "mpirun", "-n", 2, BIN / "maskwork"],
        "ours": [BIN / "maskwork"],
    }[launcher]


@contextmanager
def started(*command, **environment):
    process = psutil.Popen(
        list(map(str, command)),
        env=os.environ | {"OMP_NUM_THREADS": "1"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()


def first_port_of_the_kernel():
    return int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])


def succeeds(process):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    return output


def ranks_under(process):
    """The innermost processes with the command. A rank's data workers are forks of it, and do not count."""

    def is_fork(child):
        return (child.cmdline(), child.environ()) == (child.parent().cmdline(), child.parent().environ())

    started = [child for child in process.children(recursive=True) if "train" in child.cmdline() and not is_fork(child)]
    return [child for child in started if not set(child.children(recursive=True)) & set(started)]


def listening(process):
    """The addresses that a job's own sockets listen on."""
    sockets = (
        each for member in (process, *process.children(recursive=True)) for each in member.net_connections("tcp")
    )
    return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


def gone(processes):
    return not any(process.is_running() and process.status() != psutil.STATUS_ZOMBIE for process in processes)


@pytest.mark.parametrize(
    ("launcher", "family"),
    [
        ("deepspeed", "xlnet"),
        *(
            pytest.param(launcher, family, marks=pytest.mark.slow)
            for launcher in ("torchrun", "mpirun")
            for family in ("xlnet", "t5")
        ),
    ],
)
def test_a_launcher_gives_the_same_run(launcher, family, corpus, trained, tmp_path):
    with started(*prefix(launcher), *tiny(family, corpus, tmp_path)) as process:
        assert succeeds(process).count("x data 2") == 1
    assert_same_run(tmp_path, trained(family))


def planned(cli, *arguments):
    (layout,) = json.loads(cli("plan", *arguments, "--memory=1GiB", "--top=1", "--json").out)["layouts"]
    program, *rest = shlex.split(layout["command"])
    return [str(BIN / program), *rest]


@pytest.mark.slow
def test_the_planned_command_keeps_the_users_gpus(cli, corpus, tmp_path):
    command = planned(cli, *tiny("gpt", corpus, tmp_path, *ENDLESS, "train.device=cpu")[1:], "--devices=2")
    with started(*command, CUDA_VISIBLE_DEVICES="4,5") as process:
        wait_for(lambda: history(tmp_path) or process.poll() is not None)
        assert [rank.environ()["CUDA_VISIBLE_DEVICES"] for rank in ranks_under(process)] == ["4,5"] * 2
        (tmp_path / "STOP").touch()
        succeeds(process)


def test_planned_arguments_survive_the_shell_of_another_node(cli):
    """DeepSpeed builds the line, and a shell splits it. In between, pdsh replaces `%` and the letter after it."""
    from deepspeed.launcher import multinode_runner, runner

    given = ["data.train=part-{0..1}.jsonl", 'out=my "runs"/`a`', "data.valid=it's&100%new"]
    asked = runner.parse_args(planned(cli, "gpt-tiny", *given, "--devices=16", "batch.global_size=16")[1:])
    line = multinode_runner.PDSHRunner(asked, "").get_cmd({}, {"a": [0], "b": [0]})[0]
    words = re.sub("%(.)", lambda found: found[1] * (found[1] == "%"), " ".join(line[line.index("train") + 1 :]))
    received = subprocess.check_output(["bash", "-c", f"printf '%s\\n' {words}"], text=True).splitlines()
    assert received[:4] == ["gpt-tiny", *given]


@pytest.mark.slow
def test_the_manuals_command_for_deepspeeds_mpich_launcher(corpus, trained, tmp_path):
    """With DeepSpeed's usual pair of flags, and the manual's way to the result."""
    (tmp_path / "hostfile").write_text("localhost slots=2\n")
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2}}')
    here = ["--force_multi", "--no_ssh_check", "--master_addr", "127.0.0.1", "--master_port", free_port()]
    launcher = [BIN / "deepspeed", "--hostfile", tmp_path / "hostfile", *here, "--launcher", "mpich", BIN / "maskwork"]
    flags = ["--deepspeed", "--deepspeed_config", tmp_path / "ds.json", "--json"]
    with started(*launcher, *tiny("gpt", corpus, tmp_path / "run"), *flags, PATH=f"{BIN}:{os.environ['PATH']}") as job:
        output = succeeds(job)
    assert [json.loads(line)["step"] for line in output.splitlines() if line.startswith("{")] == [6], output
    assert "x data 2, ZeRO-2" in output
    assert_same_run(tmp_path / "run", trained("gpt"))


def test_a_signal_to_the_supervisor_saves_and_stops_without_a_warning(
    text_file, tmp_path, tmp_path_factory, monkeypatch
):
    """Its ranks also listen on loopback alone, and import nothing from the working folder."""
    monkeypatch.chdir(tmp_path_factory.mktemp("code"))
    for name in ("tokenizers", "types"):
        Path(f"{name}.py").write_text("print('warning: this ran')")
    with started(
        *prefix("ours"), *tiny("t5", text_file, tmp_path, *ENDLESS), "--ranks", 2, "--max-restarts", 2
    ) as process:
        wait_for(lambda: history(tmp_path))
        assert listening(process) == {"127.0.0.1"}
        assert int(ranks_under(process)[0].environ()["MASTER_PORT"]) < first_port_of_the_kernel()
        process.terminate()
        output = succeeds(process)
    assert (
        "Stopped by" in output
        and "warn" not in output.lower()
        and CheckpointDir(tmp_path).steps()[-1] == len(history(tmp_path))
    )


@pytest.mark.slow
@pytest.mark.parametrize(("launcher", "victim"), [("ours", 0), ("deepspeed", 0), ("deepspeed", 1)])
def test_no_rank_outlives_its_launcher(launcher, victim, corpus, tmp_path):
    with started(
        *prefix(launcher), *tiny("gpt", corpus, tmp_path, *ENDLESS), *["--ranks", 2] * (launcher == "ours")
    ) as process:
        wait_for(lambda: history(tmp_path))
        ranks = ranks_under(process)
        [process, *process.children()][victim].kill()
        wait_for(lambda: gone(ranks), 60)
    assert len(ranks) == 2 and CheckpointDir(tmp_path).steps()[-1] == len(history(tmp_path))


@pytest.mark.slow
def test_a_hung_rank_is_restarted_until_no_restart_is_left(corpus, tmp_path):
    with started(
        *prefix("ours"),
        *tiny("gpt", corpus, tmp_path, *ENDLESS, "train.hang_timeout=5"),
        "--ranks",
        2,
        "--max-restarts",
        1,
    ) as process:
        steps = len(wait_for(lambda: CheckpointDir(tmp_path).steps() and history(tmp_path)))
        (frozen := ranks_under(process))[1].suspend()
        wait_for(lambda: gone(frozen) and len(history(tmp_path)) > steps + 40)
        ranks_under(process)[0].kill()
        output = process.communicate(timeout=60)[0]
    assert process.returncode == 1 and "does not answer" in output and "Resuming" in output and "Giving up" in output


def test_a_free_port_is_kept_for_its_server():
    with socket.socket() as other, pytest.raises(OSError, match="already in use"):
        other.bind(("127.0.0.1", port := free_port()))
    with socket.create_server(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)):
        assert port < first_port_of_the_kernel()


@pytest.mark.slow
def test_a_mistake_is_not_restarted(tmp_path):
    with started(
        *prefix("ours"), *tiny("gpt", tmp_path / "missing", tmp_path / "run"), "--ranks", 2, "--max-restarts", 5
    ) as process:
        output = process.communicate(timeout=100)[0]
    assert process.returncode == 2 and output.count("does not exist") == 1 and "Traceback" not in output


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_short_soak(tmp_path):
    assert soak(tmp_path, kills=3, seed=1)["restarts"] == 3


@pytest.fixture
def hosts():
    with two_hosts() as prefixes:
        yield prefixes


@contextmanager
def two_hosts():
    """Two network namespaces joined by veth, as command prefixes."""
    names = [f"maskwork-{os.getpid()}-{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("this user cannot make network namespaces")
    try:
        commands = [
            f"netns add {names[1]}",
            f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}",
        ]
        for number, name in enumerate(names, start=1):
            commands += [
                f"-n {name} {rest}"
                for rest in (f"address add 10.77.0.{number}/24 dev wire", "link set wire up", "link set lo up")
            ]
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def on_both(stack, hosts, folder, slots, *arguments):
    (folder / "hostfile").write_text(f"10.77.0.1 slots={slots}\n10.77.0.2 slots={slots}\n")
    flags = ["--hostfile", folder / "hostfile", "--no_ssh", "--master_addr", "10.77.0.1"]
    return [
        stack.enter_context(
            started(*host, BIN / "deepspeed", *flags, "--node_rank", node, "--module", "maskwork", *arguments)
        )
        for node, host in enumerate(hosts)
    ]


@pytest.mark.slow
def test_one_job_spans_two_hosts(hosts, corpus, trained, tmp_path):
    with ExitStack() as stack:
        nodes = on_both(stack, hosts, tmp_path, 2, *tiny("t5", corpus, tmp_path / "run", "parallel.pipeline=2"))
        assert "pipeline 2 x data 2" in "".join(map(succeeds, nodes))
    assert_same_run(tmp_path / "run", trained("t5"))


@pytest.mark.slow
def test_a_first_host_whose_own_name_is_loopback(hosts, corpus, trained, tmp_path):
    """As on Debian, where a machine's name resolves to 127.0.1.1 on that machine alone."""
    with ExitStack() as stack:
        job = {"WORLD_SIZE": "2", "MASTER_PORT": str(free_port())}
        command = [BIN / "maskwork", *tiny("gpt", corpus, tmp_path)]
        nodes = [
            stack.enter_context(started(*host, *command, RANK=str(rank), MASTER_ADDR=master, **job))
            for rank, (host, master) in enumerate(zip(hosts, ("127.0.1.1", "10.77.0.1"), strict=True))
        ]
        assert "x data 2" in "".join(map(succeeds, nodes))
    assert_same_run(tmp_path, trained("gpt"))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_hosts_restart_together(hosts, corpus, trained, tmp_path):
    settings, run = ("train.steps=60", "checkpoint.every=5"), tmp_path / "run"
    with ExitStack() as stack:
        nodes = on_both(stack, hosts, tmp_path, 1, *tiny("gpt", corpus, run, *settings), "--max-restarts", 2)
        wait_for(lambda: CheckpointDir(run).steps())
        assert listening(nodes[0]) <= {"127.0.0.1", "10.77.0.1"}
        ranks_under(nodes[1])[0].kill()
        assert "Resuming" in "".join(map(succeeds, nodes))
    assert_same_run(run, trained("gpt", *settings))


def test_slurms_variables_become_torchs(monkeypatch):
    slurm = {
        "STEP_NUM_TASKS": "16",
        "STEP_NUM_NODES": "4",
        "STEP_NODELIST": "gpu[03-05],big1",
        "PROCID": "6",
        "LOCALID": "2",
        "JOB_ID": "7",
        "STEP_ID": "0",
    }
    monkeypatch.setattr(os, "environ", {f"SLURM_{name}": value for name, value in slurm.items()})
    discover_ranks()
    assert [os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")] == [
        "6",
        "16",
        "2",
        "4",
        "gpu03",
    ]


def test_help_imports_no_heavy_library():
    probe = (
        "import sys, maskwork.launcher.cli; print({'torch', 'numpy', 'pydantic', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], text=True) == "set()\n"
