"""The training loop, one step of it, and the state that a checkpoint holds."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from maskwork.checkpoint.format import Checkpoint, PrefixedReader, ShardedStateDict, TrainState
from maskwork.checkpoint.weights import Weights
from maskwork.data_pipeline.loader.prefetch import Prefetcher
from maskwork.distributed.collective import Collective
from maskwork.distributed.context import DistContext
from maskwork.distributed.phase_clock import PhaseClock
from maskwork.distributed.stopping import StopRequests
from maskwork.errors import RunFailed, UserError
from maskwork.inference.predictor import Predictor
from maskwork.model_parallel.param_spec import Box
from maskwork.monitoring.monitor import Monitor
from maskwork.monitoring.record import StepRecord
from maskwork.training.batch_runner import BatchRunner
from maskwork.training.checkpointer import CheckpointManager
from maskwork.training.deepspeed.engine import Engine, UpdateResult
from maskwork.training.host_batches import HostBatch
from maskwork.training.job import Job
from maskwork.training.losses import Totals
from maskwork.training.optim.flat_partition import WEIGHTS
from maskwork.training.optim.lr_schedule import learning_rate

logger = logging.getLogger(__name__)

_UPDATES_BEFORE_SPIKES_COUNT = 10
_LAST_EXCHANGE_SECONDS = 10
"""A process that ends in the middle of an exchange of rows would fail its peers."""
_CURSORS = "lanes/cursors"


class _Stop(Exception):
    """All ranks have agreed to stop before the next step. The message is the reason."""


class Trainer:
    """Trains one job. Every rank has one, and all call the same methods in the same order."""

    def __init__(self, job: Job, engine: Engine, world: DistContext, clock: PhaseClock) -> None:
        self.job, self.config, self.engine, self.world, self.clock = job, job.config, engine, world, clock
        self.rows = engine.mesh.rows(job.config.batch.global_size)
        mixture = job.loaders.train
        self.runner = BatchRunner(
            job.config, world, engine.model, engine.dtype, engine.tp, self.rows, engine.micro_size, mixture.components
        )
        self.state = TrainState()
        self.memory = self.runner.empty_memory()
        self.cursors = np.zeros((len(self.rows), mixture.cursor_size), np.int64)
        self.last_record: StepRecord | None = None

    def train(self, monitor: Monitor, checkpointer: CheckpointManager, stops: StopRequests) -> str | None:
        """Train to the end, or return why it stopped before. Either way the last step is saved."""
        config, state = self.config, self.state
        last_step = min(config.train.steps, config.train.stop_at or config.train.steps)
        stopped_by = None if last_step == config.train.steps else "train.stop_at"
        if state.first_scores is None and (scores := self.score()):
            logger.info("Before training: %s", "  ".join(f"{name} {value:.2f}" for name, value in scores.items()))
        if state.best_step == state.step:
            checkpointer.save(state, self.state_dict)
        with self._prefetching() as prefetched:
            while state.step < last_step:
                started = time.perf_counter()
                try:
                    batch, counts = self._next_batch(prefetched, stops)
                except _Stop as stop:
                    stopped_by = str(stop)
                    break
                except UserError:
                    checkpointer.save_last(state, self.state_dict)
                    raise
                with monitor.profiled(state.step + 1):
                    record = self.train_step(batch, counts, started)
                self.last_record = self._with_validation(record) if self._validation_is_due() else record
                monitor.record(self.last_record)
                if state.skipped_in_a_row >= config.train.max_skipped:
                    checkpointer.poll(block=True)  # No new save, so that a resume starts before the trouble.
                    raise self._too_many_skipped()
                due = _every(config.checkpoint.every, state.step) or _every(
                    config.checkpoint.keep_every or 0, state.step
                )
                if due or state.best_step == state.step:
                    checkpointer.save(state, self.state_dict)
                else:
                    checkpointer.poll()
        checkpointer.save_last(state, self.state_dict)
        return stopped_by

    def train_step(self, batch: HostBatch, counts: Totals, started: float) -> StepRecord:
        """One optimizer step on this rank's rows. `counts` are of the whole global batch."""
        state, step = self.state, self.state.step + 1
        lr = learning_rate(self.config.optimizer, step, self.config.train.steps)

        # Gradient accumulation over micro-batches, under the pipeline's schedule.
        with self.clock.phase("compute"):
            micro_batches = self.runner.micro_batches(batch, counts, self.memory, step)
            outputs = self.engine.forward_backward(micro_batches)
        with self.clock.phase("waiting"):
            losses = self.runner.reduce_losses(batch, counts, micro_batches, outputs)

        # Clip and update, unless the gradients are not finite or have spiked.
        with self.clock.phase("optimizer"):
            update = self.engine.optimizer_step(lr, state.updates + 1, skip_above=self._spike_threshold())
        self._count_update(update)

        # The data moves on in either case.
        if self.memory:
            self.memory.commit()
        self.cursors = batch.cursors
        state.step, state.batches = step, batch.number
        state.tokens += losses.count("tokens")
        return StepRecord(
            step=step,
            loss=losses.loss,
            grad_norm=update.grad_norm,
            lr=lr,
            tokens=losses.count("tokens"),
            total_tokens=state.tokens,
            step_seconds=time.perf_counter() - started,
            skipped=None if update.applied else True,
            loss_scale=state.loss_scale,
            objective_loss=losses.loss_by("objective"),
            source_loss=losses.loss_by("source"),
        )

    def state_dict(self) -> ShardedStateDict:
        """Views of the tensors that this rank, and no other, saves. The counters in `state` go in the manifest."""
        tensors = {
            (f"{kind}/{name}", box): values
            for partition in self.engine.partitions
            for kind in (WEIGHTS, *partition.state)
            for name, box, values in partition.pieces(kind, owned_only=True)
        }
        for (name, box), values in self._lane_state().items():
            # Every stage has the same cursors, but the memory of its own layers.
            if self.runner.reports or (name != _CURSORS and self.engine.mesh.tp_rank == 0):
                tensors[name, box] = values
        return tensors

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        """Resume from a checkpoint of any layout: each rank reads the boxes that it now holds."""
        for kind in (WEIGHTS, *self.engine.optimizer.rule.state):
            self.load(kind, PrefixedReader(checkpoint, kind))
        self.state = checkpoint.manifest.progress.model_copy()
        self.engine.set_loss_scale(self.state.loss_scale, self.state.steps_at_scale)
        saved_rows = checkpoint.manifest.config["batch"]["global_size"]
        if saved_rows == self.config.batch.global_size:
            for (name, box), values in self._lane_state().items():
                values.copy_(checkpoint.read(name, box))
        else:
            cursors = checkpoint.read(_CURSORS, Box(0, saved_rows, 0, self.cursors.shape[1]))
            self.cursors[:] = self.job.loaders.train.recut(cursors.numpy())

    def load(self, kind: str, source: Weights) -> None:
        """Fill this rank's share of the master weights, or of one kind of optimizer state."""
        for partition in self.engine.partitions:
            for name, box, values in partition.pieces(kind):
                values.copy_(source.read(name, box))
                self.clock.beat()

    def score(self) -> dict[str, float]:
        """Compute the task's own scores, if it has any, and note the best. Replicas share the examples."""
        if self.job.score is None:
            return {}
        mesh, state, gather = self.engine.mesh, self.state, self.world.collective.gather
        replicas = Collective(mesh.dp_rank, mesh.dp_size, lambda value: gather(value)[:: mesh.tp_size])
        with self.clock.phase("validation"):
            scores = self.job.score(Predictor(self.engine.model, self.world.device, self.engine.tp), replicas)
        state.first_scores = state.first_scores or scores
        state.last_scores = scores
        name = self.job.best_score
        if name and (not state.best_scores or scores[name] > state.best_scores[name]):
            state.best_scores, state.best_step = scores, state.step
        return scores

    @contextmanager
    def _prefetching(self) -> Iterator[Prefetcher[HostBatch]]:
        """Batches from where the lanes stand, which a thread makes together with the replica's other ranks."""
        peers = self.engine.replica_peers
        peers = replace(peers, gather=self.clock.waiting_in_background()(peers.gather))
        mixture, skip = self.job.loaders.train, self.config.train.skip_batches
        batches = Prefetcher(self.runner.packer.shared_batches(mixture, self.state.batches, self.cursors, skip, peers))
        try:
            yield batches
        finally:
            batches.close(wait=_LAST_EXCHANGE_SECONDS if peers.size > 1 else 0)

    def _next_batch(self, batches: Prefetcher[HostBatch], stops: StopRequests) -> tuple[HostBatch, Totals]:
        """This rank's rows and the global batch's counts. The same all-reduce carries any rank's reason to stop."""
        batch, problem = None, None
        with self.clock.phase("data"):
            try:
                batch = next(batches)
            except UserError as error:
                problem = error
            own_counts = self.runner.count(batch)
        reason = stops.due(self.config.out if self.world.rank == 0 else None, self.config.train.time_limit)
        counts = self.world.sum({**own_counts, "stopping": bool(reason), "failing": bool(problem)})
        if counts.pop("failing").any():
            self.world.collective.raise_on_all(problem)
        if counts.pop("stopping").any():
            raise _Stop(next(filter(None, self.world.collective.gather(reason))))
        assert batch
        return batch, counts

    def _validation_is_due(self) -> bool:
        train = self.config.train
        if self.state.step == train.steps:
            return bool(train.valid_every or self.job.score)
        return _every(train.valid_every, self.state.step)

    def _with_validation(self, record: StepRecord) -> StepRecord:
        """Add the held-out loss, always on the same batches, and the task's scores."""
        if mixture := self.job.loaders.valid:
            with self.clock.phase("validation"):
                first_batches = islice(mixture.batches(self.rows), self.config.train.valid_batches)
                batches = self.world.collective.run_on_all(lambda: list(first_batches))
                losses = self.runner.validate(batches, self.engine.forward)
            if losses:
                text_loss = losses.mean("hidden") if losses.count("hidden") else None
                record = replace(record, valid_loss=losses.loss, valid_text_loss=text_loss)
        return replace(record, scores=self.score())

    def _spike_threshold(self) -> float:
        factor, state = self.config.train.spike_factor, self.state
        if factor and state.mean_grad_norm and state.updates >= _UPDATES_BEFORE_SPIKES_COUNT:
            return factor * state.mean_grad_norm
        return math.inf

    def _count_update(self, update: UpdateResult) -> None:
        state = self.state
        state.loss_scale, state.steps_at_scale = self.engine.loss_scale()
        if update.applied:
            state.updates += 1
            state.skipped_in_a_row = 0
            state.mean_grad_norm = 0.9 * (state.mean_grad_norm or update.grad_norm) + 0.1 * update.grad_norm
        else:
            state.skipped += 1
            state.skipped_in_a_row += 1

    def _too_many_skipped(self) -> RunFailed:
        remedy = "start anew with a lower rate"
        if self.config.train.precision == "fp16":
            remedy = "set train.precision=bf16, as some models overflow fp16"
        return RunFailed(
            f"{self.state.skipped_in_a_row} steps in a row were skipped, up to step {self.state.step}: their gradients "
            f"were too large or not finite. Resume with train.skip_batches to pass over the data, or {remedy}."
        )

    def _lane_state(self) -> dict[tuple[str, Box], Tensor]:
        """Each lane's cursors and memory. They belong to rows of the global batch, whichever rank holds them."""
        tensors = {_CURSORS: torch.from_numpy(self.cursors)}
        if self.memory:
            tensors |= {f"memory/{name}": memory.flatten(1) for name, memory in self.memory.tensors.items()}
        return {(name, Box(self.rows.start, len(x), 0, x.shape[1])): x for name, x in tensors.items()}


def _every(interval: int, step: int) -> bool:
    return interval > 0 and step % interval == 0
