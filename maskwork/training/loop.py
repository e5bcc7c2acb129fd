"""The training loop."""

import logging
import time
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from maskwork.data_pipeline.loader.mixture import LocalBatch
from maskwork.data_pipeline.loader.prefetch import Prefetcher
from maskwork.distributed.stopping import StopRequests
from maskwork.errors import RunFailed, UserError
from maskwork.monitoring.monitor import Monitor
from maskwork.monitoring.record import StepRecord
from maskwork.training.checkpointer import CheckpointManager
from maskwork.training.losses import HIDDEN, Table
from maskwork.training.trainer import Trainer

logger = logging.getLogger(__name__)


@dataclass
class Loop:
    trainer: Trainer
    monitor: Monitor
    checkpointer: CheckpointManager
    stops: StopRequests
    last: StepRecord | None = None

    def run(self) -> str | None:
        """Train to the end, or return why it stopped before. Either way the last step is saved."""
        trainer, config = self.trainer, self.trainer.config
        end = min(config.train.steps, config.train.stop_at or config.train.steps)
        stream = trainer.job.loaders.train.batches(
            trainer.rows, trainer.progress.batches, trainer.cursors, config.train.skip_batches
        )
        if trainer.progress.first_scores is None and self._score() and trainer.job.keeps_best:
            self.checkpointer.save()
        reason = None if end == config.train.steps else "train.stop_at"
        with closing(Prefetcher(stream)) as batches:
            while trainer.progress.step < end:
                started = time.perf_counter()
                rows, counts, stop = self._next_rows(batches)
                if rows is None:
                    reason = stop
                    break
                self._step(rows, counts, started)
        self.checkpointer.save_last()
        return reason

    def _step(self, rows: LocalBatch, counts: Table, started: float) -> None:
        trainer, config, progress = self.trainer, self.trainer.config, self.trainer.progress
        with self.monitor.profiled(progress.step + 1):
            tally, norm, rate = trainer.step(rows, counts)
        record = StepRecord(
            progress.step,
            tally.loss,
            norm,
            rate,
            tally.tokens,
            progress.tokens,
            time.perf_counter() - started,
            skipped=bool(progress.skipped_in_a_row) or None,
            loss_scale=progress.loss_scale,
            objective_loss=tally.loss_by("objective"),
            source_loss=tally.loss_by("source"),
        )
        ends = progress.step == config.train.steps and (config.train.valid_every or trainer.job.score)
        self.last = self._validated(record) if ends or self._every(config.train.valid_every) else record
        self.monitor.record(self.last)
        if progress.skipped_in_a_row >= config.train.max_skipped:
            self._give_up()
        if self._every(config.checkpoint.every) or progress.best_step == progress.step:
            self.checkpointer.save()
        else:
            self.checkpointer.poll()

    def _every(self, steps: int) -> bool:
        return steps > 0 and self.trainer.progress.step % steps == 0

    def _give_up(self) -> None:
        """Without saving, so that a resume starts before the trouble."""
        self.checkpointer.poll(block=True)
        progress = self.trainer.progress
        half = self.trainer.config.train.precision == "fp16"
        remedy = "set train.precision=bf16, as some models overflow fp16" if half else "start anew with a lower rate"
        raise RunFailed(
            f"{progress.skipped_in_a_row} steps in a row were skipped, up to step {progress.step}: their gradients "
            f"were too large or not finite. Resume with train.skip_batches to pass over the data, or {remedy}."
        )

    def _next_rows(self, batches: Prefetcher[LocalBatch]) -> tuple[LocalBatch | None, Table, str | None]:
        """This rank's rows and the whole batch's counts; or no rows, and the reason why all ranks stop."""
        trainer, world, config = self.trainer, self.trainer.world, self.trainer.config
        rows, problem = None, None
        with trainer.clock.phase("data"):
            try:
                rows = next(batches)
            except UserError as error:
                problem = error
            own = trainer.count(rows)
        reason = self.stops.due(config.out if world.rank == 0 else None, config.train.time_limit)
        *counts, stopping, failing = world.sum(np.append(own, [bool(reason), bool(problem)]))
        if failing:
            self.checkpointer.save_last()
            world.collective.all_gather_result(lambda: _raise(problem))
        if stopping:
            return None, own, next(filter(None, world.collective.gather(reason)))
        return rows, np.reshape(counts, own.shape), None

    def _validated(self, record: StepRecord) -> StepRecord:
        with self.trainer.clock.phase("validation"):
            if tally := self.trainer.validate():
                record = replace(
                    record,
                    valid_loss=tally.loss,
                    valid_text_loss=tally.mean(HIDDEN) if tally.counts[:, HIDDEN].any() else None,
                )
            return replace(record, scores=self.trainer.score())

    def _score(self) -> bool:
        with self.trainer.clock.phase("validation"):
            scores = self.trainer.score()
        if scores:
            logger.info("Before training: %s", "  ".join(f"{name} {value:.2f}" for name, value in scores.items()))
        return bool(scores)


def _raise(problem: UserError | None) -> None:
    if problem:
        raise problem
