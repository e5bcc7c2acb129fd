"""What the log says at the start: how many steps, tokens and passes over each source the run will make."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

from maskwork.config import Config
from maskwork.config.phases import phases_of, tokens_by
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.optim.lr_schedule import learning_rate
from maskwork.planning.phase_plan import PhasePlan

logger = logging.getLogger(__name__)

_SOURCES_SHOWN = 20


def log_recipe(config: Config, plans: Sequence[PhasePlan], step: int) -> None:
    """`plans` are the phases after `step`, which the run starts from."""
    steps, phases = config.train.steps, [phase for phase in phases_of(config) if phase.start < config.train.steps]
    logger.info(f"The run has {steps:,} steps and {tokens_by(phases, steps):,} tokens.")
    several_sources = len({source.name for plan in plans for source in plan.mixture.sources}) > 1
    for plan in plans if len(phases) > 1 else ():
        logger.info(_describe(plan) + (f" Rows from {_shares(plan.mixture)}." if several_sources else ""))
    if step < steps:
        logger.info("Passes over each source%s: %s.", f" after step {step:,}" if step else "", _passes(plans, step))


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


def _passes(plans: Sequence[PhasePlan], step: int) -> str:
    passes = defaultdict[str, float](float)
    for plan in plans:
        rows = (plan.stop - max(step, plan.start)) * plan.config.batch.global_size
        for source, share in zip(plan.mixture.sources, plan.mixture.shares, strict=True):
            passes[source.name] += rows * share / source.rows_per_epoch()
    return _largest_first(passes)


def _largest_first(by_source: Mapping[str, float], unit: str = "") -> str:
    ranked = sorted(by_source.items(), key=lambda item: -item[1])
    shown = ", ".join(f"{name} {figure:.3g}{unit}" for name, figure in ranked[:_SOURCES_SHOWN])
    return shown + (f", and fewer over {len(ranked) - _SOURCES_SHOWN} more" if len(ranked) > _SOURCES_SHOWN else "")
