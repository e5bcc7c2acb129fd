"""How one job runs a recipe on its devices. All of it is decided and checked before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from maskwork.config import Config
from maskwork.config.phases import changes_between
from maskwork.errors import UserError
from maskwork.model_parallel.mesh import Mesh
from maskwork.models import Model, build_model, get_model_spec, op_shapes
from maskwork.planning.facts import Devices
from maskwork.planning.gradient_path import GradientPath, gradient_path
from maskwork.planning.layout import largest_phase, stage_spans, with_micro_batch
from maskwork.planning.memory_model import RankEstimate, Replica, small_micro_size
from maskwork.planning.recipe import Recipe
from maskwork.planning.time_model import StepTime

_HOST_SHARE_FOR_GRAPHS = 0.5
"""Below 1, as a busy host takes twice as long as the modelled one."""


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
    """Those that are still to come, as far as they have the precision of the next one: one engine trains them."""
    later: Sequence[PhasePlan]
    """The others. The job resumes for them, with a new plan."""
    validation: PhasePlan
    """The first phase, whose rows the held-out loss keeps. Its batch is padded to a multiple of the replicas."""

    @property
    def config(self) -> Config:
        """The whole run's settings, as it stores them."""
        return self.recipe.settings


def plan_run(recipe: Recipe, devices: Devices) -> RunPlan:
    """For a recipe that `layout.check_layouts` has accepted. Every rank makes the same plan from the same arguments."""
    to_come, starts = recipe.to_come, [phase.start for phase in recipe.phases]
    # The direction chooses the kernels that are tuned, and whether the last block may drop tokens.
    configs = [phase.config.changed(model=recipe.model_at(phase.start + 1)) for phase in to_come]
    mesh = Mesh.of(recipe.first.parallel, devices.ranks)
    model = build_model(configs[0].model, mesh.tensor.size, padded=True)
    stages, replicas = stage_spans(model, largest_phase(configs)), mesh.rows.size

    def planned(index: int, config: Config) -> PhasePlan:
        config = with_micro_batch(config, recipe, devices.ranks)
        replica = Replica.of(config, model, stages)
        if devices.free_gpu_memory is None:
            micro_size = small_micro_size(config, replicas)
        else:
            micro_size = replica.micro_size(replicas, devices.free_gpu_memory)
        stop = min([config.train.steps, *starts[index + 1 :]])
        changed = changes_between(recipe.phases[max(0, index - 1)].config, recipe.phases[index].config)
        new_gradients = not changed.keys() <= {"optimizer", "train"}
        graphs = _uses_graphs(replica.ranks(replicas, micro_size)[0], devices)
        return PhasePlan(index + 1, starts[index], stop, config, micro_size, new_gradients, graphs)

    plans = [planned(starts.index(phase.start), config) for phase, config in zip(to_come, configs, strict=True)]
    phases = list(takewhile(lambda each: _arithmetic(each.config) == _arithmetic(configs[0]), plans))
    # The layout may no longer divide the first phase's batch. The rows that are added for it carry no loss.
    padded = -(-recipe.first.batch.global_size // replicas) * replicas
    validation = planned(0, recipe.first.changed(batch={"global_size": padded}))
    return RunPlan(recipe, model, mesh, stages, gradient_path(configs[0]), phases, plans[len(phases) :], validation)


def _uses_graphs(rank: RankEstimate, devices: Devices) -> bool:
    config, parallel, train = rank.config, rank.config.parallel, rank.config.train
    needs = {
        "a GPU": devices.type == "cuda",
        "a layout without tensor or pipeline parallelism": parallel.tensor == parallel.pipeline == 1,
        "ZeRO-1 without offload, in bf16 or fp32": gradient_path(config) == "buffer",
        "another train.attention than varlen": train.attention != "varlen",
    }
    lacking = [need for need, is_met in needs.items() if not is_met]
    if lacking and train.graphs == "on":
        raise UserError(f"train.graphs=on needs {', and '.join(lacking)}. Change that, or set train.graphs=auto.")
    if lacking or train.graphs != "auto":
        return train.graphs == "on"
    if get_model_spec(config.model.family).recurrent:  # It launches kernels for every position.
        return True
    shapes = op_shapes(config.model, config.data.seq_len, parallel.tensor)
    return StepTime(rank, shapes, per_node=1).host_share >= _HOST_SHARE_FOR_GRAPHS


def _arithmetic(config: Config) -> tuple[str, bool]:
    """What holds for as long as an engine does."""
    return config.train.precision, config.train.tf32
