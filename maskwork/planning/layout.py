"""Which layouts can work, and how one cuts the batch and the model."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from math import log2
from typing import Any, NamedTuple

from maskwork.config import Config, ModelConfig, dotted
from maskwork.config.training import ParallelConfig, settled_precision
from maskwork.errors import UserError
from maskwork.model_parallel.mesh import AXES, Mesh
from maskwork.model_parallel.stages import balanced_stages, named_stages
from maskwork.models import Model, build_model, get_model_spec
from maskwork.models.forward_context import MAIN
from maskwork.models.layers.cost import Workload
from maskwork.models.layers.experts.settings import ExpertsConfig
from maskwork.models.model import Network
from maskwork.models.registry import tensor_problem
from maskwork.objectives.estimates import expected_row, expected_targets
from maskwork.planning.gradient_path import gradient_path
from maskwork.planning.recipe import Recipe
from maskwork.steps import Step
from maskwork.steps.registry import build_step


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def describe_layout(sizes: Mapping[str, Any], replicas: int) -> str:
    """`sizes` has the keys of `parallel`. The rarer axes are named only where they are used."""
    context = f" x context {sizes['context']}" * (sizes["context"] > 1)
    interleave = f" ({sizes['interleave']} stages each)" * (sizes["interleave"] > 1)
    expert = f" (experts over {sizes['expert']})" * (sizes["expert"] > 1)
    return f"tensor {sizes['tensor']}{context} x pipeline {sizes['pipeline']}{interleave} x data {replicas}{expert}"


def workload(config: Config) -> Workload:
    row = expected_row(config)
    return Workload(row.length, expected_targets(config), row.visible_share)


def largest_phase(phases: Sequence[Config]) -> Config:
    """The one whose micro-batch of a given number of rows takes the most memory."""
    return max(
        phases, key=lambda config: (expected_row(config).length, expected_targets(config), config.batch.global_size)
    )


def with_micro_batch(phase: Config, recipe: Recipe, ranks: int) -> Config:
    """In a run with phases, `batch.micro_size` is a bound: each takes the most rows that divide a replica's."""
    rows, most = phase.batch.global_size // Mesh.of(phase.parallel, ranks).rows.size, phase.batch.micro_size
    if len(recipe.phases) == 1 or not (rows and most):
        return phase
    return phase.changed(batch={"micro_size": max(size for size in divisors(rows) if size <= most)})


def stage_spans(model: Model, config: Config) -> list[range]:
    """For each pipeline stage, its range of `model.parts()`."""
    if config.parallel.split is None:
        return _even_spans(model, config)
    return named_stages([part.name for part in model.parts()], config.parallel.split, config.parallel.stages)


def held_stages(
    networks: Mapping[str, Network], config: Config, spans: Sequence[range]
) -> list[dict[str, list[Model]]]:
    """For each of a pipeline's p ranks, its stages of every network: rank r holds r, r + p and so on.

    `spans` cut the main network. Any other is cut into as many stages of equal cost.
    """
    ranks, cut = config.parallel.pipeline, {}
    for name, (model, _) in networks.items():
        cut[name] = [model.stage(span) for span in (spans if name == MAIN else _even_spans(model, config))]
    return [{name: stages[rank::ranks] for name, stages in cut.items()} for rank in range(ranks)]


def joined(stages: Sequence[Model]) -> Model:
    """The layers of a rank's stages, to be looked at together. They cannot be run one after another."""
    return Model(stages[0].config, [layer for stage in stages for layer in stage.layers], stages[0].params)


def _even_spans(model: Model, config: Config) -> list[range]:
    work = workload(config)
    return balanced_stages([part.cost(work).flops for part in model.parts()], config.parallel.stages)


def unallocated_step(config: Config) -> Step:
    """The run's step, with all its networks as a rank of this layout would build them."""
    return build_step(config, build_model(config.model, config.parallel.tensor, padded=True))


def network_configs(config: Config) -> dict[str, ModelConfig]:
    """The settings of each network of the run's step."""
    step = unallocated_step(config.changed(parallel={"tensor": 1}))
    return {name: network.model.config for name, network in step.networks.items()}


def layout_problem(config: Config, ranks: int, networks: Mapping[str, ModelConfig]) -> str | None:
    """Why these settings cannot run on this many ranks, if they cannot. `networks` are their `network_configs`."""
    parallel, batch, mesh = config.parallel, config.batch, Mesh.of(config.parallel, ranks)
    for name, model in networks.items():
        if problem := _network_problem(model, parallel):
            return problem if name == MAIN else f"For the {name}: {problem}"
    if problem := _mix_problem(config, networks):
        return problem
    if mesh.size != ranks:
        axes = [f"{axis} {size}" for axis in AXES[::-1] if axis != "data" and (size := mesh.sizes[axis]) > 1]
        group = mesh.size // mesh.sizes["data"]
        return f"{' x '.join(axes).capitalize()} needs a multiple of {group} ranks, not {ranks}."
    if batch.global_size % (replicas := mesh.rows.size):
        return f"{replicas} data-parallel ranks do not divide batch.global_size={batch.global_size}."
    if (rows := batch.global_size // replicas) % (batch.micro_size or 1):
        return f"batch.micro_size={batch.micro_size} does not divide a rank's {rows} rows."
    return None


def _network_problem(model: ModelConfig, parallel: ParallelConfig) -> str | None:
    """Why the layout cannot share out this network."""
    tensor, context, blocks = parallel.tensor, parallel.context, model.block_count
    if tensor * context * parallel.pipeline > 1 and not get_model_spec(model.family).splittable:
        return f"The family {model.family} runs under data parallelism and ZeRO only."
    if model.heads % tensor or model.ffn % tensor:
        return f"parallel.tensor={tensor} must divide both the {model.heads} heads and the FFN's {model.ffn}."
    if tensor > 1 and (problem := tensor_problem(model, tensor)):
        return problem
    if model.heads % (tensor * context) or model.width % context:
        heads = f"{model.heads // tensor} heads{' of a tensor rank' * (tensor > 1)}"
        return f"parallel.context={context} must divide both the {heads} and the width of {model.width}."
    if model.expert_count % parallel.expert:
        return f"parallel.expert={parallel.expert} must divide the {model.expert_count} experts."
    if parallel.stages > blocks:
        each = f" with parallel.interleave={parallel.interleave}" * (parallel.interleave > 1)
        return f"parallel.pipeline={parallel.pipeline}{each} is more stages than the model's {blocks} layers."
    return None


def _mix_problem(config: Config, networks: Mapping[str, ModelConfig]) -> str | None:
    """Which of the layout's settings cannot go together."""
    parallel = config.parallel
    if parallel.pipeline > 1 and parallel.zero > 1:
        return f"A pipeline works with ZeRO-1 only, not with parallel.zero={parallel.zero}."
    if parallel.interleave > 1 and parallel.pipeline == 1:
        return (
            "parallel.interleave gives a pipeline's ranks several stages each, so it needs parallel.pipeline above 1."
        )
    if parallel.sequence and parallel.tensor == 1:
        return "parallel.sequence shares tokens over a tensor group, so it needs parallel.tensor above 1."
    if parallel.expert > 1 and not any(model.expert_count for model in networks.values()):
        return "parallel.expert shares out a model's experts, and this model has none."
    if parallel.expert > 1 and gradient_path(config) != "buffer":
        return "parallel.expert works with ZeRO-1 only, without offload, in bf16 or fp32."
    return None


def graphs_problem(config: Config, device_type: str = "cuda", has_grouped_kernel: bool = True) -> str | None:
    """What CUDA graphs need and these settings lack, if anything."""
    needs = {
        "a GPU": device_type == "cuda",
        "a layout without tensor, context, expert or pipeline parallelism": Mesh.of(config.parallel, 1).size == 1,
        "ZeRO-1 without offload, in bf16 or fp32": gradient_path(config) == "buffer",
        "bf16 for the experts, and sizes that are multiples of 8": not config.model.expert_count or _groups(config),
        "compute capability 9 or 10 for the experts": not config.model.expert_count or has_grouped_kernel,
        "another train.attention than varlen": config.train.attention != "varlen",
    }
    return ", and ".join(need for need, is_met in needs.items() if not is_met) or None


def _groups(config: Config) -> bool:
    """Whether torch has a kernel for the experts' grouped products. Without one, the host reads the groups' sizes."""
    model = config.model
    assert isinstance(model, ExpertsConfig)
    precision = settled_precision(config.train.precision, on_bf16_gpu=True)
    return precision == "bf16" and not (model.width % 8 or model.expert_inner % 8)


def check_graphs(config: Config, device_type: str = "cuda", has_grouped_kernel: bool = True) -> None:
    """Refuse `train.graphs=on` where it cannot hold. The defaults are those of the best device, while none is known."""
    if config.train.graphs == "on" and (lacking := graphs_problem(config, device_type, has_grouped_kernel)):
        raise UserError(f"train.graphs=on needs {lacking}. Change that, or set train.graphs=auto.")


def check_layout(config: Config, ranks: int) -> None:
    networks = network_configs(config)
    if problem := layout_problem(config, ranks, networks):
        nearest_first = sorted(_alternatives(config, ranks, networks), key=lambda each: each.distance)
        nearest = next(each for each in nearest_first if each.works_for(config, networks))
        raise UserError(f"{problem} The nearest layout that works: {nearest}.")
    if config.parallel.split is not None:  # This refuses one that does not fit the model or the stages.
        stage_spans(build_model(config.model), config)
    check_graphs(config)


def check_layouts(recipe: Recipe, ranks: int) -> None:
    """Refuse a layout on which some phase that is still to come cannot run."""
    for phase in recipe.to_come:
        try:
            check_layout(with_micro_batch(phase.config, recipe, ranks), ranks)
        except UserError as error:
            raise UserError(f"In the phase after step {phase.start:,}: {error}") if phase.start else error from None


class _Alternative(NamedTuple):
    """Another layout, by what differs from the one asked for."""

    parallel: dict[str, Any]
    batch: dict[str, Any]
    ranks: int
    distance: float

    def works_for(self, config: Config, networks: Mapping[str, ModelConfig]) -> bool:
        return not layout_problem(config.changed(parallel=self.parallel, batch=self.batch), self.ranks, networks)

    def __str__(self) -> str:
        settings = dotted({"parallel": self.parallel, "batch": self.batch})
        changes = " ".join(f"{key}={json.dumps(value)}" for key, value in settings.items())
        return f"{changes or 'these settings'} on {self.ranks} {'rank' if self.ranks == 1 else 'ranks'}"


def _alternatives(config: Config, ranks: int, networks: Mapping[str, ModelConfig]) -> Iterator[_Alternative]:
    """Layouts near the one asked for, whether they work or not. Only tensor and pipeline sizes may grow from 1."""
    asked, rows, wanted = dict(config.parallel), config.batch.global_size, config.batch.micro_size
    heads, blocks = divisors(config.model.heads), config.model.block_count
    choices = {
        "tensor": heads,
        "pipeline": range(1, min(asked["pipeline"] * 2, blocks) + 1),
        "interleave": range(1, min(asked["interleave"], blocks) + 1),
        "context": heads if asked["context"] > 1 else [1],
        "expert": divisors(max(model.expert_count or 1 for model in networks.values()) if asked["expert"] > 1 else 1),
    }
    micro_sizes = {
        replicas: wanted and max(size for size in divisors(rows // replicas) if size <= wanted)
        for replicas in divisors(rows)
    }
    for values in product(*choices.values()):
        sizes = dict(zip(choices, values, strict=True))
        switches = {"sequence": asked["sequence"] and sizes["tensor"] > 1}
        switches |= {"zero": 1} if sizes["pipeline"] * sizes["expert"] > 1 else {}
        switches |= {"split": None} if sizes["pipeline"] * sizes["interleave"] != config.parallel.stages else {}
        changes = {key: value for key, value in (sizes | switches).items() if asked[key] != value}
        # Each doubling or halving counts, as does each changed key, and needing more ranks than there are.
        away = sum(abs(log2(size / asked[axis])) for axis, size in sizes.items()) + 0.5 * len(changes)
        for replicas, micro in micro_sizes.items():
            count, batch = sizes["tensor"] * sizes["context"] * sizes["pipeline"] * replicas, {"micro_size": micro}
            distance = away + 0.5 * (micro != wanted) + 0.8 * abs(log2(count / ranks)) + 0.6 * (count > ranks)
            yield _Alternative(changes, batch if micro != wanted else {}, count, distance)
