"""The simulated NCCL gives the right values, holds its callers to the real one's rules, and hangs where it would."""

import functools
import threading
import time

import pytest
import torch
import torch.distributed as dist

from tests.ranks import Job, wait_for
from tests.simulated_cuda import SimulatedGpu
from tests.simulated_cuda.checks.support import assert_fault, run_clean


def join(rank):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    dist.init_process_group("nccl")
    return torch.full((4,), rank + 1.0, device="cuda")


def exchange(rank):
    x, peer = join(rank), 1 - rank
    gathered, part, received = x.new_empty(8), x.new_empty(2), x.new_empty(4)
    dist.all_gather_into_tensor(gathered, x, async_op=True).wait()
    dist.reduce_scatter_tensor(part, x)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, peer), dist.P2POp(dist.irecv, received, peer)]):
        work.wait()
    assert (gathered.tolist(), part.tolist(), received.tolist()) == ([1] * 4 + [2] * 4, [3, 3], [peer + 1] * 4)
    half = x.bfloat16()
    dist.all_reduce(half, async_op=True)
    torch.cuda.synchronize()
    assert half.tolist() == [3] * 4
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
    dist.barrier()


@pytest.mark.parametrize("gpus", [{"count": 2}, {"count": 1, "shared": False}])
def test_collectives_give_their_values_and_are_counted(gpus):
    counts = run_clean(exchange, ranks=2, **gpus)["total"]
    sizes = {"all_gather float32": 32, "reduce_scatter float32": 16, "all_reduce bfloat16": 8}
    sizes |= {"send float32": 16, "recv float32": 16, "barrier": 0}
    assert counts["collective_bytes"] == sizes
    assert counts["collectives"] == dict.fromkeys(sizes, 1)


def both_send_first(x, rank):
    works = [dist.isend(x, 1 - rank), dist.irecv(torch.empty_like(x), 1 - rank)]
    for work in works:
        work.wait()


def tags_in_another_order(x, rank):
    """gloo would sort these out by their tags."""
    if rank == 0:
        works = [dist.isend(x[:1], 1, tag=1), dist.isend(x[1:], 1, tag=2)]
    else:
        works = [dist.irecv(x[1:], 0, tag=2), dist.irecv(x[:1], 0, tag=1)]
    for work in works:
        work.wait()


def use_before_the_wait(x, rank):
    work = dist.all_reduce(x, async_op=True)
    x.sum()
    work.wait()


MISMATCH = "NCCL would hang or corrupt memory"
BREACHES = {
    "host": (lambda x, rank: dist.all_reduce(x.cpu()), "a host tensor is given to NCCL's all_reduce"),
    "strided": (lambda x, rank: dist.broadcast(x[::2], 0), "not contiguous is given to NCCL's broadcast"),
    "sizes": (lambda x, rank: dist.all_reduce(x[rank:]), MISMATCH),
    "types": (lambda x, rank: dist.all_reduce(x.int() if rank else x), MISMATCH),
    "kinds": (lambda x, rank: dist.all_reduce(x) if rank else dist.broadcast(x, 0), MISMATCH),
    "roots": (lambda x, rank: dist.broadcast(x, rank), MISMATCH),
    "splits": (lambda x, rank: dist.all_to_all_single(torch.empty_like(x), x, [2, 2], [1, 3]), MISMATCH),
    "order": (both_send_first, MISMATCH),
    "tags": (tags_in_another_order, MISMATCH),
    "no wait": (use_before_the_wait, "a race between"),
}


def breach(name, rank):
    wrong, _ = BREACHES[name]
    wrong(join(rank), rank)


@pytest.mark.parametrize("name", BREACHES)
def test_a_breach_of_the_rules_is_caught(name):
    _, fault = BREACHES[name]
    assert_fault(functools.partial(breach, name), fault, ranks=2)


def test_two_ranks_on_one_gpu_are_refused():
    assert_fault(exchange, "Duplicate GPU detected", ranks=2, count=1)


def barrier_before_any_tensor(rank):
    join(rank + 1)
    dist.barrier()


def test_a_barrier_that_guesses_the_wrong_gpu_is_caught():
    assert_fault(barrier_before_any_tensor, "would guess GPU 0, and not 1")


def sum_without_the_second_rank(rank):
    x = join(rank)
    if rank == 1:
        threading.Event().wait()
    dist.all_reduce(x)
    dist.broadcast(x * 2, 0, async_op=True).wait()
    event = torch.cuda.current_stream().record_event()
    print("queued", event.query(), event.query(), flush=True)
    x.sum().item()
    print("finished", flush=True)


def test_a_stuck_collective_blocks_the_host_at_its_next_wait():
    with Job(program=sum_without_the_second_rank, ranks=2, gpu=SimulatedGpu(patience=0.1)) as job:
        wait_for(lambda: job.read("out"))
        time.sleep(0.3)
        assert (job.read("out"), job.read("err")) == ("queued False False\n", "")
