"""One step, and one validation."""

import math
from itertools import islice

import numpy as np

from maskwork.batch import collate
from maskwork.checkpoint.format import TrainState
from maskwork.data_pipeline.loader.mixture import LocalBatch
from maskwork.distributed.collective import Collective
from maskwork.distributed.context import DistContext
from maskwork.distributed.phase_clock import PhaseClock
from maskwork.inference.predictor import Predictor
from maskwork.models import ForwardContext
from maskwork.models.cache import RecurrentMemory
from maskwork.models.layers.heads import Loss
from maskwork.training.deepspeed import Engine
from maskwork.training.job import Job
from maskwork.training.losses import PAIRS, TARGETS, LossAccumulator, Table, count_rows, sum_losses
from maskwork.training.optim.lr_schedule import learning_rate

_STEPS_BEFORE_SPIKES_COUNT = 10


class Trainer:
    """Holds all that a checkpoint does: the engine's state, the lanes' state and the counters."""

    def __init__(self, job: Job, world: DistContext, clock: PhaseClock) -> None:
        self.job, self.config, self.world, self.clock = job, job.config, world, clock
        self.engine = Engine(job.config, world, clock)
        self.engine.model.layers[0].register_forward_pre_hook(lambda *_: clock.beat())
        self.mesh, self.kinds = self.engine.mesh, job.loaders.train.components
        self.rows = self.mesh.rows(self.config.batch.global_size)
        self.progress, self.memory = TrainState(), self._empty_memory()
        self.cursors = np.zeros((len(self.rows), job.loaders.train.cursor_size), np.int64)
        # Tensor and pipeline peers read the same rows; one of them speaks for all.
        self.reports = self.mesh.tp_rank == 0 and self.engine.model.head is not None

    def count(self, rows: LocalBatch | None) -> Table:
        """This rank's part of the batch's counts."""
        return count_rows(rows, len(self.kinds)) if rows and self.reports else np.zeros((len(self.kinds), 4))

    def step(self, rows: LocalBatch, counts: Table) -> tuple[LossAccumulator, float, float]:
        """Train on this rank's rows, given the whole batch's counts. Returns the losses, gradient norm and rate."""
        progress, largest = self.progress, self._largest_norm()
        rate = learning_rate(self.config.optimizer, progress.step + 1, self.config.train.steps)
        passes = self._passes(rows, counts, self.memory, training=True)
        losses, norm = self.engine.train(passes, rate, progress.updates + 1, largest)
        tally = self._tally(rows, counts, passes, losses)
        self.memory.commit()
        self.cursors = rows.cursors
        progress.step, progress.batches = progress.step + 1, rows.number
        progress.tokens = progress.tokens + tally.tokens
        progress.loss_scale, progress.steps_at_scale = self.engine.loss_scale
        if math.isfinite(norm) and norm <= largest:
            progress.updates, progress.skipped_in_a_row = progress.updates + 1, 0
            progress.mean_grad_norm = 0.9 * (progress.mean_grad_norm or norm) + 0.1 * norm
        else:
            progress.skipped, progress.skipped_in_a_row = progress.skipped + 1, progress.skipped_in_a_row + 1
        return tally, norm, rate

    def validate(self) -> LossAccumulator | None:
        """The same batches every time, with their own memory."""
        mixture = self.job.loaders.valid
        memory = self._empty_memory()
        total = None
        if mixture is None:
            return None
        for rows in self.world.collective.run_on_all(
            lambda: list(islice(mixture.batches(self.rows), self.config.train.valid_batches))
        ):
            counts = self.world.sum(self.count(rows))
            if counts[:, TARGETS].any():
                passes = self._passes(rows, counts, memory, training=False)
                tally = self._tally(rows, counts, passes, self.engine.evaluate(passes))
                total = total + tally if total else tally
                memory.commit()
        return total

    def score(self) -> dict[str, float]:
        """The task's own scores. Data-parallel ranks share the examples."""
        if self.job.score is None:
            return {}
        everyone, peers = self.world.collective, self.mesh.tp_size
        collective = Collective(self.mesh.dp_rank, self.mesh.dp_size, lambda value: everyone.gather(value)[::peers])
        scores = self.job.score(Predictor(self.engine.model, self.world.device, self.engine.tp), collective)
        progress = self.progress
        progress.first_scores = progress.first_scores or scores
        progress.last_scores = scores
        if self.job.keeps_best and (
            not progress.best_scores or [*scores.values()][-1] > [*progress.best_scores.values()][-1]
        ):
            progress.best_scores, progress.best_step = scores, progress.step
        return scores

    def _passes(self, rows: LocalBatch, counts: Table, memory: RecurrentMemory, training: bool) -> list[ForwardContext]:
        config, size = self.config, self.engine.micro_size
        return [
            ForwardContext(
                collate(rows.examples[start : start + size], self.rows.start + start, self.world.device),
                self.engine.tp,
                training,
                config.model.dropout * training,
                config.seed,
                self.progress.step + 1,
                loss_counts={"target": counts[:, TARGETS].sum(), "pair": counts[:, PAIRS].sum()},
                label_smoothing=config.optimizer.label_smoothing,
                z_loss=config.optimizer.z_loss,
                memory=memory if config.model.head == "lm" else None,
            )
            for start in range(0, len(rows.examples), size)
        ]

    def _tally(
        self, rows: LocalBatch, counts: Table, passes: list[ForwardContext], losses: list[Loss]
    ) -> LossAccumulator:
        sums = sum_losses(rows, passes, losses, len(self.kinds)) if self.reports else np.zeros_like(counts)
        return LossAccumulator(self.kinds, counts, self.world.sum(sums))

    def _largest_norm(self) -> float:
        factor, progress = self.config.train.spike_factor, self.progress
        return (
            factor * progress.mean_grad_norm
            if factor and progress.mean_grad_norm and progress.updates >= _STEPS_BEFORE_SPIKES_COUNT
            else math.inf
        )

    def _empty_memory(self) -> RecurrentMemory:
        shapes = self.engine.model.memory_shapes if self.config.model.head == "lm" else {}
        return RecurrentMemory(shapes, self.rows, self.world.device, self.engine.dtype)
