"""Where weights come from. Every source is read by name and box, so no rank needs a whole model."""

import hashlib
from collections.abc import Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from maskwork.model_parallel.mesh import Axis
from maskwork.model_parallel.param_spec import Box, ParamSpec
from maskwork.models import Model

_ELEMENTS_PER_SEED = 1 << 18


class Weights(Protocol):
    def read(self, name: str, box: Box) -> Tensor:
        """A matrix [box.rows, box.columns] on the host."""


class InitialWeights:
    """Seeded by name and by run of rows, so that a share is the same on every layout."""

    def __init__(self, specs: Mapping[str, ParamSpec], seed: int) -> None:
        self.specs, self.seed = specs, seed

    def read(self, name: str, box: Box) -> Tensor:
        spec = self.specs[name]
        out = torch.empty(box.rows, box.columns)
        if not spec.std:
            return out.fill_(spec.mean)
        whole = Box.whole(spec.shape)
        key = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
        rows = min(whole.rows, max(1, _ELEMENTS_PER_SEED // whole.columns))
        for first in range(box.row // rows * rows, box.row + box.rows, rows):
            drawn = Box(first, rows, 0, whole.columns)
            values = np.random.default_rng([self.seed, key, first]).standard_normal((rows, whole.columns), np.float32)
            part = drawn.overlap(box)
            out[part.slices(box)] = torch.from_numpy(values[part.slices(drawn)])
        return out.mul_(spec.std).add_(spec.mean)


def read_whole(weights: Weights, spec: ParamSpec) -> Tensor:
    return weights.read(spec.name, Box.whole(spec.shape)).reshape(spec.shape)


def fill_model(model: Model, weights: Weights, device: torch.device, dtype: torch.dtype = torch.float32) -> Model:
    """Give an unsharded model its memory and values, for use outside the engine."""
    model.store.allocate(model, device, dtype)
    for name, parameter in model.store.by_name.items():
        parameter.data.copy_(weights.read(name, model.store.specs[name].shard(Axis())).view(parameter.shape))
    return model
