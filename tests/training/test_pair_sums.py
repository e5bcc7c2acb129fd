"""Sums through shared memory, beside gloo's own."""

import os
import sys
import tempfile

import pytest
import torch
import torch.distributed as dist

from maskwork.distributed.context import init_distributed
from maskwork.distributed.phase_clock import PhaseClock
from maskwork.training.pair_sums import pairs_sum_in_shared_memory
from tests.ranks import launch

SHAPES = [(), (0,), (7, 3), (1 << 18,), (3, 250_001), (5,)]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64]


def sums(rank, group, **options):
    generator = torch.Generator().manual_seed(rank)
    tensors = [(100 * torch.randn(shape, generator=generator)).to(dtype) for dtype in DTYPES for shape in SHAPES]
    for tensor in tensors:
        if work := dist.all_reduce(tensor, group=group, **options):
            work.wait()
    return tensors


def compare_with_gloo(rank):
    """Prints, for each case, whether the ranks met outside gloo."""
    with init_distributed():
        pair = dist.new_group([1, 2])
        cases = [(None, {})] + [(pair, {"op": dist.ReduceOp.MAX}), (pair, {"async_op": True}), (pair, {})] * (rank > 0)
        for group, options in cases:
            expected, clock = sums(rank, group, **options), PhaseClock()
            with pairs_sum_in_shared_memory(clock):
                torch.testing.assert_close(sums(rank, group, **options), expected, atol=0, rtol=0)
            if rank == 2:
                print(clock.seconds()["waiting"] > 0, flush=True)
        dist.barrier()
    sys.exit(0)


def compare_without_a_socket(rank):
    tempfile.tempdir = "/proc/no such folder"
    compare_with_gloo(rank)


def test_a_pair_gets_the_bits_of_gloo_which_keeps_all_other_sums():
    assert launch(ranks=3, before=compare_with_gloo).ok().out.split() == ["False", "False", "False", "True"]


def test_a_pair_that_cannot_meet_stays_with_gloo():
    assert launch(ranks=3, before=compare_without_a_socket).ok().out.split() == ["False"] * 4


def end_early(rank):
    with init_distributed(), pairs_sum_in_shared_memory(PhaseClock()):
        dist.all_reduce(torch.ones(1))
        if rank:
            os._exit(1)
        dist.all_reduce(torch.ones(1))


def sum_unequal_sizes(rank):
    with init_distributed(), pairs_sum_in_shared_memory(PhaseClock()):
        dist.all_reduce(torch.ones(1 + rank))


@pytest.mark.parametrize(("fault", "message"), [(end_early, "is gone"), (sum_unequal_sizes, "another size")])
def test_a_sum_that_cannot_be_made_is_an_error(fault, message):
    ended = launch(ranks=2, before=fault)
    assert ended.status == 1 and message in ended.err
