"""Rows that worker processes make are the rank's own, and the workers live and die with the rank."""

import gc
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from itertools import chain, islice, repeat
from pathlib import Path

import psutil
import pytest
import torch

from maskwork.collation import collate
from maskwork.data_pipeline.loader.mixture import starting_cursors
from maskwork.data_pipeline.loader.workers import rows as row_workers
from maskwork.data_pipeline.loader.workers.process import Worker
from maskwork.distributed.collective import Collective
from maskwork.errors import Unavailable
from maskwork.io.files import lock_folder
from maskwork.training import host_batches
from maskwork.training.host_batches import BatchPacker, DataWorkers
from tests.corpus import tiny
from tests.data_pipeline.loader.test_lanes import loaders
from tests.io.test_remote import server  # noqa: F401
from tests.ranks import Job, history, wait_for

ENDLESS = ("train.steps=1000000", "train.valid_every=0")
SKIPPED = [(3, 4)]


def tensors(batch):
    """Every field. The buffer that they lie in also has gaps between them, which nothing fills."""
    sides = [side for side in (batch.inputs, batch.decoder) if side]
    fields = (value for holder in (batch, *sides) for value in vars(holder).values())
    return [value.tolist() for value in fields if isinstance(value, torch.Tensor) and value is not batch.buffer]


def assert_gives_the_mixtures_rows(data, mixture, steps):
    """Against rows that this process makes and stacks by itself."""
    cursors = starting_cursors(6, len(mixture.sources))
    packer = BatchPacker(range(6), 4, len(mixture.components), torch.device("cpu"))
    with data.batches(mixture, packer, 0, cursors, SKIPPED, steps, Collective()) as batches:
        for own in islice(mixture.batches(range(6), skip=SKIPPED), steps):
            got = next(batches)
            assert (got.number, got.components, got.cursors.tolist()) == (
                own.number,
                own.components,
                own.cursors.tolist(),
            )
            expected = [collate(own.examples[first : first + 4], first) for first in (0, 4)]
            assert [tensors(packed.to("cpu")) for packed in got.micro_batches] == list(map(tensors, expected))


@pytest.mark.parametrize(("family", "workers"), [("xlnet", 0), ("xlnet", 1), ("t5", 4), ("elmo", 2), ("unilm", 9)])
def test_any_number_of_workers_make_the_same_rows(family, workers, corpus):
    made = loaders(f"{family}-tiny", f"data.train=[{{path: {corpus}, weight: 3}}, {{path: {corpus}, weight: 1}}]")
    with closing(DataWorkers(made, workers)) as data:
        assert_gives_the_mixtures_rows(data, made.train, 8)


def test_a_batch_may_be_larger_than_the_shared_memory(corpus, monkeypatch):
    monkeypatch.setattr(host_batches, "_SHARED_BYTES", 3000)  # for the smaller micro-batch alone
    made = loaders("bert-tiny", f"data.train={corpus}")
    with closing(DataWorkers(made, 1)) as data:
        assert_gives_the_mixtures_rows(data, made.train, 3)


def test_workers_that_are_behind_get_help_and_the_rows_stay(corpus, monkeypatch, caplog):
    monkeypatch.setattr(host_batches, "most_workers", lambda: 3)
    monkeypatch.setattr(row_workers, "_LATE_SECONDS", 0)
    monkeypatch.setattr(Worker, "has_sent", lambda self: False)
    made = loaders("xlnet-tiny", f"data.train={corpus}")
    with caplog.at_level(logging.INFO, "maskwork"), closing(DataWorkers(made, "auto")) as data:
        assert_gives_the_mixtures_rows(data, made.train, 20)
    assert re.findall(r"(\d) workers now", caplog.text) == ["2", "3"]


def test_the_rank_hears_of_its_workers_retries(server, caplog):  # noqa: F811
    made = loaders("gpt-tiny", f"data.train={server.url}")
    packer, cursors = BatchPacker(range(6), 6, 1, torch.device("cpu")), starting_cursors(6, 1)
    server.faults = chain(["busy"] * 3, repeat(None))
    with (
        closing(DataWorkers(made, 2)) as data,
        data.batches(made.train, packer, 0, cursors, (), 1, Collective()) as batches,
    ):
        next(batches)
        assert (data.retries(), made.retries(), caplog.text.count("trying again")) == (3, 0, 3)


def test_a_stuck_worker_prints_its_stack_for_the_watchdog(capfd):
    def stuck_here(parent):
        parent.send(os.getpid())
        time.sleep(600)

    with closing(Worker(stuck_here)) as worker:
        pid = worker.receive()
        # Reading the capture empties it, and may lose what is written at that moment. So the signal is repeated.
        wait_for(lambda: "stuck_here" in capfd.readouterr().err or os.kill(pid, signal.SIGURG), timeout=30)


def test_a_worker_holds_none_of_its_parents_locks_sockets_offsets_or_garbage(tmp_path):
    class Garbage:
        def __del__(self):
            (tmp_path / f"freed by {os.getpid()}").touch()

    def work(parent):
        gc.collect()
        parent.send(file.read(2))
        parent.receive()

    (tmp_path / "file").write_text("abcd")
    near, far = socket.socketpair()
    gc.collect()
    with (tmp_path / "file").open("rb", buffering=0) as file, near:
        with lock_folder(tmp_path), far:
            cycle = Garbage()
            cycle.itself, cycle = cycle, None
            worker = Worker(work)
            first = worker.receive()
        with closing(worker), lock_folder(tmp_path):
            near.settimeout(30)
            assert (first, file.read(2), near.recv(1)) == (b"ab", b"ab", b"")
    gc.collect()
    assert [path.name for path in tmp_path.glob("freed*")] == [f"freed by {os.getpid()}"]


def test_closing_ends_a_stuck_worker_and_wakes_whoever_waits_for_it():
    def receive():
        with pytest.raises(Unavailable) as raised:
            worker.receive()
        errors.append(raised.value)

    worker, errors = Worker(lambda parent: time.sleep(600)), []
    (waiting := threading.Thread(target=receive)).start()
    worker.close()
    waiting.join(30)
    assert len(errors) == 1


def workers_of(job, run, rank=0):
    wait_for(lambda: history(run) or not job.processes[rank].is_alive())
    assert history(run), job.read("err")
    return psutil.Process(job.processes[rank].pid).children(recursive=True)


def have_ended(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_workers_ignore_the_ranks_signals_and_end_with_it_however_it_ends(corpus, tmp_path):
    with Job(*tiny("gpt", corpus, tmp_path, *ENDLESS, "data.workers=2")) as job:
        workers = workers_of(job, tmp_path)
        assert len(workers) == 3
        for worker in workers:
            assert "/dev/shm" not in Path(f"/proc/{worker.pid}/maps").read_text()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
                worker.send_signal(number)
        steps = len(history(tmp_path))
        wait_for(lambda: len(history(tmp_path)) > steps + 12)
        workers[-1].suspend()
        job.signal(0, signal.SIGKILL)
        wait_for(lambda: have_ended(workers))


@pytest.mark.parametrize(("ranks", "victim"), [(1, 0), (2, 1)], ids=["the packing process", "a peer's worker"])
def test_a_workers_death_saves_the_run_and_says_so(ranks, victim, corpus, tmp_path):
    with Job(*tiny("gpt", corpus, tmp_path, *ENDLESS, f"parallel.pipeline={ranks}"), ranks=ranks) as job:
        workers = workers_of(job, tmp_path, ranks - 1)
        workers[victim].kill()
        ended = job.wait()
    assert ended.status == 5 and f"A data worker (process {workers[victim].pid}) was killed by SIGKILL" in ended.err
    assert "Traceback" not in ended.err and have_ended(workers)
    assert [int(path.name[5:]) for path in tmp_path.glob("checkpoints/step-*")] == [history(tmp_path)[-1]["step"]]


SCRIPT = """
import os, sys, threading
import numpy as np, torch, maskwork

torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # OpenMP's threads now exist, and a fork does not have them.
unpicklable, makers = threading.Lock(), open("makers", "a", buffering=1)

def hide(window, rng, vocabulary):
    with unpicklable:
        print(os.getpid() * int(torch.ones(1 << 20).mean()), file=makers)
    if os.path.exists("fail") and os.getpid() != rank:
        raise KeyError("no such thing")
    ids = window.tokens.copy()
    ids[targets := rng.permutation(len(ids))[:3]] = vocabulary.need("mask", "hide")
    return maskwork.Example(maskwork.Tokens(ids), targets, window.tokens[targets])

rank = os.getpid()
settings = (*sys.argv[2:], "objective.name=__main__:hide")
losses = [maskwork.train(*settings, f"out={workers}", f"data.workers={workers}").loss for workers in (0, 2)]
print(losses[0] == losses[1], len(set(open("makers"))))
open("fail", "w").close()
try:
    maskwork.train(*settings, "out=failing")
except KeyError as error:
    print("in hide" in error.__notes__[0])
"""


@pytest.mark.slow
def test_an_objective_in_a_script_without_a_main_guard(corpus, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py", *(word for word in tiny("bert", corpus, "") if word != "out=")]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert ended.stdout.split() == ["True", "3", "True"], ended.stderr
