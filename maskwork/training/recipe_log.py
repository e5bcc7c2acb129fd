"""What the log says at the start: how many steps, tokens and passes over each source the run will make."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from maskwork.checkpoint.hf import export_problem
from maskwork.config import FAMILIES
from maskwork.config.phases import tokens_by
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.optim.lr_schedule import learning_rate
from maskwork.planning.run_plan import PhasePlan, RunPlan

logger = logging.getLogger(__name__)

_SOURCES_SHOWN = 20


def log_recipe(plan: RunPlan, mixtures: Sequence[Mixture]) -> None:
    """`mixtures` has the data of each phase that is still to come."""
    step, steps = plan.recipe.step, plan.config.train.steps
    reached = [phase for phase in plan.recipe.phases if phase.start < steps]
    to_come = list(zip([*plan.phases, *plan.later], mixtures, strict=True))
    tokens = "" if plan.config.objective.is_contrastive else f" and {tokens_by(reached, steps):,} tokens"
    logger.info(f"The run has {steps:,} steps{tokens}.")
    last_model = reached[-1].config.model
    if last_model.family in FAMILIES and (problem := export_problem(last_model)):
        logger.warning("`maskwork export` will refuse this model. %s", problem)
    several_sources = len({source.name for mixture in mixtures for source in mixture.sources}) > 1
    for phase, mixture in to_come if len(reached) > 1 else ():
        logger.info(_describe(phase) + (f" Rows from {_shares(mixture)}." if several_sources else ""))
    if step < steps:
        logger.info("Passes over each source%s: %s.", f" after step {step:,}" if step else "", _passes(to_come, step))


def _describe(plan: PhasePlan) -> str:
    config = plan.config
    first, last = (learning_rate(config.optimizer, step, config.train.steps) for step in (plan.start + 1, plan.stop))
    return (
        f"Phase {plan.number}, steps {plan.start + 1:,} to {plan.stop:,}: {config.batch.global_size:,} rows of "
        f"{config.data.seq_len:,} in micro-batches of {plan.micro_size}, {config.objective.name}, "
        f"rate {first:.3g} to {last:.3g}."
    )


def _shares(mixture: Mixture) -> str:
    pairs = zip(mixture.sources, mixture.shares, strict=True)
    return _largest_first({source.name: 100 * share for source, share in pairs}, "%")


def _passes(phases: Sequence[tuple[PhasePlan, Mixture]], step: int) -> str:
    passes = defaultdict[str, float](float)
    for plan, mixture in phases:
        rows = (plan.stop - max(step, plan.start)) * plan.config.batch.global_size
        for source, share in zip(mixture.sources, mixture.shares, strict=True):
            passes[source.name] += rows * share / source.rows_per_epoch()
    return _largest_first(passes)


def _largest_first(by_source: Mapping[str, float], unit: str = "") -> str:
    ranked = sorted(by_source.items(), key=lambda item: -item[1])
    shown = ", ".join(f"{name} {figure:.3g}{unit}" for name, figure in ranked[:_SOURCES_SHOWN])
    return shown + (f", and fewer over {len(ranked) - _SOURCES_SHOWN} more" if len(ranked) > _SOURCES_SHOWN else "")
