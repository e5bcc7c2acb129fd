"""Settings that are valid by their type, but that would exhaust the machine or cannot be what was meant."""

import logging
import math
from operator import attrgetter

import psutil
import torch

from maskwork.config import Config, Settings
from maskwork.distributed.context import DistContext
from maskwork.errors import UserError
from maskwork.models import build_model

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
_MOST_SKIPPED_IN_A_SHORT_RUN = 10_000


def check_limits(settings: Settings) -> None:
    """Every command that takes settings checks these."""
    for key, most in _LARGEST.items():
        if (value := attrgetter(key)(settings) or 0) > most:
            raise UserError(f"{key} is {value:,}, but can be at most {most:,}.")
    skipped = sum(last - first + 1 for first, last in settings.train.skip_batches)
    if skipped > (most := max(settings.train.steps, _MOST_SKIPPED_IN_A_SHORT_RUN)):
        raise UserError(
            f"train.skip_batches passes over {skipped:,} batches, each of which must still be read. "
            f"This run can pass over at most {most:,}: narrow the ranges."
        )


def check_weights_fit(config: Config, world: DistContext) -> None:
    """Refuse a model whose weights and gradients alone, shared evenly by all ranks, are more than a rank's memory."""
    parameters = sum(math.prod(spec.shape) for spec in build_model(config.model).params.specs.values())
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


def warn_of_long_warmup(config: Config) -> None:
    """A short trial of a preset is a fair use, so this is no refusal."""
    optimizer, steps = config.optimizer, config.train.steps
    if optimizer.warmup > steps:
        logger.warning(
            f"The warm-up of {optimizer.warmup:,} steps is longer than the run of {steps:,}, so the learning rate "
            f"reaches only {optimizer.lr * steps / optimizer.warmup:.2g} of optimizer.lr={optimizer.lr:g}. "
            "Lower optimizer.warmup."
        )


def warn_of_idle_settings(config: Config) -> None:
    """Name the settings that another leaves without effect. They may come from a preset, so this is no refusal."""
    name, schedule, sources = config.optimizer.name, config.optimizer.schedule, config.data.train
    mixing = ("data.temperature", "data.size_cap")
    for is_idle, keys, cause in (
        (name in ("sgd", "adagrad"), ("optimizer.betas", "optimizer.eps"), f"optimizer.name={name}"),
        (name != "adagrad", ("optimizer.initial_accumulator",), f"optimizer.name={name}"),
        (schedule in ("constant", "inverse_sqrt"), ("optimizer.final_lr_ratio",), f"optimizer.schedule={schedule}"),
        (len(sources) == 1, mixing, "one source of data"),
        (len(sources) > 1 and all(source.weight for source in sources), mixing, "sources that have weights"),
    ):
        if is_idle and (idle := [key for key in keys if not _is_default(config, key)]):
            logger.warning("These settings have no effect with %s: %s.", cause, ", ".join(idle))


def _is_default(config: Config, key: str) -> bool:
    section, name = key.split(".")
    return bool(attrgetter(key)(config) == type(getattr(config, section)).model_fields[name].default)
