"""The search of `maskwork plan`: the layouts of a run that fit a cluster, with their memory and time."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from maskwork.config import Config, ModelConfig, dotted
from maskwork.config.training import ParallelConfig, Recompute
from maskwork.errors import UserError
from maskwork.model_parallel.mesh import Mesh
from maskwork.models import build_model, op_shapes
from maskwork.models.layers.cost import Workload
from maskwork.ops import OpShapes
from maskwork.planning.estimates.memory_model import PLANNED_SHARE, RankEstimate, Replica, fullest_memory
from maskwork.planning.estimates.sizes import RankSize, rank_sizes
from maskwork.planning.estimates.time_model import StepTime, uses_graphs
from maskwork.planning.freezing import frozen_tensors
from maskwork.planning.layout import (
    check_graphs,
    divisors,
    graphs_problem,
    largest_phase,
    layout_problem,
    network_configs,
    stage_spans,
    unallocated_step,
    with_micro_batch,
    workload,
)
from maskwork.planning.recipe import Recipe
from maskwork.steps import Step

SWITCHES: dict[str, list[Any]] = {
    "sequence": [False, True],
    "recompute": [False, "light", True],
    "offload": [False, True],
}
DAY = 24 * 3600
_RARER_AXES = ("context", "expert", "interleave")
_INTERLEAVINGS = [1, 2, 4]
_SHORTEST_SHARE = 4096
"""Rows are not shared out in fewer tokens than this. Their products would be too small to repay the all-to-alls."""


@dataclass(frozen=True)
class PhaseTime:
    """The steps of a run that have one shape of batch, and the estimated time of each."""

    steps: int
    global_size: int
    seq_len: int
    micro_size: int
    seconds: float


@dataclass(frozen=True)
class LayoutEstimate:
    """One layout, with its estimates and the command that runs it.

    The micro-batch, the memory, the bubble and the traffic are those of the phase that takes the most memory.
    """

    tensor: int
    context: int
    pipeline: int
    interleave: int
    data: int
    """The replicas, which have different rows."""
    expert: int
    """So many of them share out the experts."""
    zero: int
    sequence: bool
    recompute: Recompute
    offload: bool
    micro_size: int
    parameters: int
    memory_bytes: dict[str, int]
    """Of the fullest rank."""
    total_memory_bytes: int
    bubble: float
    traffic_bytes: dict[str, int]
    nominal_seconds: float
    """Of a step on H100s: the mean over the run."""
    run_days: float
    phases: list[PhaseTime]
    command: str


@dataclass(frozen=True)
class Cluster:
    """The devices to plan for."""

    nodes: list[int]
    """How many each node has."""
    memory: int
    """The bytes of each."""
    device_type: str = "cuda"


def search_layouts(recipe: Recipe, cluster: Cluster, fixed: set[str], command: str) -> list[LayoutEstimate]:
    """For each mesh and ZeRO stage the best layout that fits, best first.

    Of `parallel.*` and `batch.micro_size`, the `fixed` keys keep the recipe's values. Each plan adds those that were
    searched to `command`.
    """
    search, groups = _Search(recipe, cluster, fixed, command), defaultdict[object, list[_Candidate]](list)
    for each in search.candidates():
        parallel = each.parallel
        groups[parallel.tensor, parallel.context, parallel.pipeline, parallel.expert, parallel.zero].append(each)
    if not groups:
        check_graphs(recipe.first)
        raise UserError(
            f"No layout of {sum(cluster.nodes)} devices divides this model and batch.global_size="
            f"{' and '.join(dict.fromkeys(str(shape.config.batch.global_size) for shape in search.shapes))}. "
            "Change one of them."
        )
    fitting = (list(filter(search.fits, group)) for group in groups.values())
    if best := sorted((min(group, key=search.merit) for group in fitting if group), key=search.merit):
        return list(map(search.estimate, best))
    least = min(each.fullest.total_bytes for group in groups.values() for each in group) / PLANNED_SHARE
    raise UserError(
        f"No layout fits in {in_binary_units(cluster.memory)}; the smallest needs an estimated "
        f"{in_binary_units(least)} a device. Use more devices, or shorter rows."
    )


def in_binary_units(size: float) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


@dataclass
class _Shape:
    """The phases whose steps cost the same."""

    config: Config
    work: Workload
    ops: OpShapes
    steps: int = 0


class _Placed(NamedTuple):
    """One shape on one layout."""

    shape: _Shape
    ranks: list[RankEstimate]
    graphs: bool
    memory: dict[str, int]
    """Of the fullest rank."""

    @property
    def total_bytes(self) -> int:
        return sum(self.memory.values())


class _Candidate(NamedTuple):
    """One layout. Of thousands, only those that fit are timed, and only the best become a `LayoutEstimate`."""

    by_shape: list[_Placed]
    micro_size: int | None
    """The one that its command sets, if any."""

    @property
    def parallel(self) -> ParallelConfig:
        return self.by_shape[0].ranks[0].config.parallel

    @property
    def fullest(self) -> _Placed:
        return max(self.by_shape, key=attrgetter("total_bytes"))


@dataclass(frozen=True)
class _Search:
    """The layouts of one run on one cluster."""

    recipe: Recipe
    cluster: Cluster
    fixed: set[str]
    command: str
    _steps: dict[int, Step] = field(default_factory=dict)
    """By the size of the tensor group."""
    _spans: dict[tuple[int, int], list[range]] = field(default_factory=dict)
    """By that and the number of stages."""

    @cached_property
    def shapes(self) -> list[_Shape]:
        phases, found = self.recipe.to_come, dict[Any, _Shape]()
        for phase, stop in zip(
            phases, [*(each.start for each in phases[1:]), self.recipe.first.train.steps], strict=True
        ):
            config, train, work = phase.config, phase.config.train, workload(phase.config)
            key = work, config.batch, config.model.dropout, train.precision, train.tf32, train.fp8
            if key not in found:
                found[key] = _Shape(config, work, op_shapes(config.model, work.length))
            found[key].steps += stop - phase.start
        return list(found.values())

    @cached_property
    def networks(self) -> dict[str, ModelConfig]:
        return network_configs(self.recipe.first)

    def candidates(self) -> Iterator[_Candidate]:
        for mesh, sizes in self._meshes():
            grid = Mesh.of(self.recipe.first.parallel.changed(**mesh), sum(self.cluster.nodes))
            for zero in self._options("parallel.zero", [1, 2, 3] if grid.gradients.size > 1 else [1]):
                for offload in self._options("parallel.offload", SWITCHES["offload"]):
                    layout = mesh | {"zero": zero, "offload": offload}
                    found = list(self._candidates_with(layout, sizes, grid.rows.size))
                    yield from found
                    if any(map(self.fits, found)):  # Offload is a last resort.
                        break

    def fits(self, candidate: _Candidate) -> bool:
        return candidate.fullest.total_bytes <= PLANNED_SHARE * self.cluster.memory

    def merit(self, candidate: _Candidate) -> tuple[bool, float]:
        """Offload is a last resort: its speed depends on the host, which is not known."""
        seconds = sum(each.shape.steps * max(map(StepTime.seconds, self._times(each))) for each in candidate.by_shape)
        return candidate.parallel.offload, seconds

    def _candidates_with(
        self, layout: dict[str, Any], sizes: list[list[RankSize]], replicas: int
    ) -> Iterator[_Candidate]:
        """With each setting of the other switches, and micro-batches from the smallest up to one that does not fit.

        With several shapes the command sets no micro-batch, and the run chooses one for each.
        """
        switches = {name: self._options(f"parallel.{name}", SWITCHES[name]) for name in SWITCHES if name not in layout}
        is_searched = len(self.shapes) == 1 and "batch.micro_size" not in self.fixed
        rows = self.recipe.first.batch.global_size // replicas
        micro_sizes: Sequence[int | None] = divisors(rows) if is_searched else (None,)
        for on in itertools.product(*switches.values()):
            parallel = layout | dict(zip(switches, on, strict=True))
            configs = self._laid_out(parallel, {"micro_size": None} if is_searched else {})
            for micro_size in micro_sizes if configs else ():
                shapes = zip(self.shapes, configs, sizes, strict=True)
                candidate = _Candidate([self._placed(*each, replicas, micro_size) for each in shapes], micro_size)
                yield candidate
                if candidate.fullest.memory["activations"] > self.cluster.memory:
                    break

    def _placed(
        self, shape: _Shape, config: Config, sizes: list[RankSize], replicas: int, micro_size: int | None
    ) -> _Placed:
        replica = Replica(config, sizes, shape.work, self.cluster.device_type)
        ranks = replica.ranks(replicas, micro_size or replica.micro_size(replicas, self.cluster.memory))
        graphs = uses_graphs(ranks[0], shape.ops, self.cluster.memory)
        memory = fullest_memory(ranks) | {"graphs": ranks[0].graph_bytes() if graphs else 0}
        return _Placed(shape, ranks, graphs, memory)

    def _times(self, placed: _Placed) -> list[StepTime]:
        return [StepTime(rank, placed.shape.ops, self.cluster.nodes[0], placed.graphs) for rank in placed.ranks]

    def _meshes(self) -> Iterator[tuple[dict[str, Any], list[list[RankSize]]]]:
        """Each way to share the model out that can work, with the sizes of its pipeline's ranks for each shape."""
        largest, devices = largest_phase([shape.config for shape in self.shapes]), sum(self.cluster.nodes)
        experts = max(model.expert_count or 1 for model in self.networks.values())
        contexts = [size for size in divisors(devices) if size == 1 or size * _SHORTEST_SHARE <= largest.data.seq_len]
        plainest = {"zero": 1, "sequence": False, "offload": False}
        for tensor in self._options("parallel.tensor", divisors(math.gcd(*self.cluster.nodes))):
            axes = {
                "pipeline": self._options("parallel.pipeline", divisors(devices // tensor)),
                "interleave": self._options("parallel.interleave", _INTERLEAVINGS),
                "expert": self._options("parallel.expert", divisors(experts)),
                "split": self._options("parallel.split", [None]),
            }
            if "parallel.split" in self.fixed:
                axes["interleave"] = [largest.parallel.interleave]
            for values in itertools.product(*axes.values()):
                shared = {"tensor": tensor, **dict(zip(axes, values, strict=True))}
                meshes = [shared | {"context": size} for size in self._options("parallel.context", contexts)]
                if meshes := [mesh for mesh in meshes if self._laid_out(mesh | plainest, {"micro_size": None})]:
                    sizes = self._sizes(largest.changed(parallel=shared))
                    yield from ((mesh, sizes) for mesh in meshes)

    def _sizes(self, largest: Config) -> list[list[RankSize]]:
        """For each shape, on the layout of these settings."""
        if (tensor := largest.parallel.tensor) not in self._steps:
            self._steps[tensor] = unallocated_step(largest)
        step = self._steps[tensor]
        frozen = set.intersection(*(frozen_tensors(step.model, each.config.train.only) for each in self.recipe.phases))
        if (cut := (tensor, largest.parallel.stages)) not in self._spans:
            self._spans[cut] = stage_spans(step.model, largest)
        spans, parallel = self._spans[cut], largest.parallel
        return [rank_sizes(step, shape.config.changed(parallel=parallel), spans, frozen) for shape in self.shapes]

    def _laid_out(self, parallel: dict[str, Any], batch: dict[str, Any]) -> list[Config]:
        """Each shape's settings on this layout; none, if it cannot run them all."""
        devices = sum(self.cluster.nodes)
        changed = (shape.config.changed(parallel=parallel, batch=batch) for shape in self.shapes)
        configs = [with_micro_batch(config, self.recipe, devices) for config in changed]
        lacks_graphs = any(graphs_problem(config) for config in configs if config.train.graphs == "on")
        return [] if lacks_graphs or any(layout_problem(each, devices, self.networks) for each in configs) else configs

    def _options(self, key: str, choices: list[Any]) -> list[Any]:
        return [attrgetter(key)(self.recipe.first)] if key in self.fixed else choices

    def estimate(self, candidate: _Candidate) -> LayoutEstimate:
        def phase_time(placed: _Placed) -> PhaseTime:
            shape, seconds = placed.shape, max(map(StepTime.seconds, self._times(placed)))
            rows = shape.config.batch.global_size
            return PhaseTime(shape.steps, rows, shape.work.length, placed.ranks[0].micro_size, seconds)

        phases, fullest, parallel = list(map(phase_time, candidate.by_shape)), candidate.fullest, candidate.parallel
        step = max(self._times(fullest), key=StepTime.seconds)
        seconds = sum(phase.steps * phase.seconds for phase in phases)
        batch = {"micro_size": candidate.micro_size} if candidate.micro_size else {}
        layout = {name: getattr(parallel, name) for name in ("tensor", "pipeline", "zero", *SWITCHES)}
        # The rarer axes are named only where they matter: if the plan has them, or the settings that it replaces.
        rarer, own = {name: getattr(parallel, name) for name in _RARER_AXES}, self.recipe.first.parallel
        named = {name: size for name, size in rarer.items() if max(size, getattr(own, name)) > 1}
        settings = dotted({"parallel": layout | named, "batch": batch})
        overrides = (f"{key}={str(value).lower()}" for key, value in settings.items() if key not in self.fixed)
        return LayoutEstimate(
            **layout,
            **rarer,
            data=step.rank.replicas,
            micro_size=step.rank.micro_size,
            parameters=self._parameters,
            memory_bytes=fullest.memory,
            total_memory_bytes=fullest.total_bytes,
            bubble=step.bubble,
            traffic_bytes=step.rank.traffic(),
            nominal_seconds=seconds / self.recipe.first.train.steps,
            run_days=seconds / DAY,
            phases=phases,
            command=" ".join([self.command, *overrides]),
        )

    @cached_property
    def _parameters(self) -> int:
        return sum(spec.size for spec in build_model(self.recipe.first.model).params.specs.values())
