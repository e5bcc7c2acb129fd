"""The held-out loss. It keeps one kind of rows, that of `Recipe.validated`, so that its curve means one thing.

A phase that trains on something else is also scored on that.
"""

import logging
from collections.abc import Iterator, Sequence
from statistics import fmean

from maskwork.config import Config
from maskwork.data_pipeline.loader.build import DataLoaders
from maskwork.data_pipeline.loader.mixture import LocalBatch, Mixture
from maskwork.distributed.context import DistContext
from maskwork.engine.engine import Engine
from maskwork.monitoring.record import HeldOutLoss
from maskwork.planning.run_plan import PhasePlan, RunPlan
from maskwork.steps import Step
from maskwork.steps.reporting import SummedLosses
from maskwork.training.step_runner import StepRunner

logger = logging.getLogger(__name__)

_SAMPLED_BATCHES, _SAMPLED_TOKENS = 4, 4096

_Scored = list[tuple[Mixture, SummedLosses]]


def most_batches(config: Config) -> int | None:
    """Of each set. A named one is read whole. Of the sources' held-out text, a sample is, which is never tiny."""
    if config.train.valid_batches or config.data.valid:
        return config.train.valid_batches
    return max(_SAMPLED_BATCHES, _SAMPLED_TOKENS // (config.batch.global_size * config.data.seq_len))


class Validator:
    """Scores the same batches of each set every time. All ranks call it together."""

    def __init__(self, run: RunPlan, loaders: DataLoaders, step: Step, engine: Engine, world: DistContext) -> None:
        self.loaders, self.step, self.engine, self.world = loaders, step, engine, world
        self.config, self.micro_size = run.validation.config, run.validation.micro_size
        self._most_batches = most_batches(run.recipe.first)
        self._sampled: set[str] = set()
        """The sets of which the log has said that they are not read to the end."""

    def __call__(self, plan: PhasePlan) -> HeldOutLoss | None:
        """In this phase. None if there is nothing to score."""
        scored = self._score(self.loaders.valid, self.config, self.micro_size)
        if not scored:
            return None
        by_set: dict[str, float] = {}
        for mixture, losses in scored:
            if len(mixture.sources) > 1:
                by_set |= losses.by_group([each.source for each in mixture.components])
            else:
                by_set[mixture.sources[0].name] = losses.held_out_loss
        if of_phase := self._score(self.loaders.valid_by_phase.get(plan.start, ()), plan.config, plan.micro_size):
            by_set[f"phase {plan.number}"] = fmean(each.held_out_loss for _, each in of_phase)
        text_losses = [losses.text_loss for _, losses in scored if losses.count("hidden")]
        return HeldOutLoss(
            fmean(each.held_out_loss for _, each in scored), fmean(text_losses) if text_losses else None, by_set
        )

    def _score(self, sets: Sequence[Mixture], config: Config, micro_size: int) -> _Scored:
        engine, scored = self.engine, []
        rows = engine.mesh.rows.share(config.batch.global_size)
        for mixture in sets:
            by_length = config.objective.is_contrastive
            runner = StepRunner(
                self.step, engine, self.world, rows, micro_size, mixture.components, by_length=by_length
            )
            if losses := runner.validate(self._batches(mixture, rows, config)):
                scored.append((mixture, losses))
            mixture.release()
        return scored

    def _batches(self, mixture: Mixture, rows: range, config: Config) -> Iterator[LocalBatch]:
        """Until no rank has any of the set left."""
        collective, batches = self.world.collective, mixture.batches(rows)
        while True:
            batch = collective.run_on_all(lambda: next(batches))
            yield batch
            if not collective.any(any(mixture.unread(rows, batch.cursors))):
                return
            if batch.number == self._most_batches:
                break
        if (name := mixture.sources[0].name if config.data.valid else "the held-out text") not in self._sampled:
            self._sampled.add(name)
            logger.info(
                f"Validation reads {batch.number * config.batch.global_size:,} rows, spread over {name}. For more of "
                "it, raise train.valid_batches."
            )
