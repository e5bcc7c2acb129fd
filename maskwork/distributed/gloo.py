"""Collectives on the host, over gloo.

gloo's all-reduce passes a value round a ring, through every rank and then through every rank again. The loop sums its
counts twice a step, so here sums climb a binomial tree, and gloo's broadcast brings them down another: 1,024 ranks
take 20 hops, and not 2,046.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from maskwork.distributed.collective import Collective, skipping_none

Result = TypeVar("Result")


def parent(rank: int) -> int:
    """The rank without its lowest set bit."""
    return rank & (rank - 1)


def children(rank: int, size: int) -> list[int]:
    """In order. Each speaks for the ranks from itself up to the next."""
    span = rank - parent(rank) or size
    return [rank + 2**level for level in range((span - 1).bit_length()) if rank + 2**level < size]


@dataclass(frozen=True)
class GlooCollective(Collective):
    """The ranks of a gloo group."""

    group: "dist.ProcessGroup | None" = None

    @classmethod
    def of(cls, group: "dist.ProcessGroup | None", rank: int, size: int) -> "GlooCollective":
        def gather(value: Any) -> list[Any]:
            values = [value] * size
            if size > 1:
                dist.all_gather_object(values, value, group=group)
            return values

        return cls(rank, size, gather, group)

    def broadcast(self, value: Result | None) -> Result:
        message: list[Any] = [value]
        if self.size > 1:
            dist.broadcast_object_list(message, group=self.group, group_src=0)
        first: Result = message[0]
        return first

    def reduce(self, value: Result | None, combine: Callable[[Result, Result], Result]) -> Result | None:
        for child in children(self.rank, self.size):
            received: list[Any] = [None]
            dist.recv_object_list(received, group=self.group, group_src=child)
            value = skipping_none(combine)(value, received[0])
        if self.rank == 0:
            return value
        dist.send_object_list([value], group=self.group, group_dst=parent(self.rank))
        return None

    def any(self, flag: bool) -> bool:
        flags = np.array([flag], np.float64)
        self.sum_in_place(flags)
        return bool(flags[0])

    def sum_in_place(self, vector: NDArray[np.float64]) -> None:
        """Every rank ends with the same bits."""
        for child in children(self.rank, self.size):
            received = np.zeros_like(vector)
            dist.recv(torch.from_numpy(received), group=self.group, group_src=child)
            vector += received
        if self.rank:
            dist.send(torch.from_numpy(vector), group=self.group, group_dst=parent(self.rank))
        if self.size > 1:
            dist.broadcast(torch.from_numpy(vector), group=self.group, group_src=0)
