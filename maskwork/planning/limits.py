"""Settings that are valid by their type, but that would exhaust the machine or cannot be what was meant."""

import logging
import math
from collections import defaultdict
from operator import attrgetter

from maskwork.config import Config, Settings, dotted
from maskwork.config.loading import Command
from maskwork.config.phases import Phase
from maskwork.config.urls import is_url
from maskwork.errors import UserError
from maskwork.model_parallel.mesh import Mesh
from maskwork.models import get_model_spec
from maskwork.optim.lr_schedule import decay_steps, warmup_steps
from maskwork.planning.estimates.memory_model import PLANNED_SHARE, Replica
from maskwork.planning.facts import Devices
from maskwork.planning.freezing import frozen_tensors
from maskwork.planning.layout import divisors, largest_phase, stage_spans, unallocated_step, workload
from maskwork.planning.recipe import Recipe, is_causal_at
from maskwork.steps import Step
from maskwork.steps.implied import pretraining_head

logger = logging.getLogger(__name__)

# Each is far beyond any published model or run.
_LARGEST = {
    "data.seq_len": 2**21,
    "data.vocab_size": 2**24,
    "batch.global_size": 2**20,
    "train.valid_batches": 10_000,
    "model.vocab_size": 2**24,
    **dict.fromkeys(("model.width", "model.ffn"), 2**20),
    **dict.fromkeys(("model.layers", "model.heads"), 2**12),
}
_MOST_PHASES = 1000
_MOST_SKIPPED_IN_A_SHORT_RUN = 10_000


def check_limits(settings: Settings) -> None:
    """Every command that takes settings checks these."""
    for key, most in _LARGEST.items():
        if (value := attrgetter(key)(settings) or 0) > most:
            raise UserError(f"{key} is {value:,}, but can be at most {most:,}.")
    if len(settings.phases) > _MOST_PHASES:
        raise UserError(f"There are {len(settings.phases):,} phases, but a run can have at most {_MOST_PHASES:,}.")
    in_tokens = settings.train.tokens or any(phase.after_tokens for phase in settings.phases)
    if in_tokens and settings.objective.is_contrastive:
        raise UserError(
            "Pairs have no fixed number of tokens, so `contrastive` needs train.steps and after_step, not "
            "train.tokens or after_tokens."
        )
    skipped = sum(last - first + 1 for first, last in settings.train.skip_batches)
    if skipped > (most := max(settings.train.steps, _MOST_SKIPPED_IN_A_SHORT_RUN)):
        raise UserError(
            f"train.skip_batches passes over {skipped:,} batches, each of which must still be read. "
            f"This run can pass over at most {most:,}: narrow the ranges."
        )


def check_pretrains(settings: Settings) -> None:
    """Refuse the keys of other commands than `train`."""
    if settings.task or settings.attack or settings.harden:
        raise UserError("The keys task, attack and harden are not for `train`, which pretrains.")
    if settings.model.head != pretraining_head(settings):
        raise UserError(f"model.head is {settings.model.head}, but `train` pretrains. Use `maskwork finetune`.")


def check_memory(recipe: Recipe, devices: Devices) -> None:
    """Refuse a run that cannot fit, before any text is prepared or any memory taken."""
    config = recipe.first
    step = unallocated_step(config)
    _check_weights_fit(step, config, devices)
    # It is an estimate, so a micro-batch that the user has set is left to be tried.
    if devices.type == "cuda" and not config.batch.micro_size:
        _check_a_row_fits(step, [phase.config for phase in recipe.to_come], devices)


def _check_weights_fit(step: Step, config: Config, devices: Devices) -> None:
    """The weights and gradients alone, in fp32 and shared evenly by all ranks, must be less than a rank's memory."""
    params = step.model.params
    trained = {name for network in step.networks.values() if network.trained for name in params.used_by(network.model)}
    trained -= frozen_tensors(step.model, config.train.only)
    parameters = sum(spec.size for spec in params.specs.values())
    needed = 4 * (parameters + sum(params.specs[name].size for name in trained)) / devices.ranks
    memory = devices.gpu_memory + (devices.host_memory if devices.type == "cpu" or config.parallel.offload else 0)
    if needed > memory:
        raise UserError(
            f"The model has {parameters:,} parameters. Their weights and gradients alone take {needed / 2**30:,.0f} "
            f"GiB on each rank, which has {memory / 2**30:,.0f}. Make the model smaller, or use more machines; "
            "`maskwork plan` lists the layouts that fit."
        )


def _check_a_row_fits(step: Step, phases: list[Config], devices: Devices) -> None:
    spans, mesh = stage_spans(step.model, largest_phase(phases)), Mesh.of(phases[0].parallel, devices.ranks)
    by_shape = {(workload(phase), phase.batch.global_size): phase for phase in phases}
    estimates, memory = [Replica.of(phase, step, spans) for phase in by_shape.values()], devices.gpu_memory

    def needed(replicas: int) -> int:
        return max(estimate.peak_bytes(replicas, 1) for estimate in estimates)

    if (asked := needed(mesh.rows.size)) <= memory:
        return
    rows = math.gcd(*(phase.batch.global_size for phase in phases))
    counts = [count for count in divisors(rows) if count % mesh.experts.size == 0]
    enough = next((count * mesh.replica.size for count in counts if needed(count) <= PLANNED_SHARE * memory), None)
    raise UserError(
        f"With one row at a time, this layout needs an estimated {asked / 2**30:.1f} GiB on each GPU, which has "
        f"{memory / 2**30:.1f}. {f'It fits on {enough} such GPUs' if enough else 'More GPUs will not do'}. "
        f"For other layouts, give the same settings to `maskwork plan --devices {devices.ranks} --memory "
        f"{memory >> 20}MiB`. To try this one all the same, add batch.micro_size=1."
    )


def check_schedule(recipe: Recipe) -> None:
    """Refuse a schedule that leaves steps without a rate. A short trial of a preset is fair, and gets only warnings."""
    steps, phases = recipe.first.train.steps, recipe.phases
    for before, phase in zip([None, *phases], phases, strict=False):
        optimizer = phase.config.optimizer
        if phase.start >= steps:
            return
        if not optimizer.start_step <= phase.start or optimizer.start_step >= (optimizer.end_step or steps):
            raise UserError(
                f"optimizer.start_step is {optimizer.start_step:,}, but the schedule must have started by step "
                f"{phase.start:,}, from which it is in force, and before its end. Set it in the phase that it is for."
            )
        warmup, left = warmup_steps(optimizer, steps), steps - optimizer.start_step
        if before and (before.config.optimizer.warmup, before.config.optimizer.start_step) == (
            optimizer.warmup,
            optimizer.start_step,
        ):
            continue
        if warmup > left:
            logger.warning(
                f"The warm-up of {warmup:,} steps is longer than the run of {left:,}, so the learning rate "
                f"reaches only {optimizer.lr * left / warmup:.2g} of optimizer.lr={optimizer.lr:g}. "
                "Lower optimizer.warmup."
            )
        elif 0 < warmup <= phase.start - optimizer.start_step:
            logger.warning(
                f"The warm-up of the phase after step {phase.start:,} is over before that phase begins. "
                f"To warm up again there, add optimizer.start_step={phase.start}."
            )
        elif optimizer.schedule == "wsd" and warmup and (decay := decay_steps(optimizer, steps))[0] > decay[1]:
            logger.warning(
                f"The warm-up of {warmup:,} steps leaves only {decay[1]:,} for the decay of {decay[0]:,}. "
                "Lower optimizer.warmup or optimizer.decay."
            )


def log_unreached_phase(recipe: Recipe, is_users_own: bool) -> None:
    """It is a warning for phases that the user wrote. A short trial of a preset is not meant to reach the preset's."""
    steps, level = recipe.first.train.steps, logging.WARNING if is_users_own else logging.INFO
    if start := next((phase.start for phase in recipe.phases if phase.start >= steps), None):
        logger.log(level, f"The run ends at step {steps:,}, and never reaches its phase after step {start:,}.")


def warn_of_dropped_experts(command: Command, recipe: Recipe) -> None:
    """A preset's experts are part of its shape, which gives way to that of the model that the run starts from."""
    preset, model = command.preset_model, recipe.first.model
    is_settled = recipe.step or model.expert_count or "model.experts" in dotted(command.values)
    if preset.get("experts") and model.init_from and not is_settled:
        keys = " ".join(f"model.{key}={preset[key]}" for key in ("experts", "experts_per_token") if key in preset)
        logger.warning(
            f"The preset {command.preset} has experts, but {model.init_from} decides the shape, and is dense. "
            f"To upcycle it, start the run with {keys}."
        )


def warn_of_past_stop(recipe: Recipe) -> None:
    """The config.yaml of a stopped run still has its `train.stop_at`, and so has a branch that is made from it."""
    train, step = recipe.first.train, recipe.step
    if (stop := train.stop_at) and stop <= step < train.steps:
        logger.warning(
            f"The run is at step {step:,}, and train.stop_at is {stop:,}. To continue, add train.stop_at=null."
        )


def warn_of_unused_settings(recipe: Recipe) -> None:
    """Name the settings that have no effect in any phase. They may come from a preset, so this is no refusal."""
    first, *later = (_unused_settings(phase.config) for phase in recipe.phases)
    for cause, keys in first.items():
        throughout = [key for key in keys if all(any(key in each for each in other.values()) for other in later)]
        if throughout:
            logger.warning("These settings have no effect with %s: %s.", cause, ", ".join(throughout))


def _unused_settings(config: Config) -> dict[str, list[str]]:
    """By cause, the keys of one phase that are set but that another leaves without effect."""
    name, schedule, sources = config.optimizer.name, config.optimizer.schedule, config.data.train
    mixing = ("data.temperature", "data.size_cap")
    muon: tuple[str, ...] = ("optimizer.muon_momentum", "optimizer.muon_scale")
    if config.optimizer.muon_precision != "fp32":  # Older runs have stored that, whatever their optimizer.
        muon += ("optimizer.muon_precision",)
    cache = ("data.storage.cache", "data.storage.cache_size")
    local = not any(is_url(source.path) for source in (*sources, *config.data.valid.values()))
    unused = defaultdict[str, list[str]](list)
    for is_unused, keys, cause in (
        (name in ("sgd", "adagrad", "adafactor"), ("optimizer.betas", "optimizer.eps"), f"optimizer.name={name}"),
        (name != "muon", muon, f"optimizer.name={name}"),
        (name != "adagrad", ("optimizer.initial_accumulator",), f"optimizer.name={name}"),
        (schedule in ("constant", "inverse_sqrt"), ("optimizer.final_lr_ratio",), f"optimizer.schedule={schedule}"),
        (schedule != "wsd", ("optimizer.decay", "optimizer.decay_shape"), f"optimizer.schedule={schedule}"),
        (len(sources) == 1, mixing, "one source of data"),
        (len(sources) > 1 and all(source.weight for source in sources), mixing, "sources that have weights"),
        (local, cache, "data that is not read from a URL"),
        (not local and not config.data.storage.cache, cache, "no data.storage.cache"),
    ):
        unused[cause] += [key for key in keys if is_unused and not _is_default(config, key)]
    # A model that the run starts from brings its own direction, which is no setting of the user's.
    model, by_objective = config.model, is_causal_at([Phase(0, config)], 0)
    departs = model.is_causal != get_model_spec(model.family).causal
    if departs and not model.init_from and by_objective not in (None, model.is_causal):
        unused["objectives that are all causal or all bidirectional"].append("model.causal")
    return unused


def _is_default(config: Config, key: str) -> bool:
    section, _, name = key.rpartition(".")
    return bool(attrgetter(key)(config) == type(attrgetter(section)(config)).model_fields[name].default)
