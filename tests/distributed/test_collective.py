"""Host collectives: their results on real ranks, and what they cost."""

import json
import operator
import resource

import pytest
import torch.distributed as dist

from maskwork.distributed.context import init_distributed
from maskwork.distributed.gloo import children, parent
from maskwork.errors import UserError
from tests.ranks import launch


@pytest.mark.parametrize("size", [1, 2, 3, 7, 64, 1000, 1024])
def test_the_tree_visits_all_ranks_in_order_and_is_shallow(size):
    def walk(rank, depth):
        yield rank
        assert depth + len(children(rank, size)) <= (size - 1).bit_length()
        for child in children(rank, size):
            assert parent(child) == rank
            yield from walk(child, depth + 1)

    assert list(walk(0, 0)) == list(range(size))


def use_every_collective(rank):
    def fail_on_some():
        if rank in (2, 4):
            raise UserError(f"from {rank}")

    resource.setrlimit(resource.RLIMIT_NOFILE, (8 + 1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with init_distributed() as world:
        collective = world.collective
        dist.all_gather_object = None  # None of these may pay for a value from every rank.
        with pytest.raises(UserError, match="from 2"):
            collective.run_on_all(fail_on_some)
        assert collective.run_on_all(lambda: rank) == rank
        assert collective.run_on_rank0(lambda: f"of {rank}" * 1000) == "of 0" * 1000
        assert collective.reduce(str(rank), operator.add) == (None if rank else "01234")
        assert collective.all_reduce([rank], operator.add) == [0, 1, 2, 3, 4]
        assert collective.first_given(None) is None and collective.first_given(rank if rank > 2 else None) == 3
        assert (collective.any(rank == 3), collective.any(False)) == (True, False)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == 1024 + 4 * 8
        print(json.dumps(world.sum({"a": [rank, 1], "b": 0.1 * rank})["a"].tolist()) + "\n", end="", flush=True)


def test_results_on_five_ranks_without_an_all_gather():
    assert launch(program=use_every_collective, ranks=5).ok().out.splitlines() == ["[10.0, 5.0]"] * 5
