"""A run in SeaweedFS from two hosts, through a kill in a multipart upload and a frozen store. It needs root and `weed`.

Nothing is patched, so the leases and pauses are the real ones. The hosts are network namespaces with no other route.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.common import history, long_document
from benchmarks.soak import steps_done
from tests.io.test_remote import SeaweedFs
from tests.launcher.test_launchers import started, two_hosts
from tests.ranks import wait_for

URL, STEPS, EVERY = "s3://runs/gpt", 72, 6
_PATIENCE = 600
_MAKE_BUCKET = """
import s3fs, tenacity
store = s3fs.S3FileSystem()
attempt = lambda: (store.makedirs("runs", exist_ok=True), store.pipe("runs/probe", b"x" * 100_000))
tenacity.Retrying(stop=tenacity.stop_after_attempt(120), wait=tenacity.wait_fixed(1))(attempt)
"""


def size_of(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern))


def drill(folder: Path, hosts: list[list[str]], server: SeaweedFs) -> dict[str, Any]:
    """Raises AssertionError if the run is not the unbroken one."""
    environment = server.environment | {"WORLD_SIZE": "2", "MASTER_ADDR": server.address, "MASTER_PORT": "29500"}
    corpus, disks = long_document(folder, 400_000), [folder / "a", folder / "b"]
    command = [sys.executable, "-m", "maskwork", "train", "gpt-tiny", f"data.train={corpus}", "out=run"]
    command += ["model.width=512", "model.ffn=2048", "model.layers=6", "data.seq_len=16", "batch.global_size=2"]
    command += [f"train.steps={STEPS}", "train.valid_every=0", "optimizer.lr=1e-4", "optimizer.eps=1e-4"]
    remote = [f"checkpoint.remote={URL}", f"checkpoint.every={EVERY}", "checkpoint.keep=2"]
    run, results = disks[0] / "run", {}

    def on_empty_disks(stack: ExitStack, *overrides: str) -> list[Any]:
        for disk in disks:
            shutil.rmtree(disk, ignore_errors=True)
            disk.mkdir()
        return [
            stack.enter_context(started(*host, "env", "-C", disk, *command, *overrides, RANK=str(rank), **environment))
            for rank, (host, disk) in enumerate(zip(hosts, disks, strict=True))
        ]

    def metric(name: str) -> float:
        read = "import urllib.request as u; print(u.urlopen('http://127.0.0.1:9400/metrics').read().decode())"
        lines = subprocess.run([*hosts[0], sys.executable, "-c", read], capture_output=True, text=True).stdout
        return next((float(line.split()[1]) for line in lines.splitlines() if line.startswith(f"maskwork_{name} ")), 0)

    subprocess.run([*hosts[1], sys.executable, "-c", _MAKE_BUCKET], env=os.environ | server.environment, check=True)
    subprocess.run([*command, "checkpoint.every=0", "monitoring.port=0"], cwd=folder, check=True, capture_output=True)
    whole = size_of(folder, "run/checkpoints/*/rank-*")
    results["megabytes in a checkpoint"] = whole // 10**6

    with ExitStack() as stack:  # Leaving it kills both ranks: once the first checkpoint and a part of the next are in.
        on_empty_disks(stack, *remote, "monitoring.port=9400")
        wait_for(lambda: size_of(server.folder, "*.dat") > 1.2 * whole, _PATIENCE)
    results["killed at step"] = steps_done(run)

    with ExitStack() as stack:
        ranks = on_empty_disks(stack, *remote, "monitoring.port=9400", "parallel.tensor=2")
        wait_for(lambda: (run / "prometheus-targets.json").exists(), _PATIENCE)
        server.process.send_signal(signal.SIGSTOP)
        frozen_at, since = steps_done(run), time.monotonic()
        wait_for(lambda: steps_done(run) >= frozen_at + 4 * EVERY, _PATIENCE)
        results["steps while frozen"] = f"{frozen_at} to {steps_done(run)}, in {time.monotonic() - since:.0f} s"
        results |= {name: metric(name) for name in ("remote_checkpoint_step", "upload_backlog", "upload_lag_seconds")}
        server.process.send_signal(signal.SIGCONT)
        ranks[1].terminate()
        results["log of the second job"] = ranks[0].communicate(timeout=_PATIENCE)[0].splitlines()
        assert [rank.wait() for rank in ranks] == [0, 0], results

    with ExitStack() as stack:
        ranks = on_empty_disks(stack, *remote, "parallel.zero=3")
        results["log of the third job"] = ranks[0].communicate(timeout=_PATIENCE)[0].splitlines()
        assert [rank.wait() for rank in ranks] == [0, 0], results

    broken, unbroken = history(run), history(folder / "run")
    assert [line["step"] for line in broken] == list(range(1, STEPS + 1))
    differences = (abs(ours["loss"] / theirs["loss"] - 1) for ours, theirs in zip(broken, unbroken, strict=True))
    results["largest relative difference of a loss"] = largest = max(differences)
    assert largest < 1e-4, results
    return results


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, two_hosts() as hosts:
        (folder := Path(scratch, "weed")).mkdir()
        server = SeaweedFs(folder, "10.77.0.1", hosts[0])
        server.start()
        try:
            print(json.dumps(drill(Path(scratch), hosts, server), indent=1))
        finally:
            server.stop()


if __name__ == "__main__":
    main()
