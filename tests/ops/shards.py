"""An op of the output layer on three shards of its vocabulary, each in a thread."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from maskwork.ops import VocabShard


def on_three_shards(whole, function, monkeypatch):
    """23 ids in shards of 16 rows, so the second has padding and the third nothing else."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = dist.HashStore()

    def shard(tensor, rank):
        padding = 100 * torch.randn(25, *tensor.shape[1:], generator=torch.Generator().manual_seed(0))
        padded = torch.cat((tensor.detach(), padding))
        return padded.chunk(3)[rank].requires_grad_(tensor.requires_grad)

    def on_rank(rank):
        own = {name: shard(whole.arguments[name], rank) for name in ("weight", "bias")}
        own["vocab"] = VocabShard(16 * rank, 23, dist.ProcessGroupGloo(store, rank, 3, timedelta(seconds=60)))
        if teacher := whole.arguments.get("teacher"):
            own["teacher"] = replace(teacher, weight=shard(teacher.weight, rank), bias=shard(teacher.bias, rank))
        return replace(whole, arguments=whole.arguments | own).results(function)

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(on_rank, range(3)))


def assert_shards_give(expected, ranks, outputs):
    """Of a vocabulary of 23 ids: all ranks have the whole outputs, and their gradients make up the whole ones."""
    for name in outputs:
        assert all(torch.equal(results[name], ranks[0][name]) for results in ranks)
        torch.testing.assert_close(ranks[0][name], expected[name])
    torch.testing.assert_close(sum(results["gradient of x"] for results in ranks), expected["gradient of x"])
    for name in ("gradient of weight", "gradient of bias"):
        joined = torch.cat([results[name] for results in ranks])
        torch.testing.assert_close(joined[:23], expected[name])
        assert not joined[23:].any()
