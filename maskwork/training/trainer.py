"""The training loop, one step of it, and the state that a checkpoint holds."""

import logging
import math
import time
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from maskwork.checkpoint.format import Checkpoint, TrainState
from maskwork.collation import Totals
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.loader.workers.prefetch import Prefetcher
from maskwork.distributed.context import DistContext
from maskwork.distributed.section_clock import SectionClock
from maskwork.distributed.stopping import StopRequests
from maskwork.engine.engine import Engine, UpdateResult
from maskwork.errors import RunFailed, UserError
from maskwork.model_parallel.linear import give_matmul
from maskwork.models.layers.experts.router import load_figures
from maskwork.monitoring.monitor import Monitor
from maskwork.monitoring.record import HeldOutLoss, StepRecord
from maskwork.optim.lr_schedule import learning_rate
from maskwork.planning.run_plan import PhasePlan, RunPlan
from maskwork.runs.layout import RunFiles
from maskwork.steps import Step
from maskwork.training.checkpointer import CheckpointManager, Snapshot
from maskwork.training.fallbacks import Fallbacks
from maskwork.training.host_batches import DataWorkers, HostBatch
from maskwork.training.inputs import TrainingInputs
from maskwork.training.kernel_choice import KernelChoice
from maskwork.training.lane_state import LaneState
from maskwork.training.past.recording import BatchRecorder
from maskwork.training.scoring import pair_rows, runner_of
from maskwork.training.step_runner import StepRunner
from maskwork.training.validation import Validator

logger = logging.getLogger(__name__)

NEW_ENGINE = "a phase with another precision, or other frozen tensors"
"""Why a trainer stops whose plans end before the run does. The next phase needs another engine."""

_UPDATES_BEFORE_SPIKES_COUNT = 10
_FAR_WORSE = 1.1
"""A held-out loss above this multiple of the starting model's is reported at once, and any rise at the run's end."""


class _Stop(Exception):
    """All ranks have agreed to stop before the next step. The message is the reason."""


class _CannotContinue(Exception):
    """A problem that all ranks know of, such as unreadable rows. They are between two steps, so they can still save."""

    def __init__(self, error: UserError) -> None:
        self.error = error


class Trainer:
    """Trains one job. Every rank has one, and all call the same methods in the same order."""

    def __init__(
        self,
        inputs: TrainingInputs,
        run: RunPlan,
        step: Step,
        engine: Engine,
        kernels: KernelChoice,
        world: DistContext,
        clock: SectionClock,
        data: DataWorkers,
        fallbacks: Fallbacks,
    ) -> None:
        self.inputs, self.run, self.step, self.engine, self.kernels = inputs, run, step, engine, kernels
        self.world, self.clock, self.data, self.fallbacks = world, clock, data, fallbacks
        self.validator = Validator(run, inputs.loaders, step, engine, world)
        self.state = TrainState()
        fingerprints = [source.fingerprint for source in inputs.loaders.train.sources]
        self.lanes = LaneState.at_start(run.phases[0].config, fingerprints, engine)
        self.last_record: StepRecord | None = None
        self.recorder: BatchRecorder
        self._before_training: dict[str, Any] = {}
        self._use(run.phases[0], inputs.loaders.train)

    def train(self, monitor: Monitor, checkpointer: CheckpointManager, stops: StopRequests) -> str | None:
        """Train to the end, or return why it stopped before. Either way the last step is saved."""
        train, state = self.config.train, self.state
        last_step = min(train.steps, train.stop_at or train.steps)
        stopped_by = None if last_step == train.steps else "train.stop_at"
        if (planned := self.run.phases[-1].stop) < last_step:
            last_step, stopped_by = planned, NEW_ENGINE
        if state.step == 0:
            self._measure_start(monitor)
        if state.step and checkpointer.saved_step is None:
            checkpointer.save(state, self.snapshot)  # A new branch then no longer needs the run that it came from.
        try:
            for plan, mixture in zip(self.run.phases, self.inputs.loaders.phases, strict=False):
                if state.step < min(plan.stop, last_step):
                    self._use(plan, mixture)
                    self._train_phase(min(plan.stop, last_step), monitor, checkpointer, stops)
        except _Stop as stop:
            stopped_by = str(stop)
        except _CannotContinue as problem:
            checkpointer.save_last(state, self.snapshot)
            raise problem.error from None
        checkpointer.save_last(state, self.snapshot)
        self.fallbacks.report(self.engine.fallbacks, train)  # Those of the last step.
        if stopped_by == NEW_ENGINE:  # The next start would take a STOP file for an earlier job's, and remove it.
            return self.world.collective.first_given(self._reason_to_stop(stops)) or NEW_ENGINE
        return stopped_by

    def _train_phase(
        self, last_step: int, monitor: Monitor, checkpointer: CheckpointManager, stops: StopRequests
    ) -> None:
        state, plan = self.state, self.plan
        lanes = self.lanes.for_phase(plan.config, self.mixture, self.engine, self.world)
        monitor.begin_phase(plan.number, plan.config)
        speaks = self.runner.speaks
        self.recorder = BatchRecorder(plan.config, self.mixture, lanes, state, self.world, speaks, monitor.record_batch)
        with self._prefetching(lanes, last_step - state.step) as prefetched:
            while state.step < last_step:
                started = time.perf_counter()
                batch, counts, data_wait = self._next_batch(prefetched, stops, checkpointer)
                # Only now does the state belong to this phase. A stop before its first step saves the one before.
                self.lanes = lanes
                if state.step == plan.start and plan.new_gradients:
                    state.mean_grad_norm = None
                with monitor.profiled(state.step + 1):
                    record = self.train_step(batch, counts, started)
                self.last_record = self._with_validation(replace(record, data_wait_seconds=data_wait))
                monitor.computed(partial(self.step.flops, counts, plan.config.batch.global_size))
                monitor.record(self.last_record)
                if state.skipped_in_a_row >= plan.config.train.max_skipped:
                    checkpointer.finish()  # This step is not saved.
                    raise self._too_many_skipped()
                if checkpointer.is_due(state.step) or state.best_step == state.step:
                    checkpointer.save(state, self.snapshot)
                else:
                    checkpointer.poll()
        self.mixture.release()

    def train_step(self, batch: HostBatch, counts: Totals, started: float) -> StepRecord:
        """One optimizer step on this rank's rows. `counts` are of the whole global batch."""
        state, step = self.state, self.state.step + 1
        lr = learning_rate(self.config.optimizer, step, self.config.train.steps)
        if (every := self.config.monitoring.layers_every) and step % every == 0:
            self.engine.layer_meter.begin()

        # Gradient accumulation over micro-batches, under the pipeline's schedule.
        with self.clock.section("compute"):
            self.step.recall(state.tallies or self.runner.tally(batch, counts, self.lanes.memory, step))
            passes = self.runner.run(batch, counts, self.lanes.memory, step)
        with self.clock.section("waiting"):
            losses = self.runner.reduce_losses(batch, counts, passes)

        # Clip and update, unless the gradients are not finite or have spiked.
        with self.clock.section("optimizer"):
            update = self.engine.optimizer_step(lr, state.updates + 1, skip_above=self._spike_threshold())
            layers = self.engine.layer_meter.end(self.world.collective)
        self._count_update(update)
        if update.applied:
            state.tallies = losses.tallies

        # The data moves on in either case.
        with self.clock.section("waiting"):
            self.recorder.record(batch, losses.own_rows)
        if self.lanes.memory:
            self.lanes.memory.commit()
        self.lanes.cursors = batch.cursors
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
            time=time.time(),
            phase=self.plan.number,
            skipped=None if update.applied else True,
            loss_scale=state.loss_scale,
            loss_terms=losses.by_term,
            **load_figures(losses.tallies),
            objective_loss=losses.by_group([each.objective for each in self.runner.components]),
            source_loss=losses.by_group([each.source for each in self.runner.components]),
            layer_grad_norm=layers.grad_norm,
            layer_weight_norm=layers.weight_norm,
            layer_max_activation=layers.max_activation,
        )

    def snapshot(self) -> Snapshot:
        """Views of the tensors that this rank, and no other, saves. The counters in `state` go in the manifest."""
        lanes, engine = self.lanes, self.engine
        engine.compare_copies(self.world.collective)
        tensors = engine.state_dict() | lanes.state_dict(engine, self.world)
        return Snapshot(tensors, list(lanes.cut.fingerprints), lanes.place_records(), engine.shards())

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        """Resume from a checkpoint of any layout. `Engine.copy_master_to_model` must follow on all ranks."""
        self.state = checkpoint.manifest.progress.model_copy()
        self.engine.load_state_dict(checkpoint, self.state.updates, self.state.missed_updates)
        self.engine.set_loss_scale(self.state.loss_scale, self.state.steps_at_scale)
        if self.state.step:
            self.lanes = LaneState.from_checkpoint(checkpoint, self.run.recipe.at(self.state.step), self.engine)

    def score(self) -> dict[str, float]:
        """Compute the task's scores, or the accuracy on minimal pairs, and note the best.

        Of equal steps the later is the best. Step 0 never is: it may have a random head, and is no result of the run.
        """
        state = self.state
        with self.clock.section("validation"):
            scores = self._scores()
        if not scores:
            return {}
        state.first_scores = state.first_scores or scores
        state.last_scores = scores
        name = self.inputs.best_score
        best = state.best_scores if state.best_step else None
        if name and state.step and (not best or scores[name] >= best[name]):
            state.best_scores, state.best_step = scores, state.step
        return scores

    def _scores(self) -> dict[str, float]:
        inputs, runner = self.inputs, runner_of(self.engine, self.world, self.fallbacks.record)
        if not (inputs.pairs and inputs.tokenizer):
            return inputs.score(runner) if inputs.score else {}
        rows = pair_rows(inputs.pairs, self.run.recipe, self.state.step, inputs.tokenizer)
        return {"pairs_accuracy": rows.scores(rows.log_probabilities(runner))["accuracy"]}

    def _use(self, plan: PhasePlan, mixture: Mixture) -> None:
        """Compute with this phase's settings from now on."""
        self.plan, self.config, self.mixture = plan, plan.config, mixture
        engine = self.engine
        self.rows = rows = engine.mesh.rows.share(plan.config.batch.global_size)
        self.kernels.use_for(plan.config, plan.micro_size)
        give_matmul(engine.model, self.kernels.matmul)
        engine.begin_phase(plan)
        self.step.begin_phase(plan.config)
        fixed_up_to = plan.row_length if plan.graphs else None
        self.runner = StepRunner(
            self.step,
            engine,
            self.world,
            rows,
            plan.micro_size,
            mixture.components,
            fixed_up_to,
            by_length=bool(plan.config.task) or plan.config.objective.is_contrastive,
            uneven=plan.config.objective.is_contrastive,
        )

    def _prefetching(self, lanes: LaneState, steps: int) -> AbstractContextManager[Prefetcher[HostBatch]]:
        """Batches from where the lanes stand, which are made together with the replica's other ranks."""
        peers = self.engine.replica_peers
        peers = replace(peers, gather=self.clock.waiting_in_background()(peers.gather))
        mixture, skip = self.mixture, self.config.train.skip_batches
        return self.data.batches(mixture, self.runner.packer, self.state.batches, lanes.cursors, skip, steps, peers)

    def _next_batch(
        self, batches: Prefetcher[HostBatch], stops: StopRequests, checkpointer: CheckpointManager
    ) -> tuple[HostBatch, Totals, float]:
        """This rank's rows, the global batch's counts, and the seconds that this rank waited for its rows.

        The all-reduce of the counts also carries any rank's reason to stop, its fallbacks, and the end of an interval.
        """
        batch, problem, started = None, None, time.perf_counter()
        with self.clock.section("data"):
            try:
                batch = next(batches)
            except UserError as error:
                problem = error
            waited = time.perf_counter() - started
            own_counts = self.runner.count(batch)
        reason = self._reason_to_stop(stops)
        news = self.fallbacks.has_news(self.engine.fallbacks)
        saving = checkpointer.interval_ends(self.last_record.step_seconds if self.last_record else 0)
        counts = self.world.sum(
            {**own_counts, "stopping": bool(reason), "failing": bool(problem), "falling back": news, "saving": saving}
        )
        checkpointer.interval_is_over = bool(counts.pop("saving").any())
        try:
            if counts.pop("failing").any():
                self.world.collective.raise_on_all(problem)
            if counts.pop("falling back").any():
                self.fallbacks.report(self.engine.fallbacks, self.config.train)
        except UserError as error:
            raise _CannotContinue(error) from None
        if counts.pop("stopping").any():
            raise _Stop(self.world.collective.first_given(reason))
        assert batch
        return batch, counts, waited

    def _reason_to_stop(self, stops: StopRequests) -> str | None:
        stop_file = RunFiles(self.config.out).stop if self.world.rank == 0 else None
        return stops.due(stop_file, self.config.train.time_limit)

    def _measure_start(self, monitor: Monitor) -> None:
        """How good the model is that the run starts from. The first step's record carries the figures."""
        held_out = self._validate() if self.config.model.init_from else None
        scores = self.state.first_scores or self.score()
        self._before_training = {"first_scores": scores}
        if held_out:
            self.state.first_valid_loss = held_out.loss
            self._before_training |= {"first_valid_loss": held_out.loss, "first_valid_loss_by_set": held_out.by_set}
        monitor.before_training(held_out, scores)

    def _validate(self) -> HeldOutLoss | None:
        with self.clock.section("validation"):
            return self.validator(self.plan)

    def _with_validation(self, record: StepRecord) -> StepRecord:
        """Add the held-out loss and the task's scores, at the steps that have them."""
        train, step = self.config.train, record.step
        if step == 1:
            record = replace(record, **self._before_training)
        if step != train.steps and not (train.valid_every and step % train.valid_every == 0):
            return record
        if held_out := self._validate():
            loss, text_loss, by_set = held_out
            record = replace(record, valid_loss=loss, valid_text_loss=text_loss, valid_loss_by_set=by_set)
        record = replace(record, scores=self.score())
        self._warn_if_worse(record)
        return record

    def _warn_if_worse(self, record: StepRecord) -> None:
        """Compare the run with the model that it started from."""
        state, name, at_end = self.state, self.inputs.best_score, record.step == self.config.train.steps
        first, loss = state.first_valid_loss, record.valid_loss
        if first is not None and loss is not None and loss > first * (1 if at_end else _FAR_WORSE):
            logger.warning(
                f"At step {record.step:,} the model is {'far ' * (loss > first * _FAR_WORSE)}worse than the one that "
                f"the run started from: the held-out loss has risen from {first:.3f} to {loss:.3f}. Try a lower "
                "optimizer.lr, a larger batch or fewer passes over the text."
            )
        if at_end and name and state.first_scores and state.best_scores:
            before, best = state.first_scores[name], state.best_scores[name]
            if best <= before:
                logger.warning(
                    f"Fine-tuning has made the model {'worse' if best < before else 'no better'}: its {name} was "
                    f"{before:.2f} before, and at best {best:.2f} after. Try another optimizer.lr, or more task.epochs."
                )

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
            missed = state.missed_updates  # A checkpoint that is being written holds this one.
            state.missed_updates = missed | {name: missed.get(name, 0) + 1 for name in self.engine.frozen}
            state.skipped_in_a_row = 0
            state.mean_grad_norm = 0.9 * (state.mean_grad_norm or update.grad_norm) + 0.1 * update.grad_norm
        else:
            state.skipped += 1
            state.skipped_in_a_row += 1

    def _too_many_skipped(self) -> RunFailed:
        remedy = "with a lower optimizer.lr and --amend"
        if self.config.train.precision == "fp16":
            remedy = "set train.precision=bf16, as some models overflow fp16"
        return RunFailed(
            f"{self.state.skipped_in_a_row} steps in a row were skipped, up to step {self.state.step}: their gradients "
            f"were too large or not finite. Resume with train.skip_batches to pass over the data, or {remedy}."
        )
