"""How one job runs a recipe on its devices. All of it is decided and checked before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import NamedTuple

from maskwork.config import Config
from maskwork.config.phases import changes_between
from maskwork.model_parallel.mesh import Mesh
from maskwork.models import Model, build_model, op_shapes
from maskwork.objectives.estimates import expected_row
from maskwork.planning.embedders import with_longest_row
from maskwork.planning.estimates.memory_model import Replica, small_micro_size
from maskwork.planning.estimates.time_model import StepTime, uses_graphs
from maskwork.planning.facts import Devices
from maskwork.planning.freezing import frozen_tensors
from maskwork.planning.gradient_path import GradientPath, gradient_path
from maskwork.planning.layout import (
    check_graphs,
    divisors,
    graphs_problem,
    largest_phase,
    stage_spans,
    unallocated_step,
    with_micro_batch,
)
from maskwork.planning.recipe import Recipe

_WITHOUT_CACHING = 3 / 4
"""Of a contrastive step's time, what is left if one micro-batch is the whole batch, and so needs no first pass."""


class RowLengths(NamedTuple):
    """The tokens of a phase's pairs, which the data knows better than the settings do. Other rows have 0."""

    longest: int = 0
    mean: int = 0


@dataclass(frozen=True)
class PhasePlan:
    """One phase, ready to run: the steps after `start`, up to and with `stop`."""

    number: int
    """Counted from 1."""
    start: int
    stop: int
    config: Config
    micro_size: int
    new_gradients: bool
    """Whether more than the optimizer differs from the phase before, so that gradients may have another size."""
    graphs: bool
    """Whether its micro-batches are padded to a few shapes, and replayed as CUDA graphs."""
    row_length: int
    """The most tokens of a row."""


@dataclass(frozen=True)
class RunPlan:
    """All that the trainer and the engine are told. Nothing changes a setting after it is made."""

    recipe: Recipe
    model: Model
    """All stages, with no memory for their parameters. The engine gives that to its own."""
    mesh: Mesh
    """As rank 0 sees it."""
    stages: Sequence[range]
    """For each pipeline stage, its range of `model.parts()`. They suit the phase that takes the most memory."""
    gradient_path: GradientPath
    phases: Sequence[PhasePlan]
    """Those to come, as far as they keep the precision and the frozen tensors of the next: one engine has them."""
    later: Sequence[PhasePlan]
    """The others. The job resumes for them, with a new plan."""
    validation: PhasePlan
    """The first phase, whose rows the held-out loss keeps. Its batch is padded to a multiple of the replicas."""

    @property
    def config(self) -> Config:
        """The whole run's settings, as it stores them."""
        return self.recipe.settings


def plan_run(recipe: Recipe, devices: Devices, row_lengths: Sequence[RowLengths] = ()) -> RunPlan:
    """For a recipe that `layout.check_layouts` has accepted. Every rank makes the same plan from the same arguments.

    `row_lengths` are those of each phase to come.
    """
    to_come, starts = recipe.to_come, [phase.start for phase in recipe.phases]
    # The direction chooses the kernels that are tuned, and whether the last block may drop tokens.
    configs = [phase.config.changed(model=recipe.model_at(phase.start + 1)) for phase in to_come]
    mesh = Mesh.of(recipe.first.parallel, devices.ranks)
    model = build_model(configs[0].model, mesh.tensor.size, padded=True)
    stages, replicas = stage_spans(model, largest_phase(configs)), mesh.rows.size
    known = {phase.start: lengths for phase, lengths in zip(to_come, row_lengths, strict=False)}

    def planned(index: int, config: Config) -> PhasePlan:
        config = with_micro_batch(config, recipe, devices.ranks)
        stop = min([config.train.steps, *starts[index + 1 :]])
        changed = changes_between(recipe.phases[max(0, index - 1)].config, recipe.phases[index].config)
        new_gradients = not changed.keys() <= {"optimizer", "train"} or "only" in changed.get("train", ())
        lengths = known.get(starts[index], RowLengths())
        sized = with_longest_row(config, lengths.longest) if lengths.longest else config
        micro_size, graphs = _passes(sized, stages, devices, lengths)
        length = expected_row(sized).length
        return PhasePlan(index + 1, starts[index], stop, config, micro_size, new_gradients, graphs, length)

    plans = [planned(starts.index(phase.start), config) for phase, config in zip(to_come, configs, strict=True)]
    phases = list(takewhile(lambda each: _arithmetic(each.config) == _arithmetic(configs[0]), plans))
    # The layout may no longer divide the first phase's batch. The rows that are added for it carry no loss.
    padded = -(-recipe.first.batch.global_size // replicas) * replicas
    validation = planned(0, recipe.validated.changed(batch={"global_size": padded}, train={"graphs": "off"}))
    for config in configs:  # A later phase with nothing to train is refused now.
        frozen_tensors(model, config.train.only)
    model.params.freeze(frozen_tensors(model, configs[0].train.only))
    return RunPlan(recipe, model, mesh, stages, gradient_path(configs[0]), phases, plans[len(phases) :], validation)


def _passes(config: Config, stages: Sequence[range], devices: Devices, lengths: RowLengths) -> tuple[int, bool]:
    """The rows of a phase's micro-batches, and whether they are replayed as CUDA graphs."""
    check_graphs(config, devices.type, devices.has_grouped_kernel)
    mesh, free = Mesh.of(config.parallel, devices.ranks), devices.free_gpu_memory
    small = small_micro_size(config, mesh.rows.size)
    if devices.type == "cpu":
        return small, False
    step, replicas = unallocated_step(config), mesh.rows.size
    replica, rows = Replica.of(config, step, stages), config.batch.global_size // replicas
    shapes = op_shapes(config.model, replica.work.length, mesh.tensor.size)
    lacking = graphs_problem(config, devices.type, devices.has_grouped_kernel)
    most = small if free is None else replica.micro_size(replicas, free)
    if not lengths.mean:
        return most, not lacking and uses_graphs(replica.ranks(replicas, most)[0], shapes, free)

    def timed(size: int) -> tuple[float, int, bool]:
        """Pairs are sorted by length, and each micro-batch is padded to its longest. More of them pad less."""
        padded = lengths.mean + (lengths.longest - lengths.mean) * size // rows
        usual = Replica.of(with_longest_row(config, padded), step, stages).ranks(replicas, size)[0]
        graphs = not lacking and uses_graphs(replica.ranks(replicas, size)[0], shapes, free, usual)
        seconds = StepTime(usual, shapes, devices.ranks, graphs).seconds()
        return seconds * (_WITHOUT_CACHING if size == config.batch.global_size else 1), size, graphs

    sizes = [most] if config.batch.micro_size else [size for size in divisors(rows) if size <= most]
    return min(map(timed, sizes))[1:]


def _arithmetic(config: Config) -> tuple[object, ...]:
    """What holds for as long as an engine does."""
    return config.train.precision, config.train.tf32, config.train.only
