"""From settings to a finished run: everything around the loop."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskwork import ops
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import Settings
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.distributed.collective import Collective
from maskwork.distributed.context import DistContext
from maskwork.distributed.phase_clock import PhaseClock
from maskwork.distributed.stopping import StopRequests
from maskwork.distributed.watchdog import Watchdog, timed_waits
from maskwork.monitoring.hardware import peak_flops
from maskwork.monitoring.monitor import Monitor
from maskwork.monitoring.record import RunInfo
from maskwork.training import state
from maskwork.training.checkpointer import CheckpointManager
from maskwork.training.deepspeed.engine import DTYPES
from maskwork.training.job import Job, pretraining
from maskwork.training.layout import check_layout, workload
from maskwork.training.loop import Loop
from maskwork.training.resolve import resolve_settings
from maskwork.training.run_folder import RunFolder, claim_run_folder
from maskwork.training.trainer import Trainer

logger = logging.getLogger(__name__)

MakeJob = Callable[[Settings, SavedModel | None, Collective, TokenizerBundle | None], Job]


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


def pretrain(values: dict[str, Any], world: DistContext, stops: StopRequests) -> Summary:
    config, start = world.collective.run_on_all(lambda: resolve_settings(values))
    return run_training(config, start, world, stops)


def run_training(
    config: Settings, start: SavedModel | None, world: DistContext, stops: StopRequests, make_job: MakeJob = pretraining
) -> Summary:
    clock = PhaseClock()
    world.collective.run_on_all(lambda: check_layout(config, world.size))
    with claim_run_folder(config.out, world.collective) as folder, ExitStack() as running:
        job = make_job(config, start, world.collective, folder.bundle())
        running.callback(job.loaders.close)
        folder.begin(job)
        running.enter_context(timed_waits(clock))
        running.enter_context(closing(Watchdog(config.out, world.rank, world.size, clock, config.train.hang_timeout)))
        trainer = _ready_trainer(job, world, clock, folder)
        monitor = running.enter_context(
            closing(Monitor(job.config, _describe(trainer, folder), clock, world.collective, job.loaders.train.retries))
        )
        loop = Loop(
            trainer,
            monitor,
            CheckpointManager(trainer, monitor, trainer.progress.step if folder.checkpoint else None),
            stops,
        )
        clock.enter("other")
        try:
            with stops.interruptible():
                reason = loop.run()
        except Exception as error:
            folder.mark("failed", step=trainer.progress.step, error=str(error))
            raise
        monitor.finish()
        folder.mark("stopped" if reason else "finished", step=trainer.progress.step)
        progress, last = trainer.progress, loop.last
        loss = last.loss if last and math.isfinite(last.loss) else None
        return Summary(
            config.out,
            progress.step,
            reason,
            loss,
            last.valid_loss if last else None,
            progress.first_scores,
            progress.last_scores,
            progress.best_scores,
            progress.best_step,
        )


def _ready_trainer(job: Job, world: DistContext, clock: PhaseClock, folder: RunFolder) -> Trainer:
    settings, checkpoint = job.config.train, folder.checkpoint
    backends = world.collective.run_on_all(
        lambda: ops.select_backends(world.device, DTYPES[settings.precision], settings.backend)
    )
    for backend in dict.fromkeys(backends.values()):
        logger.info("Ops on %s: %s.", backend, ", ".join(op for op in backends if backends[op] == backend))
    trainer = Trainer(job, world, clock)
    world.collective.run_on_all(
        lambda: state.restore(trainer, checkpoint) if checkpoint else state.start_afresh(trainer)
    )
    trainer.engine.publish()
    if checkpoint:
        logger.info("Resuming %s after step %d.", folder.path, trainer.progress.step)
    return trainer


def _describe(trainer: Trainer, folder: RunFolder) -> RunInfo:
    config, world, mesh = trainer.config, trainer.world, trainer.mesh
    whole, progress = trainer.engine.whole, trainer.progress
    parameters = sum(math.prod(spec.shape) for spec in whole.params.specs.values())
    work = workload(config)
    logger.info(
        f"Training {config.model.family}, {parameters:,} parameters, on {world.device.type}: "
        f"tensor {mesh.tp_size} x pipeline {mesh.pp_size} x data {mesh.dp_size}, "
        f"ZeRO-{config.parallel.zero}, {config.train.precision}, micro-batches of {trainer.engine.micro_size}."
    )
    return RunInfo(
        world.rank,
        world.local_rank,
        world.size,
        mesh,
        str(world.device),
        parameters,
        flops_per_step=3 * config.batch.global_size * sum(layer.cost(work).flops for layer in whole.layers),
        peak_flops=peak_flops(world.device, trainer.engine.dtype),
        restarts=folder.restarts,
        step=progress.step,
        tokens=progress.tokens,
        skipped=progress.skipped,
        saved_at=folder.checkpoint.manifest.saved_at if folder.checkpoint else None,
    )
