"""From settings to a finished run: resolve the settings, build the trainer, and train."""

import logging
import math
import secrets
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from maskwork.checkpoint.init import PretrainedWeights, WordVectorWeights
from maskwork.checkpoint.weights import InitialWeights, Weights
from maskwork.config import Settings
from maskwork.config.loading import Command
from maskwork.config.phases import Phase, in_force, phases_after, phases_of, with_phases
from maskwork.config.training import TrainConfig, settled_precision
from maskwork.distributed.context import DistContext
from maskwork.distributed.devices import tf32_products
from maskwork.distributed.patches import timed_waits
from maskwork.distributed.precision import has_bf16
from maskwork.distributed.section_clock import SectionClock
from maskwork.distributed.stopping import StopRequests
from maskwork.distributed.watchdog import Watchdog
from maskwork.engine.engine import Engine
from maskwork.models import Model
from maskwork.monitoring.hardware import peak_flops
from maskwork.monitoring.monitor import Monitor
from maskwork.monitoring.record import RunInfo
from maskwork.monitoring.sinks.callback import OnStep
from maskwork.monitoring.sinks.trackers import trackers_of
from maskwork.optim.flat_partition import WEIGHTS
from maskwork.planning.amendment import StoredRun
from maskwork.planning.limits import check_schedule, check_weights_fit, warn_of_idle_settings, warn_of_past_stop
from maskwork.planning.micro_size import check_a_row_fits
from maskwork.planning.phase_plan import check_layouts, check_some_layout, plan_phases
from maskwork.planning.resolve import resolve_settings
from maskwork.planning.resuming import log_kept, record_of, resumed_values, values_for_any_run
from maskwork.runs.claiming import claim_run_folder
from maskwork.runs.run_folder import RunFolder
from maskwork.training.checkpointer import CheckpointManager
from maskwork.training.host_batches import DataWorkers
from maskwork.training.job import Job, pretraining_job, try_own_objectives
from maskwork.training.kernel_choice import KernelChoice
from maskwork.training.recipe_log import log_recipe
from maskwork.training.torch_defaults import torch_defaults
from maskwork.training.trainer import NEW_PRECISION, Trainer

logger = logging.getLogger(__name__)

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Summary:
    """How a run ended."""

    out: Path
    step: int
    stopped_by: str | None
    """None if it reached `train.steps`."""
    loss: float | None = None
    valid_loss: float | None = None
    first_scores: dict[str, float] | None = None
    last_scores: dict[str, float] | None = None
    best_scores: dict[str, float] | None = None
    best_step: int | None = None
    first_valid_loss: float | None = None
    """Of the model that the run started from."""


@torch_defaults()
def pretrain(
    command: Command | dict[str, Any],
    world: DistContext,
    stops: StopRequests,
    amend: bool = False,
    on_step: OnStep | None = None,
) -> Summary:
    """Start or resume pretraining. A phase with another precision resumes from the checkpoint of the one before."""
    command = command if isinstance(command, Command) else Command(command, command)
    while (summary := _pretrain(command, world, stops, amend, on_step)).stopped_by == NEW_PRECISION:
        logger.info("The next phase has another precision, so the run resumes from step %d.", summary.step)
    return summary


def _pretrain(
    command: Command, world: DistContext, stops: StopRequests, amend: bool, on_step: OnStep | None
) -> Summary:
    """Raw text is prepared inside the run folder, so the folder is claimed first."""
    collective, run_on_all = world.collective, world.collective.run_on_all
    values = run_on_all(lambda: values_for_any_run(command))
    fresh, start = run_on_all(lambda: resolve_settings(values, collective=collective))
    run_on_all(lambda: check_some_layout(fresh, world.size))
    with claim_run_folder(fresh, collective) as folder:
        settings, stored = fresh, run_on_all(lambda: folder.stored_run(fresh.model.family, amend))
        if stored:
            values = run_on_all(lambda: resumed_values(command, stored))
            settings, start = run_on_all(lambda: resolve_settings(values, start, stored.resumed, collective))
        elif values != command.values:
            settings, _ = run_on_all(lambda: resolve_settings(command.values, start))
        settings = _with_precision(settings, stored, world)
        bundle, step = folder.resumed_bundle(settings, stored), stored.step if stored else 0
        run_on_all(lambda: check_layouts(settings, world.size, step))
        run_on_all(lambda: check_a_row_fits(settings, world, step))
        job = pretraining_job(settings, start, collective, bundle, stored)
        if stored:
            log_kept(command, fresh, settings, step)
        return _train(replace(job, command=record_of(command, stored, job.config)), folder, world, stops, on_step)


def run_job(job: Job, world: DistContext, stops: StopRequests) -> Summary:
    """Start or resume a job that has its data already, as a fine-tuning task does."""
    run_on_all = world.collective.run_on_all
    run_on_all(lambda: check_layouts(job.config, world.size, 0))
    with claim_run_folder(job.config, world.collective) as folder:
        stored = run_on_all(lambda: folder.stored_run(job.config.model.family))
        job = replace(job, config=_with_precision(job.config, stored, world))
        return _train(run_on_all(lambda: job.continuing(stored)) if stored else job, folder, world, stops)


def _with_precision(settings: S, stored: StoredRun | None, world: DistContext) -> S:
    """`auto` becomes the stored run's precision, or for a new run the one that suits every rank's device."""
    auto = settled_precision("auto", on_bf16_gpu=not world.collective.any(not has_bf16(world.device)))
    if stored:
        auto = in_force(stored.phases, stored.step + 1).config.train.precision
    return with_phases(
        [
            Phase(each.start, each.config.changed(train={"precision": auto}))
            if each.config.train.precision == "auto"
            else each
            for each in phases_of(settings)
        ]
    )


def _train(
    job: Job, folder: RunFolder, world: DistContext, stops: StopRequests, on_step: OnStep | None = None
) -> Summary:
    config, clock = job.config, SectionClock(world.device)
    step = folder.checkpoint.manifest.progress.step if folder.checkpoint else 0
    with ExitStack() as running:
        running.callback(job.loaders.close)
        world.collective.run_on_all(lambda: check_weights_fit(config, world))
        world.collective.run_on_all(lambda: check_schedule(config))
        trackers = world.collective.run_on_all(lambda: {} if world.rank else trackers_of(config))
        folder.begin(job)
        warn_of_idle_settings(config)
        warn_of_past_stop(config, step)
        running.enter_context(timed_waits(clock))
        name, timeout = world.collective.broadcast(secrets.token_hex(8)), config.train.hang_timeout
        running.enter_context(
            closing(Watchdog(folder.files.hangs, name, world.rank, folder.disk.ranks, clock, timeout))
        )
        if not folder.checkpoint:
            world.collective.run_on_rank0(lambda: try_own_objectives(job.loaders.phases))
        kernels = KernelChoice(phases_after(config, step)[0].config, world)
        plans = plan_phases(job, step, world.size, kernels)
        log_recipe(config, plans, step)
        for plan in reversed(plans):  # A phase that no kernel can serve is refused now, and not weeks later.
            kernels.use_for(plan.config, plan.micro_size)
        train = plans[0].config.train
        plans = list(takewhile(lambda plan: _arithmetic(plan.config.train) == _arithmetic(train), plans))
        running.enter_context(tf32_products(world.device, train.tf32))
        data = running.enter_context(closing(DataWorkers(job.loaders, config.data.workers)))
        engine = running.enter_context(closing(Engine(plans[0].config, world, clock, plans[0].micro_size)))
        trainer = Trainer(job, plans, engine, kernels, world, clock, data)
        _load_weights(trainer, folder)
        monitor = Monitor(config, _describe(trainer, folder), clock, world.collective, data.retries)
        running.callback(monitor.close)
        monitor.add_users_sinks(trackers, on_step)
        checkpointer = CheckpointManager(job, world, clock, monitor, folder)
        clock.enter("other")
        try:
            with stops.interruptible():
                stopped_by = trainer.train(monitor, checkpointer, stops)
        except Exception as error:
            folder.mark("failed", step=trainer.state.step, error=str(error))
            raise
        stops.stopped = stopped_by not in (None, NEW_PRECISION)
        monitor.finish()
        folder.mark("stopped" if stopped_by else "finished", step=trainer.state.step, stopped_by=stopped_by)
    return _summary(trainer, stopped_by)


def _arithmetic(train: TrainConfig) -> tuple[str, bool]:
    """What holds for as long as an engine does."""
    return train.precision, train.tf32


def _load_weights(trainer: Trainer, folder: RunFolder) -> None:
    """Resume from the folder's checkpoint, or else take the run's first weights."""
    run_on_all = trainer.world.collective.run_on_all
    if checkpoint := folder.checkpoint:
        run_on_all(lambda: trainer.load_state_dict(checkpoint))
        folder.loaded(trainer.job.config.train.branch_from)
    else:
        run_on_all(lambda: trainer.load(WEIGHTS, _first_weights(trainer.job, trainer.engine.whole_model)))
    trainer.engine.copy_master_to_model()


def _first_weights(job: Job, model: Model) -> Weights:
    config, specs = job.config, model.params.specs
    if job.start:
        return PretrainedWeights(job.start, config.model, specs, config.seed)
    if config.model.word_vectors and job.bundle:
        return WordVectorWeights(config.model.word_vectors, job.bundle, specs, config.seed)
    return InitialWeights(specs, config.seed)


def _describe(trainer: Trainer, folder: RunFolder) -> RunInfo:
    config, world, engine, state = trainer.config, trainer.world, trainer.engine, trainer.state
    parameters = sum(spec.size for spec in engine.whole_model.params.specs.values())
    logger.info(
        f"Training {config.model.family}, {parameters:,} parameters, on {world.device.type}: "
        f"tensor {engine.mesh.tp_size} x pipeline {engine.mesh.pp_size} x data {engine.mesh.dp_size}, "
        f"ZeRO-{config.parallel.zero}, {config.train.precision}, micro-batches of {engine.micro_size}."
    )
    return RunInfo(
        rank=world.rank,
        local_rank=world.local_rank,
        ranks=world.size,
        mesh=engine.mesh,
        device=str(world.device),
        parameters=parameters,
        peak_flops=peak_flops(world.device, engine.dtype),
        fallback_ranks=trainer.kernels.fallback_ranks(),
        restarts=folder.restarts,
        step=state.step,
        tokens=state.tokens,
        skipped=state.skipped,
        saved_at=folder.checkpoint.manifest.saved_at if folder.checkpoint and not folder.parent else None,
    )


def _summary(trainer: Trainer, stopped_by: str | None) -> Summary:
    state, last = trainer.state, trainer.last_record
    return Summary(
        out=trainer.config.out,
        step=state.step,
        stopped_by=stopped_by,
        loss=last.loss if last and math.isfinite(last.loss) else None,
        valid_loss=last.valid_loss if last else None,
        first_scores=state.first_scores,
        last_scores=state.last_scores,
        best_scores=state.best_scores,
        best_step=state.best_step,
        first_valid_loss=state.first_valid_loss,
    )
