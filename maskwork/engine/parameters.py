"""The parameters of this rank's pipeline stage, and which other ranks hold the same ones."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from maskwork.engine.process_groups import ProcessGroups
from maskwork.model_parallel.mesh import Group, Mesh
from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.model_parallel.param_store import ParamStore


class StageParameters:
    """A parameter is tied if several stages hold it, such as an embedding that is also the output layer."""

    def __init__(self, store: ParamStore, stages: Sequence[Sequence[nn.Module]], mesh: Mesh) -> None:
        """`stages` has, for each stage, the layers of all networks."""
        self.store, self.mesh = store, mesh
        self._specs = {id(parameter): store.specs[name] for name, parameter in store.by_name.items()}
        self._layers: dict[Tensor, int] = {}
        for index, layer in enumerate(stages[mesh.pipeline.index]):
            for parameter in layer.parameters():
                self._layers.setdefault(parameter, index)
        own = list(self._layers)
        self.trainable = [parameter for parameter in own if self.spec(parameter).trainable]
        """In the order of the layers."""
        self.frozen = [parameter for parameter in own if not self.spec(parameter).trainable]
        self.placeholder = None if self.trainable else nn.Parameter(torch.zeros(2))
        """A stage with nothing to train still takes part in the update's collectives, and DeepSpeed needs a parameter
        for that. This one has a gradient of zero, and is never updated or saved."""
        if self.placeholder is not None:
            self.trainable, self._layers[self.placeholder] = [self.placeholder], 0
            self._specs[id(self.placeholder)] = ParamSpec("", (2,), {}, 0.0, 0.0, decays=False)
        holders: dict[str, tuple[int, ...]] = {}
        for index, stage in enumerate(stages):
            for name in store.used_by(nn.ModuleList(stage)):
                holders[name] = (*holders.get(name, ()), index)
        self.tied = {name: indices for name, indices in holders.items() if len(indices) > 1}
        """The stages that hold each tied parameter of the whole model."""

    def spec(self, parameter: Tensor) -> ParamSpec:
        return self._specs[id(parameter)]

    def layer(self, parameter: Tensor) -> int:
        """The index of the stage's first layer that uses it."""
        return self._layers[parameter]

    def is_tied(self, parameter: Tensor) -> bool:
        return self.spec(parameter).name in self.tied

    def is_spread(self, parameter: Tensor) -> bool:
        """Whether it is a stack of experts of which other replicas hold the rest."""
        return self.spec(parameter).is_by_expert and self.mesh.experts.size > 1

    def replicas(self, parameter: Tensor) -> Group:
        """The ranks that sum its gradient, and over which ZeRO shares it out."""
        return self.mesh.expert_gradients if self.is_spread(parameter) else self.mesh.gradients

    def held_earlier(self, spec: ParamSpec) -> bool:
        """Whether an earlier stage holds this parameter too."""
        return spec.name in self.tied and self.tied[spec.name][0] != self.mesh.pipeline.index

    def owns(self, spec: ParamSpec) -> bool:
        """Whether this rank's copy is the one of its replica that counts in a norm, and is saved."""
        return not self.held_earlier(spec) and spec.copies(self.mesh).index == 0

    def tied_groups(self, groups: ProcessGroups, within: Group) -> list[tuple[Tensor, dist.ProcessGroup]]:
        """This stage's tied parameters that are trained, each with the group of its holders. All ranks call it."""
        tied = {name: stages for name, stages in self.tied.items() if self.store.specs[name].trainable}
        made = {stages: groups.across_stages(stages, within) for stages in sorted(set(tied.values()))}
        own = self.mesh.pipeline.index
        return [(self.store.by_name[name], made[stages]) for name, stages in tied.items() if own in stages]


def depths(store: ParamStore, networks: Iterable[Sequence[nn.Module]]) -> dict[str, int]:
    """For each parameter, how many layers of its network lie above the lowest one that uses it."""
    return {
        name: depth
        for layers in reversed(list(networks))  # Where networks share a parameter, the first decides.
        for depth, layer in enumerate(reversed(layers))
        for name in store.used_by(layer)
    }
