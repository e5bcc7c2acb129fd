"""What a run chooses for its device at the start: each op's back end, the micro-batch, and attention's kernels."""

import logging

import torch

from maskwork import ops
from maskwork.config import Config
from maskwork.distributed.context import DistContext
from maskwork.models import op_shapes
from maskwork.training.deepspeed.engine import DTYPES
from maskwork.training.micro_size import choose_micro_size

logger = logging.getLogger(__name__)


def choose_kernels(config: Config, world: DistContext) -> int:
    """Returns the rows of a micro-batch, which are the same on every rank. All ranks must call it."""
    device, dtype, collective = world.device, DTYPES[config.train.precision], world.collective
    shapes = op_shapes(config.model, config.data.seq_len, config.parallel.tensor)
    backends = collective.run_on_all(lambda: ops.select_backends(device, dtype, config.train.backend, shapes))
    for backend in dict.fromkeys(backends.values()):
        logger.info("Ops on %s: %s.", backend, ", ".join(op for op in backends if backends[op] == backend))

    free_bytes = None
    # The memory model does not count the whole matrices of scores and logits that the reference ops keep.
    if device.type == "cuda" and "reference" not in (backends["attention"], backends["linear_cross_entropy"]):
        torch.cuda.empty_cache()
        free_bytes, _ = torch.cuda.mem_get_info(device)
    dp_size = world.size // (config.parallel.tensor * config.parallel.pipeline)
    micro_size = min(collective.all_gather_result(lambda: choose_micro_size(config, dp_size, free_bytes)))

    ops.choose_attention(device, dtype, config.train.attention, shapes, micro_size, collective)
    return micro_size
