"""Which layouts can work, and how one cuts the batch and the model."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import log2

from maskwork.config import Config
from maskwork.errors import UserError
from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.stages import balanced_stages, named_stages
from maskwork.models import Model, get_model_spec
from maskwork.models.layers.cost import Workload
from maskwork.models.registry import tensor_problem
from maskwork.objectives.estimates import expected_row, expected_targets
from maskwork.planning.recipe import Recipe


def divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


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
    """For each pipeline stage, its range of `model.parts()`. Of p ranks, rank r holds the stages r, r + p and so on."""
    if config.parallel.split is None:
        return even_spans(model, config)
    return named_stages([part.name for part in model.parts()], config.parallel.split, config.parallel.stages)


def even_spans(model: Model, config: Config) -> list[range]:
    """Stages of equal cost, as nearly as can be."""
    work = workload(config)
    return balanced_stages([part.cost(work).flops for part in model.parts()], config.parallel.stages)


def layout_problem(config: Config, ranks: int) -> str | None:
    """Why these settings cannot run on this many ranks, if they cannot."""
    model, parallel, batch = config.model, config.parallel, config.batch
    mesh = Mesh.of(parallel, ranks)
    group, replicas = mesh.replica.size, mesh.rows.size
    blocks = model.block_count
    if group > 1 and not get_model_spec(model.family).splittable:
        return f"The family {model.family} runs under data parallelism and ZeRO only."
    if model.heads % parallel.tensor or model.ffn % parallel.tensor:
        return f"parallel.tensor={parallel.tensor} must divide both the {model.heads} heads and the FFN's {model.ffn}."
    if parallel.tensor > 1 and (problem := tensor_problem(model, parallel.tensor)):
        return problem
    if parallel.pipeline > blocks:
        return f"parallel.pipeline={parallel.pipeline} is more stages than the model's {blocks} layers."
    if parallel.interleave > 1 and parallel.pipeline == 1:
        return (
            "parallel.interleave gives each rank of a pipeline several stages, so it needs parallel.pipeline above 1."
        )
    if parallel.stages > blocks:
        return f"parallel.interleave={parallel.interleave} makes more stages than the model's {blocks} layers."
    if parallel.pipeline > 1 and parallel.zero > 1:
        return f"A pipeline works with ZeRO-1 only, not with parallel.zero={parallel.zero}."
    if parallel.sequence and parallel.tensor == 1:
        return "parallel.sequence shares tokens over a tensor group, so it needs parallel.tensor above 1."
    if mesh.size != ranks:
        return (
            f"Tensor {parallel.tensor} x pipeline {parallel.pipeline} needs a multiple of {group} ranks, not {ranks}."
        )
    if batch.global_size % replicas:
        return f"{replicas} data-parallel ranks do not divide batch.global_size={batch.global_size}."
    if (rows := batch.global_size // replicas) % (batch.micro_size or 1):
        return f"batch.micro_size={batch.micro_size} does not divide a rank's {rows} rows."
    return None


def check_layout(config: Config, ranks: int) -> None:
    if problem := layout_problem(config, ranks):
        _, advice = min(_alternatives(config, ranks))
        raise UserError(f"{problem} The nearest layout that works: {advice}.")


def check_layouts(recipe: Recipe, ranks: int) -> None:
    """Refuse a layout on which some phase that is still to come cannot run."""
    for phase in recipe.to_come:
        try:
            check_layout(with_micro_batch(phase.config, recipe, ranks), ranks)
        except UserError as error:
            raise UserError(f"In the phase after step {phase.start:,}: {error}") if phase.start else error from None


def _alternatives(config: Config, ranks: int) -> Iterator[tuple[float, str]]:
    """Working layouts, each with its distance from the one asked for."""
    asked, rows, wanted = config.parallel, config.batch.global_size, config.batch.micro_size
    pipelines = range(1, min(asked.pipeline * 2, 256) + 1)
    for tensor, pipeline, data in product(divisors(config.model.heads), pipelines, divisors(rows)):
        zero, sequence = asked.zero if pipeline == 1 else 1, asked.sequence and tensor > 1
        parallel = asked.changed(tensor=tensor, pipeline=pipeline, zero=zero, sequence=sequence)
        micro = wanted and max(size for size in divisors(rows // data) if size <= wanted)
        count = tensor * pipeline * data
        if layout_problem(config.changed(parallel=parallel, batch={"micro_size": micro}), count):
            continue
        changes = [f"parallel.{key}={str(value).lower()}" for key, value in parallel if getattr(asked, key) != value]
        if micro != wanted:
            changes.append(f"batch.micro_size={micro}")
        # Each doubling or halving counts, as does each changed key, and needing more ranks than there are.
        distance = abs(log2(tensor / asked.tensor)) + abs(log2(pipeline / asked.pipeline)) + 0.5 * len(changes)
        distance += 0.8 * abs(log2(count / ranks)) + (0.6 if count > ranks else 0)
        yield distance, f"{' '.join(changes) or 'these settings'} on {count} {'rank' if count == 1 else 'ranks'}"
