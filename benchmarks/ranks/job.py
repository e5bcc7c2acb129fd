"""Three ranks of one simulated job, each in a process, from the start or the checkpoint to the end of step 1."""

import json
import multiprocessing
import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.peak import peak_kib
from benchmarks.ranks.absent_files import AbsentFiles
from benchmarks.ranks.peers import Peers
from maskwork.checkpoint.format import Checkpoint
from maskwork.config import read_settings
from maskwork.distributed.context import DistContext
from maskwork.distributed.stopping import StopRequests
from maskwork.engine import copies
from maskwork.engine.engine import Engine
from maskwork.runs.directory import CheckpointDir
from maskwork.training.checkpointer import CheckpointManager
from maskwork.training.run import pretrain
from maskwork.training.trainer import Trainer

PARTS = ("start", "step", "save")
_ONE_STEP = ["train.stop_at=1", "checkpoint.background=false", "monitoring.port=0", "train.device=cpu"]


def run_job(scratch: Path, size: int, settings: Sequence[str]) -> dict[int, dict[str, Any]]:
    """By rank, the cost of each part. The middle rank is the one with most children in the tree, after the first."""
    context, ranks = multiprocessing.get_context("fork"), (0, size // 2, size - 1)
    (first_down, middle_up), (middle_down, last_up) = context.Pipe(), context.Pipe()
    pipes = ((None, first_down), (middle_up, middle_down), (last_up, None))
    processes = [
        context.Process(target=_run_rank, args=(scratch, rank, size, settings, *ends), daemon=True)
        for rank, ends in zip(ranks, pipes, strict=True)
    ]
    for process in processes:
        process.start()
    while running := [process.sentinel for process in processes if process.exitcode is None]:
        wait(running)
        if any(process.exitcode for process in processes):
            sys.exit("A simulated rank has failed.")
    return {rank: json.loads((scratch / f"cost-{rank}.json").read_text()) for rank in ranks}


def _run_rank(
    scratch: Path, rank: int, size: int, settings: Sequence[str], up: Connection | None, down: Connection | None
) -> None:
    os.environ["LOCAL_RANK"] = "0"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed calls collectives by their old names.
    dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
    world = DistContext(rank, size, 0, torch.device("cpu"), dist.new_group(backend="fake"))
    # The fake group gathers no weights, so copies would differ. Their checksums are computed and sent, but as zeros.
    checksum = copies.checksum
    copies.checksum = lambda values: 0 * checksum(values)
    # ZeRO-3 compares its order of layers with a broadcast from rank 0, which the fake group does not carry.
    sys.modules["deepspeed.runtime.zero.partitioned_param_coordinator"].assert_ints_same_as_other_ranks = lambda _: None
    peers = Peers(world, up, down)
    files = AbsentFiles(scratch, peers)
    costs: dict[str, Any] = {}
    resident, marks = psutil.Process().memory_info().rss, [(time.process_time(), 0)]

    def end_of(part: str) -> None:
        seconds, moved = time.process_time() - peers.made_up_seconds, peers.bytes_moved
        costs.setdefault(part, {"seconds": seconds - marks[-1][0], "bytes": moved - marks[-1][1]})
        marks.append((seconds, moved))

    for loading in ("load_weights", "load_state_dict"):
        _before(Engine, loading, files.learn_layout)
    _before(Trainer, "train", lambda _: end_of("start"))
    _before(CheckpointManager, "save_last", lambda _: end_of("step"))
    summary = pretrain(read_settings("t5-11b", [*settings, *_ONE_STEP, f"out={scratch}/run"]), world, StopRequests())
    end_of("save")
    assert summary.step == 1 and Checkpoint(CheckpointDir(summary.out).path(1)).manifest.progress.updates == 1
    (scratch / f"cost-{rank}.json").write_text(json.dumps(costs | {"added_bytes": peak_kib() * 1024 - resident}))


def _before(owner: type, name: str, hook: Callable[[Any], None]) -> None:
    method = getattr(owner, name)

    def hooked(self: object, *arguments: object) -> object:
        hook(self)
        return method(self, *arguments)

    setattr(owner, name, hooked)
