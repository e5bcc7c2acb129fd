import sys
from pathlib import Path

import torch
import torch.distributed as dist

from maskwork.distributed.context import init_distributed
from tests.ranks import launch


def sum_in_three_groups_at_once(rank):
    with init_distributed():
        values = torch.arange(3.0).view(3, 1) + rank
        groups = [dist.new_group() for _ in values]
        for work in [dist.all_reduce(x, group=group, async_op=True) for x, group in zip(values, groups, strict=True)]:
            work.wait()
        threads = [name.read_text().strip() for name in Path("/proc/self/task").glob("*/comm")]
        assert values.flatten().tolist() == [1, 3, 5] and threads.count("gloo_tcp_loop") == 1, (values, threads)
    sys.exit(0)


def test_all_groups_share_one_network_thread():
    assert launch(ranks=2, before=sum_in_three_groups_at_once).status == 0
