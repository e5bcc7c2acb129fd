"""How many rows a micro-batch has, where the user has not said."""

from maskwork.config import Config
from maskwork.models import build_model
from maskwork.training.layout import divisors, stage_spans, workload
from maskwork.training.memory_model import RankEstimate, StageSize

_SMALL = 8
"""Rows of over 128 tokens that keep a processor busy. More only cost memory."""
_USABLE_SHARE = 0.8
"""Of a GPU's free memory. The rest is for NCCL, fragmentation and the error of the estimate."""


def choose_micro_size(config: Config, dp_size: int, free_bytes: int | None = None) -> int:
    """The largest size that the memory model fits into a GPU's `free_bytes`; without them, a small one.

    A pipeline gets enough micro-batches to keep its stages busy.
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
    model, work = build_model(config.model, config.parallel.tensor, padded=True), workload(config)
    held = [StageSize.of(model.stage(span), work) for span in stage_spans(model, config)]

    def fits(size: int) -> bool:
        ranks = (RankEstimate(config, stage, index, dp_size, size, work) for index, stage in enumerate(held))
        return all(sum(rank.memory().values()) <= _USABLE_SHARE * free_bytes for rank in ranks)

    return max(filter(fits, sizes), default=1)
