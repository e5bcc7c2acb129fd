"""The process groups of tensor, data and pipeline parallelism."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import torch.distributed as dist

from maskwork.distributed.context import NO_TIMEOUT, DistContext
from maskwork.distributed.gloo import GlooCollective
from maskwork.model_parallel.mesh import Mesh


class ProcessGroups:
    """This rank's groups. The `get_` methods are those of Megatron's `mpu`, which DeepSpeed takes in its place.

    Every rank must make every group, in the same order.
    """

    def __init__(self, world: DistContext, mesh: Mesh) -> None:
        self._world, self._mesh = world, mesh
        # _ranks[stage, replica, tensor rank], in the order of `Mesh.of`.
        self._ranks = np.arange(world.size).reshape(mesh.pp_size, mesh.dp_size, mesh.tp_size)
        self.tp = self._own_group(self._ranks.reshape(-1, mesh.tp_size))
        self.dp = self._own_group(self._ranks.transpose(0, 2, 1).reshape(-1, mesh.dp_size))
        replicas = self._ranks.transpose(1, 0, 2).reshape(mesh.dp_size, -1)
        self.replica = self._own_group(replicas)
        """The ranks that together hold one copy of the model."""
        size = mesh.tp_size * mesh.pp_size
        backend = dist.get_backend(world.host_group)
        on_host = self._own_group(replicas, backend=backend, timeout=NO_TIMEOUT) if size > 1 else None
        self.replica_peers = GlooCollective.of(on_host, mesh.pp_rank * mesh.tp_size + mesh.tp_rank, size)
        """The same ranks on the host, for the thread that makes batches alone."""
        self.links: dict[int, dist.ProcessGroup | None] = {}
        """By neighbouring stage, a group of this rank and its peer there. Each has a NCCL stream of its own."""
        for pair in pairwise(range(mesh.pp_size)):
            link = self.across_stages(pair, across_replicas=False)
            if mesh.pp_rank in pair:
                self.links[sum(pair) - mesh.pp_rank] = link

    @cached_property
    def stage(self) -> "dist.ProcessGroup | None":
        """The ranks of this pipeline stage. Few runs need it, so it is made when all ranks first ask for it."""
        return self._own_group(self._ranks.reshape(self._mesh.pp_size, -1))

    def rank_of_stage(self, stage: int) -> int:
        """The rank that has this rank's place in another pipeline stage."""
        return int(self._ranks[stage, self._mesh.dp_rank, self._mesh.tp_rank])

    def across_stages(self, stages: Sequence[int], across_replicas: bool) -> "dist.ProcessGroup | None":
        """This rank's peers in the given stages: those of its own replica, or those of all replicas."""
        members = self._ranks[list(stages)].transpose(2, 1, 0)
        size = len(stages) * self._mesh.dp_size if across_replicas else len(stages)
        return self._own_group(members.reshape(-1, size))

    def _own_group(self, groups: Iterable[Iterable[int]], **options: Any) -> "dist.ProcessGroup | None":
        options.setdefault("timeout", self._world.timeout)
        own = None
        for members in groups:
            ranks = sorted(map(int, members))
            group = dist.new_group(ranks, **options)
            if self._world.rank in ranks:
                own = group
        return own

    def get_data_parallel_group(self) -> "dist.ProcessGroup | None":
        return self.dp

    def get_data_parallel_world_size(self) -> int:
        return self._mesh.dp_size

    def get_data_parallel_rank(self) -> int:
        return self._mesh.dp_rank

    def get_model_parallel_group(self) -> "dist.ProcessGroup | None":
        return self.replica

    def get_model_parallel_world_size(self) -> int:
        return self._mesh.tp_size * self._mesh.pp_size

    def get_model_parallel_rank(self) -> int:
        """The tensor rank: DeepSpeed counts an unsharded parameter in the gradient norm where this is 0."""
        return self._mesh.tp_rank
