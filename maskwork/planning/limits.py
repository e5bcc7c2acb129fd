"""Settings that are valid by their type, but that would exhaust the machine or cannot be what was meant."""

import logging
from collections import defaultdict
from operator import attrgetter

import psutil
import torch

from maskwork.checkpoint.saved_model import direction
from maskwork.config import Config, Settings
from maskwork.config.phases import phases_of
from maskwork.distributed.context import DistContext
from maskwork.errors import UserError
from maskwork.io.storage import is_url
from maskwork.models import build_model
from maskwork.optim.lr_schedule import decay_steps, warmup_steps

logger = logging.getLogger(__name__)

# Each is far beyond any published model or run.
_LARGEST = {
    "data.seq_len": 2**21,
    "data.vocab_size": 2**24,
    "batch.global_size": 2**20,
    "train.valid_batches": 10_000,
    **{f"model.{key}": 2**24 for key in ("vocab_size", "positions", "memory", "negatives")},
    **{f"model.{key}": 2**20 for key in ("width", "ffn", "segments", "buckets")},
    **{f"model.{key}": 2**12 for key in ("layers", "decoder_layers", "heads", "head_size")},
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
    skipped = sum(last - first + 1 for first, last in settings.train.skip_batches)
    if skipped > (most := max(settings.train.steps, _MOST_SKIPPED_IN_A_SHORT_RUN)):
        raise UserError(
            f"train.skip_batches passes over {skipped:,} batches, each of which must still be read. "
            f"This run can pass over at most {most:,}: narrow the ranges."
        )


def check_weights_fit(config: Config, world: DistContext) -> None:
    """Refuse a model whose weights and gradients alone, shared evenly by all ranks, are more than a rank's memory."""
    parameters = sum(spec.size for spec in build_model(config.model).params.specs.values())
    needed = 2 * torch.float32.itemsize * parameters / world.size
    on_gpu = world.device.type == "cuda"
    memory = torch.cuda.get_device_properties(world.device).total_memory if on_gpu else 0
    if not on_gpu or config.parallel.offload:
        memory += psutil.virtual_memory().total
    if needed > memory:
        raise UserError(
            f"The model has {parameters:,} parameters. Their weights and gradients alone take {needed / 2**30:,.0f} "
            f"GiB on each rank, which has {memory / 2**30:,.0f}. Make the model smaller, or use more machines; "
            "`maskwork plan` lists the layouts that fit."
        )


def check_schedule(config: Config) -> None:
    """Refuse a schedule that leaves steps without a rate. A short trial of a preset is fair, and gets only warnings."""
    steps, phases = config.train.steps, phases_of(config)
    for before, phase in zip([None, *phases], phases, strict=False):
        optimizer = phase.config.optimizer
        if phase.start >= steps:
            logger.warning(f"The run ends at step {steps:,}, and never reaches its phase after step {phase.start:,}.")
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


def warn_of_past_stop(config: Config, step: int) -> None:
    """The config.yaml of a stopped run still has its `train.stop_at`, and so has a branch that is made from it."""
    if (stop := config.train.stop_at) and stop <= step < config.train.steps:
        logger.warning(f"The run is at step {step:,}, and train.stop_at is {stop:,}. To go on, add train.stop_at=null.")


def warn_of_idle_settings(config: Config) -> None:
    """Name the settings that have no effect in any phase. They may come from a preset, so this is no refusal."""
    first, *later = (_idle_settings(phase.config) for phase in phases_of(config))
    for cause, keys in first.items():
        idle_throughout = [key for key in keys if all(any(key in each for each in other.values()) for other in later)]
        if idle_throughout:
            logger.warning("These settings have no effect with %s: %s.", cause, ", ".join(idle_throughout))


def _idle_settings(config: Config) -> dict[str, list[str]]:
    """By cause, the keys that are set but that another leaves without effect."""
    name, schedule, sources = config.optimizer.name, config.optimizer.schedule, config.data.train
    mixing = ("data.temperature", "data.size_cap")
    muon = ("optimizer.muon_momentum", "optimizer.muon_scale", "optimizer.muon_precision")
    cache = ("data.storage.cache", "data.storage.cache_size")
    local = not any(is_url(source.path) for source in (*sources, *config.data.valid.values()))
    idle = defaultdict[str, list[str]](list)
    for is_idle, keys, cause in (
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
        idle[cause] += [key for key in keys if is_idle and not _is_default(config, key)]
    # A model that the run starts from brings its own direction, which is no setting of the user's.
    model = config.model
    if not model.init_from and "causal" not in model.unset and model.changed(**direction(config, 0)) != model:
        idle["objectives that are all causal or all bidirectional"].append("model.causal")
    return idle


def _is_default(config: Config, key: str) -> bool:
    section, _, name = key.rpartition(".")
    return bool(attrgetter(key)(config) == type(attrgetter(section)(config)).model_fields[name].default)
