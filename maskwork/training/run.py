"""Start-up, from a command to a finished run. `_pretrain` reads top to bottom, and does each part once."""

import logging
import math
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from maskwork.config import Config
from maskwork.config.loading import Command
from maskwork.distributed.context import DistContext
from maskwork.distributed.devices import tf32_products
from maskwork.distributed.patches import timed_waits
from maskwork.distributed.section_clock import SectionClock
from maskwork.distributed.stopping import StopRequests
from maskwork.distributed.watchdog import Watchdog
from maskwork.engine.engine import Engine
from maskwork.monitoring.hardware import peak_flops
from maskwork.monitoring.monitor import Monitor
from maskwork.monitoring.record import RunInfo
from maskwork.monitoring.sinks.callback import OnStep
from maskwork.monitoring.sinks.trackers import trackers_of
from maskwork.planning.amendment import with_places
from maskwork.planning.defaults import log_inheritance
from maskwork.planning.freezing import frozen_tensors
from maskwork.planning.layout import check_layouts, describe_layout
from maskwork.planning.limits import (
    check_memory,
    check_pretrains,
    check_schedule,
    log_unreached_phase,
    warn_of_dropped_experts,
    warn_of_past_stop,
    warn_of_unused_settings,
)
from maskwork.planning.recipe import Recipe
from maskwork.planning.resolve import resolve, resolve_task
from maskwork.planning.resuming import log_kept, record_of
from maskwork.planning.run_plan import RowLengths, RunPlan, plan_run
from maskwork.runs.upgrade import is_stored
from maskwork.runs.writer import RunWriter
from maskwork.steps.registry import build_step
from maskwork.training.checkpointer import CheckpointManager
from maskwork.training.facts import devices_of, facts_of, open_facts, run_facts, with_expected_vocabulary
from maskwork.training.fallbacks import Fallbacks
from maskwork.training.host_batches import DataWorkers
from maskwork.training.inputs import TrainingInputs, fingerprints_of, prepare_inputs, try_own_objectives
from maskwork.training.kernel_choice import KernelChoice
from maskwork.training.networks import first_weights, teacher_record, teachers_weights
from maskwork.training.recipe_log import log_recipe
from maskwork.training.trainer import NEW_ENGINE, Trainer
from maskwork.training.written import Places, check_written

logger = logging.getLogger(__name__)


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


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Gradients on, no autocast, and new tensors in fp32. The calling program's choices come back afterwards."""
    with ExitStack() as undo:
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        for device in ("cpu", "cuda"):
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        undo.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


@torch_defaults()
def pretrain(
    command: Command | dict[str, Any],
    world: DistContext,
    stops: StopRequests,
    amend: bool = False,
    on_step: OnStep | None = None,
) -> Summary:
    """Start or resume pretraining. A phase that needs another engine resumes from the checkpoint of the one before."""
    command = command if isinstance(command, Command) else Command.of(command)
    while (summary := _pretrain(command, world, stops, amend, on_step)).stopped_by == NEW_ENGINE:
        logger.info("For %s, the run resumes from step %d.", NEW_ENGINE, summary.step)
    return summary


def _pretrain(
    command: Command, world: DistContext, stops: StopRequests, amend: bool, on_step: OnStep | None
) -> Summary:
    collective, on_all = world.collective, world.collective.run_on_all
    # 1. Validate what the user wrote.
    places = on_all(lambda: check_written(command.values))
    # 2. Open the run and the initial model, and take plain facts from them.
    with _hold(places, world) as writer:
        facts, initial_model, teacher = open_facts(command, places, writer, world, amend)
        # 3. Resolve the settings, and refuse what can be refused before any text is prepared.
        recipe = on_all(lambda: resolve(command, facts))
        on_all(lambda: check_pretrains(recipe.first))
        writer.check(recipe.to_come, amend, command)
        _check_can_run(on_all(lambda: with_expected_vocabulary(recipe)), world)
        from_a_run = is_stored(command.file)
        log_unreached_phase(recipe, "phases" in command.arguments or ("phases" in command.file and not from_a_run))
        warn_of_dropped_experts(command, recipe)
        if facts.stored:
            log_kept(command, facts.stored, recipe)
        digests = teacher_record(teacher, facts.stored, collective) if teacher else {}
        # 4. Prepare the data, which gives the vocabulary.
        repeats = from_a_run and "train" not in command.arguments.get("data", {})
        final, inputs = prepare_inputs(
            recipe, facts, initial_model, writer.tokenizer(), writer.files.data, collective, repeats
        )
        digests |= {**inputs.digests, **record_of(command, facts.stored, final)}
        inputs = replace(inputs, digests=digests, teacher=teacher)
        # 5. Plan the run for the devices, and train.
        return _train(final, inputs, writer, world, stops, on_step)


def run_task(config: Config, examples: int, inputs: TrainingInputs, world: DistContext, stops: StopRequests) -> Summary:
    """Start or resume fine-tuning on so many examples. A task has read them already: they decide its head."""
    on_all, model = world.collective.run_on_all, config.model
    places = Places(config.out, config.checkpoint, config.data.storage, None, model.init_from, model.family)
    with _hold(places, world) as writer:
        facts = run_facts(writer, model.family, world)
        recipe = on_all(lambda: resolve_task(config, examples, facts))
        writer.check(recipe.to_come)
        _check_can_run(recipe, world)
        if stored := facts.stored:
            recipe = on_all(lambda: with_places(recipe, stored, fingerprints_of(recipe, inputs.loaders)))
        return _train(recipe, inputs, writer, world, stops)


def _hold(places: Places, world: DistContext) -> AbstractContextManager[RunWriter]:
    out, checkpoint, storage, branch_from, _, family = places
    return RunWriter.open(out, checkpoint, storage, world.collective, branch_from, family)


def _check_can_run(recipe: Recipe, world: DistContext) -> None:
    world.collective.run_on_all(lambda: check_layouts(recipe, world.size))
    world.collective.run_on_all(lambda: check_memory(recipe, devices_of(world)))


def _train(
    recipe: Recipe,
    inputs: TrainingInputs,
    writer: RunWriter,
    world: DistContext,
    stops: StopRequests,
    on_step: OnStep | None = None,
) -> Summary:
    """Record the run, plan it, build its engine and trainer, and train."""
    config, clock, collective = recipe.settings, SectionClock(world.device), world.collective
    with ExitStack() as running:
        running.callback(inputs.loaders.close)
        collective.run_on_all(lambda: check_schedule(recipe))
        trackers = collective.run_on_all(lambda: {} if world.rank else trackers_of(config))
        writer.begin(config, inputs.tokenizer, inputs.initial_model, inputs.digests, inputs.locations)
        running.enter_context(timed_waits(clock))
        name, timeout = collective.broadcast(secrets.token_hex(8)), config.train.hang_timeout
        running.enter_context(
            closing(Watchdog(writer.files.hangs, name, world.rank, writer.disk.ranks, clock, timeout))
        )
        if not writer.checkpoint:
            collective.run_on_rank0(lambda: try_own_objectives(inputs.loaders.phases))

        plan, kernels = _plan(recipe, inputs, world)
        first = plan.phases[0].config
        running.enter_context(tf32_products(world.device, first.train.tf32))
        step = collective.run_on_all(lambda: build_step(first, plan.model))
        for model, trained in step.networks.values():
            if trained and model is not plan.model:
                model.params.freeze(frozen_tensors(model, first.train.only))
        data = running.enter_context(closing(DataWorkers(inputs.loaders, config.data.workers)))
        engine = running.enter_context(closing(Engine(step.networks, plan, world, clock)))
        fallbacks = Fallbacks(collective, writer.fell_back)
        trainer = Trainer(inputs, plan, step, engine, kernels, world, clock, data, fallbacks)
        _load_weights(trainer, plan, inputs, writer)

        monitor = Monitor(config, _describe(trainer, plan, writer), clock, collective, data.retries)
        running.callback(monitor.close)
        monitor.add_users_sinks(trackers, on_step)
        checkpointer = CheckpointManager(config, world, clock, monitor, writer)
        clock.enter("other")
        try:
            with stops.interruptible():
                stopped_by = trainer.train(monitor, checkpointer, stops)
        except Exception as error:
            writer.mark("failed", step=trainer.state.step, error=str(error))
            raise
        stops.stopped = stopped_by not in (None, NEW_ENGINE)
        monitor.finish()
        writer.mark("stopped" if stopped_by else "finished", step=trainer.state.step, stopped_by=stopped_by)
    return _summary(trainer, stopped_by)


def _plan(recipe: Recipe, inputs: TrainingInputs, world: DistContext) -> tuple[RunPlan, KernelChoice]:
    """The plan and its kernels. Those come first, as they decide whether the memory model holds."""
    warn_of_unused_settings(recipe)
    warn_of_past_stop(recipe)
    kernels = KernelChoice(recipe.to_come[0].config, world)
    devices = replace(devices_of(world), free_gpu_memory=kernels.free_bytes)
    row_lengths = [
        max(RowLengths(source.longest_row or 0, source.mean_row or 0) for source in each.sources)
        for each in inputs.loaders.phases
    ]
    plan = world.collective.run_on_all(lambda: plan_run(recipe, devices, row_lengths))
    log_recipe(plan, inputs.loaders.phases)
    if inputs.initial_model and not recipe.step:
        log_inheritance(recipe.first, facts_of(inputs.initial_model))
    for phase in reversed([*plan.phases, *plan.later]):  # One that no kernel can serve is refused now, not weeks later.
        kernels.use_for(phase.config, phase.micro_size)
    return plan, kernels


def _load_weights(trainer: Trainer, plan: RunPlan, inputs: TrainingInputs, writer: RunWriter) -> None:
    """Resume from the run's checkpoint, or else take its first weights."""
    run_on_all = trainer.world.collective.run_on_all
    if checkpoint := writer.checkpoint:
        run_on_all(lambda: trainer.load_state_dict(checkpoint))
        writer.loaded()
        if teacher := inputs.teacher:
            run_on_all(lambda: trainer.engine.load_weights(teachers_weights(teacher), only_unsaved=True))
    else:
        run_on_all(lambda: trainer.engine.load_weights(first_weights(plan, inputs, trainer.step)))
    trainer.engine.copy_master_to_model()


def _describe(trainer: Trainer, plan: RunPlan, writer: RunWriter) -> RunInfo:
    (phase, *_), world, mesh, state = plan.phases, trainer.world, trainer.engine.mesh, trainer.state
    config, specs = phase.config, plan.model.params.specs.values()
    parameters = sum(spec.size for spec in specs if spec.saved)  # A teacher's are not the run's.
    logger.info(
        f"Training {config.model.family}, {parameters:,} parameters, on {world.device.type}: "
        f"{describe_layout(dict(config.parallel), mesh.rows.size)}, "
        f"ZeRO-{config.parallel.zero}, {config.train.precision}, micro-batches of {phase.micro_size}."
    )
    if only := config.train.only:
        trained = sum(spec.size for spec in specs if spec.trainable)
        logger.info(f"Only {trained:,} of them are trained: {', '.join(only)}. The rest are frozen.")
    if len(plan.stages) > 1:
        parts = plan.model.parts()
        logger.info("The pipeline's stages begin with %s.", ", ".join(parts[span.start].name for span in plan.stages))
    return RunInfo(
        rank=world.rank,
        local_rank=world.local_rank,
        ranks=world.size,
        mesh=mesh,
        device=str(world.device),
        parameters=parameters,
        peak_flops=peak_flops(world.device, trainer.engine.dtype),
        fallback_ranks=trainer.kernels.fallback_ranks(),
        restarts=writer.restarts,
        phases=plan.recipe.phases,
        step=state.step,
        tokens=state.tokens,
        skipped=state.skipped,
        saved_at=writer.saved_at,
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
