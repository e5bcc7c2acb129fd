"""The collectives of tensor and sequence parallelism, on activations [tokens, channels].

A "region" runs from a column-parallel layer to the row-parallel one after it, as in Megatron: there every rank has all
tokens and a share of the channels. Between regions it has all channels, and all tokens or, with sequence parallelism,
a contiguous share of them.
"""

import functools
import math
import warnings
from dataclasses import dataclass, replace
from types import ModuleType

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


@functools.cache
def megatron_mappings() -> ModuleType:
    """megatron-core's collectives. Importing them takes seconds, and a tensor group of one needs none."""
    with warnings.catch_warnings():
        # It warns that Transformer Engine and apex are missing. The collectives use neither.
        warnings.simplefilter("ignore")
        from megatron.core.tensor_parallel import mappings
    module: ModuleType = mappings
    return module


@dataclass(frozen=True)
class TensorParallel:
    """A tensor-parallel group, as one of its ranks sees it. In a group of one, nothing is sent.

    Sequence parallelism pads the tokens to a multiple of the group's size. `num_tokens` is their number without that.
    """

    rank: int = 0
    size: int = 1
    group: "dist.ProcessGroup | None" = None
    sequence_parallel: bool = False

    def copy_to_tp_region(self, x: Tensor, num_tokens: int) -> Tensor:
        """All tokens, for column-parallel layers. The backward pass sums the ranks' gradients."""
        if self.sequence_parallel:
            return self._map("gather_from_sequence_parallel_region", x)[:num_tokens]
        return self._map("copy_to_tensor_model_parallel_region", x)

    def reduce_from_tp_region(self, x: Tensor) -> Tensor:
        """The sum of the ranks' partial results."""
        if self.sequence_parallel:
            return self._map("reduce_scatter_to_sequence_parallel_region", self._padded(x))
        return self._map("reduce_from_tensor_model_parallel_region", x)

    def gather(self, x: Tensor, num_tokens: int) -> Tensor:
        """All tokens, for work that every rank repeats."""
        if not self.sequence_parallel:
            return x
        return self._map("gather_from_sequence_parallel_region", x, tensor_parallel_output_grad=False)[:num_tokens]

    def scatter(self, x: Tensor) -> Tensor:
        """This rank's tokens: the inverse of `gather`. It takes integers too."""
        return self._map("scatter_to_sequence_parallel_region", self._padded(x)) if self.sequence_parallel else x

    def gather_channels(self, x: Tensor) -> Tensor:
        """The whole output of a column-parallel layer."""
        return self._map("gather_from_tensor_model_parallel_region", x)

    def sync_grad_in_sp(self, parameter: Tensor) -> Tensor:
        """Sums the gradient of a parameter that every rank holds, but that meets only this rank's tokens."""
        return self._map("copy_to_tensor_model_parallel_region", parameter) if self.sequence_parallel else parameter

    def local_tokens(self, num_tokens: int) -> int:
        """How many tokens a rank holds between regions."""
        return math.ceil(num_tokens / self.size) if self.sequence_parallel else num_tokens

    def without_sp(self) -> "TensorParallel":
        """The same group, for a stretch in which every rank holds all tokens."""
        return replace(self, sequence_parallel=False) if self.sequence_parallel else self

    def _padded(self, x: Tensor) -> Tensor:
        extra = -len(x) % self.size
        return F.pad(x, (0, 0) * (x.dim() - 1) + (0, extra)) if extra else x

    def _map(self, mapping: str, x: Tensor, **options: bool) -> Tensor:
        if self.size == 1:
            return x
        # megatron reduces in place, and so would lose the sum of a tensor that is not contiguous.
        result: Tensor = getattr(megatron_mappings(), mapping)(x.contiguous(), group=self.group, **options)
        return result
