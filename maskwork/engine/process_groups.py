"""torch's process groups for the groups of the mesh.

torch's `DeviceMesh` cannot make them. It takes a time-out only through a backend's private options, joins axes only by
a private method, and has no group for a part of an axis, such as the two stages that share a tied weight.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.distributed as dist

from maskwork.distributed.context import NO_TIMEOUT, DistContext
from maskwork.distributed.gloo import GlooCollective
from maskwork.model_parallel.mesh import Axis, Group, Mesh


class ProcessGroups:
    """This rank's process groups. Each is made when it is first asked for, so all ranks must ask in the same order.

    The `get_` methods are those of Megatron's `mpu`, which DeepSpeed takes in its place.
    """

    def __init__(self, world: DistContext, mesh: Mesh) -> None:
        self._world, self._mesh = world, mesh
        self._made: dict[tuple[Axis, ...], dist.ProcessGroup] = {}

    def __getitem__(self, group: Group) -> dist.ProcessGroup:
        """For the model's tensors: `groups[mesh.gradients]`."""
        if group.axes not in self._made:
            self._made[group.axes] = self._new(group.everywhere())
        return self._made[group.axes]

    def on_host(self, group: Group) -> GlooCollective:
        """The same ranks over gloo. Each call makes a new group, which one thread can then use alone."""
        if group.size == 1:
            return GlooCollective.of(None, 0, 1)
        backend = dist.get_backend(self._world.host_group)
        made = self._new(group.everywhere(), backend=backend, timeout=NO_TIMEOUT)
        return GlooCollective.of(made, group.index, group.size)

    def across_stages(self, stages: Sequence[int], within: Group) -> dist.ProcessGroup:
        """A new group of the ranks `within` a stage, and of their peers in the other given stages."""
        spanning = np.array(self._mesh.along("pipeline", *within.axes).everywhere())
        by_stage = spanning.reshape(len(spanning), self._mesh.pipeline.size, -1)
        return self._new(by_stage[:, list(stages)].reshape(len(spanning), -1).tolist())

    def _new(self, members: list[list[int]], **options: Any) -> dist.ProcessGroup:
        options.setdefault("timeout", self._world.timeout)
        made: list[dist.ProcessGroup] = [dist.new_group(ranks, **options) for ranks in members]
        own = (group for group, ranks in zip(made, members, strict=True) if self._world.rank in ranks)
        return next(own, made[0])  # A rank that is in none gets torch's mark for a non-member.

    def get_data_parallel_group(self) -> dist.ProcessGroup:
        return self[self._mesh.gradients]

    def get_data_parallel_world_size(self) -> int:
        return self._mesh.gradients.size

    def get_data_parallel_rank(self) -> int:
        return self._mesh.gradients.index

    def get_model_parallel_group(self) -> dist.ProcessGroup:
        """The ranks over which DeepSpeed sums its partitions' gradient norms."""
        return self[self._mesh.across(self._mesh.gradients)]

    def get_model_parallel_world_size(self) -> int:
        return self._mesh.across(self._mesh.gradients).size

    def get_model_parallel_rank(self) -> int:
        """The tensor rank: DeepSpeed counts an unsharded parameter in the gradient norm where this is 0."""
        return self._mesh.tensor.index
