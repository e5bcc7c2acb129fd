"""A job that hangs ends, and the rank at fault is named."""

import functools
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from maskwork.config import TrainConfig
from maskwork.distributed.context import init_distributed
from maskwork.distributed.section_clock import SectionClock
from maskwork.distributed.watchdog import Watchdog, name_suspects
from tests.corpus import tiny
from tests.ranks import Job, history, launch, wait_for
from tests.simulated_cuda.gpu import SimulatedGpu


def sleep_in_step(step, stuck_rank, rank):
    from maskwork.models import Model

    forward = Model.forward

    def stuck_on_purpose(model, ctx, *arguments):
        time.sleep(999 if (rank, ctx.values.step) == (stuck_rank, step) else 0)
        return forward(model, ctx, *arguments)

    Model.forward = stuck_on_purpose


def test_a_stuck_rank_is_named_and_its_stack_written(corpus, tmp_path):
    command = tiny("gpt", corpus, tmp_path, "train.hang_timeout=4")
    ended = launch(*command, ranks=3, before=functools.partial(sleep_in_step, 3, 1))
    assert 0 not in ended.statuses and 3 in ended.statuses
    assert "hangs: rank 1 is stuck in the section 'compute'." in ended.err
    assert "stuck_on_purpose" in (tmp_path / "hangs" / "rank-1.txt").read_text()


@pytest.mark.parametrize(
    ("layout", "stuck"),
    [
        ("train.precision=bf16", 2),
        *(pytest.param(layout, 1, marks=pytest.mark.slow) for layout in ("parallel.zero=2", "parallel.pipeline=3")),
    ],
)
def test_under_nccl_only_the_stuck_rank_is_named(layout, stuck, corpus, tmp_path):
    """There the healthy ranks run on past the collective, and block wherever they next wait for their device."""
    command = tiny("gpt", corpus, tmp_path, "train.hang_timeout=10", layout)
    ended = launch(*command, ranks=3, gpu=SimulatedGpu(patience=5), before=functools.partial(sleep_in_step, 2, stuck))
    assert 0 not in ended.statuses and 3 in ended.statuses
    assert f"hangs: rank {stuck} is stuck in the section 'compute'." in ended.err
    assert len(list(tmp_path.glob("hangs/nccl_trace_rank_*"))) == 3


def test_a_frozen_rank_is_named(corpus, tmp_path):
    endless = ("train.steps=1000000", "train.valid_every=0", "checkpoint.every=0")
    with Job(*tiny("gpt", corpus, tmp_path, *endless, "train.hang_timeout=4"), ranks=2) as job:
        wait_for(lambda: history(tmp_path))
        job.signal(0, signal.SIGSTOP)
        ended = job.wait(ranks=[1])
    assert ended.status == 3 and "rank 0 does not answer" in ended.err


def test_among_many_busy_ranks_the_odd_one_comes_first():
    sections = dict.fromkeys(range(64), "optimizer") | {37: "compute"}
    assert name_suspects(sections, range(64)).startswith("rank 37 is stuck in the section 'compute';")


def test_one_rank_reads_the_notes_of_all_and_those_of_an_earlier_job_do_not_count(tmp_path, monkeypatch):
    def confer(job, stuck, rank):
        clock = SectionClock()
        clock.enter("data" if rank == stuck else "waiting")
        return Watchdog(tmp_path, job, rank, range(8, 40), clock, timeout=0).confer()

    listed_by, iterdir = set(), Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listed_by.add(threading.get_ident()) or iterdir(path))
    for job, stuck in (("first", 9), ("second", 30)):
        listed_by.clear()
        with ThreadPoolExecutor(32) as pool:
            verdicts = set(pool.map(functools.partial(confer, job, stuck), range(8, 40)))
        assert verdicts == {f"rank {stuck} is stuck in the section 'data'"} and len(listed_by) == 1
    (tmp_path / "file").touch()
    assert "cannot ask the others" in Watchdog(tmp_path / "file", "a", 0, [0], SectionClock(), 0).confer()


def print_the_timeouts(rank):
    from maskwork.engine.process_groups import ProcessGroups
    from maskwork.model_parallel.mesh import Mesh

    with init_distributed(TrainConfig(hang_timeout=600)) as world:
        groups = ProcessGroups(world, mesh := Mesh())
        made = (dist.group.WORLD, groups[mesh.tensor], groups[mesh.gradients], groups[mesh.replica], world.host_group)
        print(json.dumps([group._get_backend(world.device).options._timeout.total_seconds() for group in made]))


def test_collectives_time_out_just_after_the_watchdog_but_the_host_waits_for_data():
    assert json.loads(launch(program=print_the_timeouts).ok().out) == [720] * 4 + [timedelta(days=7).total_seconds()]
