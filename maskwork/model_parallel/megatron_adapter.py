"""megatron-core's collectives, and the ways round what it assumes."""

import functools
import warnings
from types import ModuleType

import torch


@functools.cache
def mappings() -> ModuleType:
    """Imported on first use: that takes seconds, and a tensor group of one needs none of it."""
    with warnings.catch_warnings():
        # It warns that Transformer Engine and apex are missing. The collectives use neither.
        warnings.simplefilter("ignore")
        from megatron.core.tensor_parallel import mappings as module
    loaded: ModuleType = module
    return loaded


def allocate_on_the_host() -> None:
    """Its gathers and scatters put their results on `torch.cuda.current_device()`, GPU or not."""
    torch.cuda.current_device = lambda: "cpu"  # type: ignore[assignment, return-value]
