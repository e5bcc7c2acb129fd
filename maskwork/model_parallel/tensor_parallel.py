"""Moving activations [tokens, channels] in and out of sharded layers.

Between such layers every rank holds all tokens or, with sequence parallelism, a contiguous share of them.
"""

from dataclasses import dataclass

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from maskwork.model_parallel.megatron_adapter import mappings


@dataclass(frozen=True)
class TensorParallel:
    index: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None
    sequence: bool = False

    def copy_to_tp_region(self, x: Tensor, tokens: int) -> Tensor:
        """All tokens, for a layer whose outputs are sharded. The ranks' gradients are summed."""
        if self.sequence:
            return self._map("gather_from_sequence_parallel_region", x)[:tokens]
        return self._map("copy_to_tensor_model_parallel_region", x)

    def reduce_from_tp_region(self, x: Tensor) -> Tensor:
        """The sum of the ranks' partial results."""
        if self.sequence:
            return self._map("reduce_scatter_to_sequence_parallel_region", self._padded(x))
        return self._map("reduce_from_tensor_model_parallel_region", x)

    def gather(self, x: Tensor, tokens: int) -> Tensor:
        """All tokens, for work that every rank repeats."""
        if self.sequence:
            return self._map("gather_from_sequence_parallel_region", x, tensor_parallel_output_grad=False)[:tokens]
        return x

    def scatter(self, x: Tensor) -> Tensor:
        """The inverse of `gather`. It takes integers too."""
        return self._map("scatter_to_sequence_parallel_region", self._padded(x)) if self.sequence else x

    def gather_channels(self, x: Tensor) -> Tensor:
        return self._map("gather_from_tensor_model_parallel_region", x)

    def sync_grad_in_sp(self, parameter: Tensor) -> Tensor:
        """A parameter that every rank holds, but that meets only this rank's tokens."""
        return self._map("copy_to_tensor_model_parallel_region", parameter) if self.sequence else parameter

    def share(self, tokens: int) -> int:
        return -(-tokens // self.size) if self.sequence else tokens

    def _padded(self, x: Tensor) -> Tensor:
        extra = -len(x) % self.size
        return F.pad(x, (0, 0) * (x.dim() - 1) + (0, extra)) if extra else x

    def _map(self, mapping: str, x: Tensor, **options: bool) -> Tensor:
        if self.size == 1:
            return x
        # megatron reduces in place, and so would lose the sum of a tensor that is not contiguous.
        result: Tensor = getattr(mappings(), mapping)(x.contiguous(), group=self.group, **options)
        return result
