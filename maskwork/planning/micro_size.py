"""How many rows a micro-batch has, where the user has not said; and whether even one fits."""

import math
from collections.abc import Callable

import torch

from maskwork.config import Config, Settings
from maskwork.config.phases import phases_after
from maskwork.distributed.context import DistContext
from maskwork.errors import UserError
from maskwork.models import build_model
from maskwork.planning.layout import divisors, stage_spans, workload
from maskwork.planning.memory_model import PLANNED_SHARE, Replica, StageSize
from maskwork.planning.resolve import with_expected_vocabulary

_SMALL = 8
"""Rows of over 128 tokens that keep a processor busy. More only cost memory."""
_USABLE_SHARE = 0.8
"""Of a GPU's free memory. The rest is for NCCL, fragmentation and the error of the estimate."""


PeakBytes = Callable[[int, int], int]
"""What the fullest rank needs, by the number of replicas and the rows of a micro-batch."""


def choose_micro_size(
    config: Config, dp_size: int, free_bytes: int | None = None, peak: PeakBytes | None = None
) -> int:
    """The largest size that the memory model fits into a GPU's `free_bytes`; without them, a small one.

    A pipeline gets enough micro-batches to keep its stages busy. `peak` saves building the model again.
    """
    if config.batch.micro_size:
        return config.batch.micro_size
    rows, stages = config.batch.global_size // dp_size, config.parallel.pipeline
    most = rows if stages == 1 else max(1, rows // (4 * stages))
    if free_bytes is None:
        most = min(most, _SMALL if config.data.seq_len > 128 else 4 * _SMALL)
    sizes = [size for size in divisors(rows) if size <= most]
    if free_bytes is None:
        return sizes[-1]
    needed = peak or _peak_bytes(config)
    return max((size for size in sizes if needed(dp_size, size) <= _USABLE_SHARE * free_bytes), default=1)


def check_a_row_fits(settings: Settings, world: DistContext, step: int) -> None:
    """Before any text is prepared, refuse a layout whose phases after this step need more than a whole GPU for one row.

    It is an estimate, so a `batch.micro_size` that the user has set is left to be tried.
    """
    if world.device.type != "cuda" or settings.batch.micro_size:
        return
    memory = torch.cuda.get_device_properties(world.device).total_memory
    phases = [phase.config for phase in phases_after(with_expected_vocabulary(settings), step)]
    by_shape = {(phase.data.seq_len, phase.batch.global_size): phase for phase in phases}
    estimates = [_peak_bytes(phase) for phase in by_shape.values()]
    group = settings.parallel.tensor * settings.parallel.pipeline

    def needed(dp_size: int) -> int:
        return max(estimate(dp_size, 1) for estimate in estimates)

    if (asked := needed(world.size // group)) <= memory:
        return
    counts = divisors(math.gcd(*(phase.batch.global_size for phase in phases)))
    enough = next((count for count in counts if needed(count) <= PLANNED_SHARE * memory), None)
    raise UserError(
        f"With one row at a time, this layout needs an estimated {asked / 2**30:.1f} GiB on each GPU, which has "
        f"{memory / 2**30:.1f}. {f'It fits on {enough * group} such GPUs' if enough else 'More GPUs will not do'}. "
        f"For other layouts, give the same settings to `maskwork plan --devices {world.size} --memory "
        f"{memory >> 20}MiB`. To try this one all the same, add batch.micro_size=1."
    )


def _peak_bytes(config: Config) -> PeakBytes:
    model, work = build_model(config.model, config.parallel.tensor, padded=True), workload(config)
    stages = [StageSize.of(model.stage(span), work) for span in stage_spans(model, config)]
    return Replica(config, stages, work).peak_bytes
