"""Parameters that several pipeline stages hold, such as an embedding that is also the output layer."""

from collections.abc import Sequence

import torch.distributed as dist

from maskwork.engine.patches import local_gradient
from maskwork.engine.process_groups import ProcessGroups
from maskwork.model_parallel.mesh import Mesh
from maskwork.models import Model


class TiedWeights:
    """Keeps the stages' copies of a tied parameter equal, bit for bit, by giving them the same gradient."""

    def __init__(self, stages: Sequence[Model], mesh: Mesh, groups: ProcessGroups, before_zero: bool) -> None:
        """`before_zero` says whether this sum comes before ZeRO's over the replicas, or after it."""
        self._stage, self._params = mesh.pp_rank, stages[0].params
        holders: dict[str, tuple[int, ...]] = {}
        for index, stage in enumerate(stages):
            for name in self._params.used_by(stage):
                holders[name] = (*holders.get(name, ()), index)
        self._holders = {name: indices for name, indices in holders.items() if len(indices) > 1}
        # Stages average over replicas in different orders, and with over two terms the order changes the rounding.
        # So then this sum spans the replicas too, which leaves equal terms for that average.
        self._replicas = mesh.dp_size if before_zero and mesh.dp_size > 2 else 1
        self._groups = {
            indices: groups.across_stages(indices, mesh.gradients if self._replicas > 1 else mesh.along())
            for indices in sorted(set(self._holders.values()))
        }

    @property
    def names(self) -> set[str]:
        return set(self._holders)

    def is_copy(self, name: str) -> bool:
        """Whether an earlier stage holds this parameter too."""
        return name in self._holders and self._holders[name][0] != self._stage

    def all_reduce_gradients(self) -> None:
        """Sum each tied gradient over its stages. Call it once a step."""
        for name, stages in self._holders.items():
            if self._stage in stages:
                gradient = local_gradient(self._params.by_name[name])
                if self._replicas > 1:
                    gradient.div_(self._replicas)
                dist.all_reduce(gradient, group=self._groups[stages])
