"""What a run chooses for its device: each op's back end, and attention's kernels."""

import logging
import operator
from collections import Counter
from dataclasses import replace

import torch

from maskwork import ops
from maskwork.config import Config
from maskwork.distributed.context import DistContext
from maskwork.distributed.precision import DTYPES
from maskwork.models import all_op_shapes
from maskwork.objectives.estimates import expected_row
from maskwork.ops.fp8 import Fp8Matmul, checked_fp8_matmul
from maskwork.planning.layout import network_configs

logger = logging.getLogger(__name__)


class KernelChoice:
    """Makes the choices for one phase after another. All ranks call the same methods, and choose alike."""

    def __init__(self, config: Config, world: DistContext) -> None:
        """Make it before the model takes any memory."""
        self.world, self.dtype = world, DTYPES[config.train.precision]
        self._shapes: list[ops.OpShapes] = []
        self._tuned_rows: int | None = None
        self._backends: dict[str, str] = {}
        self._fallbacks: set[str] = set()
        self.matmul: Fp8Matmul | None = None
        """The products for the blocks' layers, under `train.fp8`."""
        self._select_backends(config)
        # The memory model does not count the whole matrices of scores and logits that the reference ops keep.
        slow = self._fallbacks | {op for op, backend in self._backends.items() if backend == "reference"}
        fused = not world.collective.any(not slow.isdisjoint(("attention", "linear_cross_entropy")))
        self.free_bytes: int | None = None
        """The least that any rank's GPU has free, if the memory model describes the ops that were chosen."""
        if world.device.type == "cuda" and fused:
            torch.cuda.empty_cache()
            self.free_bytes = world.collective.all_reduce(torch.cuda.mem_get_info(world.device)[0], min)

    def use_for(self, config: Config, micro_size: int) -> None:
        """Check the ops on a phase's shapes, and take the fastest attention for them."""
        shapes = self._select_backends(config)
        self.matmul = (self.matmul or self._fp8_matmul(shapes)) if config.train.fp8 else None
        if micro_size != self._tuned_rows:
            self._tuned_rows, world = micro_size, self.world
            ops.choose_attention(world.device, self.dtype, config.train.attention, shapes, micro_size, world.collective)

    def fallback_ranks(self) -> dict[str, int]:
        """For each op that has had to fall back to the reference in some phase, on how many ranks."""
        return dict(sorted(self.world.collective.all_reduce(Counter(self._fallbacks), operator.add).items()))

    def _fp8_matmul(self, shapes: ops.OpShapes) -> Fp8Matmul:
        triton = self._backends["activation"].startswith(("triton", "apex"))
        matmul = self.world.collective.run_on_all(
            lambda: checked_fp8_matmul(self.world.device, self.dtype, shapes, triton)
        )
        logger.info("The blocks' products are in FP8, with casts by %s.", "Triton" if triton else "torch")
        return matmul

    def _select_backends(self, config: Config) -> ops.OpShapes:
        """Returns the shapes of the first kind of block, for which attention is tuned."""
        row, device, train = expected_row(config), self.world.device, config.train
        models, shared = network_configs(config).values(), (config.parallel.tensor, config.parallel.context)
        kinds = [kind for model in models for kind in all_op_shapes(model, row.length, *shared)]
        factored = config.optimizer.name == "adafactor" and not config.parallel.offload
        shapes = [replace(kind, factored=factored, private=row.has_private_tokens) for kind in kinds]
        if shapes != self._shapes:
            backends = self.world.collective.run_on_all(
                lambda: ops.select_backends(device, self.dtype, train.backend, shapes, train.allow_fallback)
            )
            self._fallbacks |= ops.fallbacks(device)
            for backend in dict.fromkeys(backends.values()) if backends != self._backends else ():
                logger.info("Ops on %s: %s.", backend, ", ".join(op for op in backends if backends[op] == backend))
            self._shapes, self._backends, self._tuned_rows = shapes, backends, None
        return shapes[0]
