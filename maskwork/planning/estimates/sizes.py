"""What each rank of a pipeline holds and computes, counted from the networks' descriptions alone."""

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import NamedTuple

from maskwork.config import Config
from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.param_spec import ParamSpec
from maskwork.models import Model
from maskwork.models.forward_context import MAIN
from maskwork.models.layers.base import Layer
from maskwork.models.layers.cost import Cost
from maskwork.optim.optimizer import UPDATE_RULES
from maskwork.optim.update_rule import Footprint, local_size
from maskwork.planning.layout import held_stages, joined, workload
from maskwork.steps import Step


class NetworkSize(NamedTuple):
    """A rank's layers of one network."""

    total: Cost
    """The sum of their costs."""
    kinds: set[Cost]
    """The costs that occur among them."""
    head: Cost | None
    routers: int
    parts: int
    """Its halves of blocks, and its other layers."""
    experts: int
    """The elements of its experts on this rank."""
    trained: bool
    reads_ahead: bool

    def passes(self, recompute: bool) -> int:
        """A step's work, counted in forward passes. A backward pass costs two."""
        return self.trained * (3 + recompute) + self.reads_ahead


@dataclass(frozen=True)
class RankSize:
    """One rank of the pipeline, with its share of the tensor group and of the experts, in elements."""

    networks: list[NetworkSize]
    """The main one is the first."""
    parameters: int
    trainable: int
    """Those of them that have a gradient, a master copy and the optimizer's state."""
    trainable_experts: int
    largest_layer: int
    output_table: int
    """The parameters of the main network's head; 0 on a rank without it."""
    memory: int
    """The recurrent memory of one lane."""
    waiting: float
    """What a pass before the step leaves here for each row."""
    optimizer: Footprint


def rank_sizes(step: Step, config: Config, spans: Sequence[range], frozen: Container[str] = ()) -> list[RankSize]:
    """For each rank of the pipeline, if `spans` are the main network's stages. The step's networks have all experts."""
    params, work = step.model.params, workload(config)
    mesh = Mesh({"tensor": params.tp_size, "expert": config.parallel.expert})
    spec_of = {id(parameter): params.specs[name] for name, parameter in params.by_name.items()}

    @cache
    def parameters_of(layer: Layer) -> list[int]:
        return list(map(id, layer.parameters()))

    def specs(layers: Iterable[Layer]) -> list[ParamSpec]:
        return [spec_of[key] for key in dict.fromkeys(chain.from_iterable(map(parameters_of, layers)))]

    learners = specs(layer for model, trained in step.networks.values() if trained for layer in model.layers)
    learning = {spec.name: spec for spec in learners if spec.saved and spec.name not in frozen}

    def network_size(name: str, own: Model) -> NetworkSize:
        experts = local_size([spec for spec in specs(own.layers) if spec.is_by_expert], mesh)
        costs = [layer.cost(work) for layer in own.layers]
        return NetworkSize(
            Cost(*map(sum, zip(*costs, strict=True))),
            set(costs),
            costs[-1] if own.head else None,
            sum(bool(cost.routed) for cost in costs),
            len(own.parts()),
            experts,
            step.networks[name].trained,
            name in step.reads_ahead(),
        )

    def rank_size(held: dict[str, Model]) -> RankSize:
        main, everything = held[MAIN], specs(layer for model in held.values() for layer in model.layers)
        trainable = [spec for spec in everything if spec.name in learning]
        layers = [local_size(specs([layer]), mesh) for layer in main.layers]
        return RankSize(
            [network_size(name, held[name]) for name in sorted(held, key=lambda name: name != MAIN)],
            local_size(everything, mesh),
            local_size(trainable, mesh),
            local_size([spec for spec in trainable if spec.is_by_expert], mesh),
            max(layers),
            layers[-1] if main.head else 0,
            sum(map(math.prod, main.memory_shapes.values())),
            step.waiting(work) if main.head else 0,
            UPDATE_RULES[config.optimizer.name].footprint(trainable, list(learning.values()), mesh),
        )

    by_rank = held_stages(step.networks, config, spans)
    return [rank_size({name: joined(stages) for name, stages in held.items()}) for held in by_rank]
