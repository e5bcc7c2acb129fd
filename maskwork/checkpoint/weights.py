"""Where weights come from. Every source is read by name and box, so no rank needs a whole model."""

import hashlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from maskwork.model_parallel.param_spec import Box, ParamSpec
from maskwork.models import Model

_ELEMENTS_PER_SEED = 1 << 18


class Weights(Protocol):
    """A source of parameters: a seed, a checkpoint, or another program's files."""

    def read(self, name: str, box: Box) -> Tensor:
        """One box of the unsharded parameter `name`, as a matrix [box.rows, box.columns] on the host, to keep."""


class InScoreUnits(NamedTuple):
    """The weights of a model that learned `(score - zero) / unit`, with a head that gives the score itself."""

    weights: Weights
    zero: float
    unit: float

    def read(self, name: str, box: Box) -> Tensor:
        values = self.weights.read(name, box)
        if not name.startswith("task.classes."):
            return values
        return values * self.unit + (self.zero if name.endswith(".bias") else 0)


class AveragedWeights(NamedTuple):
    """The mean of several models of one shape."""

    parts: Sequence[Weights]

    def read(self, name: str, box: Box) -> Tensor:
        total = torch.zeros(box.rows, box.columns, dtype=torch.float64)
        for part in self.parts:
            total += part.read(name, box)
        return total.div_(len(self.parts)).float()


class InitialWeights:
    """Random first weights that are the same under every layout.

    Each band of rows has a generator of its own, seeded by the run's seed, the parameter's name and the band's first
    row. A rank draws only the bands that its box touches, on all its CPUs.
    """

    def __init__(self, specs: Mapping[str, ParamSpec], seed: int) -> None:
        self.specs, self.seed = specs, seed

    def read(self, name: str, box: Box) -> Tensor:
        spec = self.specs[name]
        out = torch.empty(box.rows, box.columns, dtype=torch.float32, device="cpu")
        if not spec.std:
            return out.fill_(spec.mean)
        whole = Box.whole(spec.shape)
        key = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
        band_rows = min(whole.rows, max(1, _ELEMENTS_PER_SEED // whole.columns))
        stop = box.row + box.rows

        def draw(first: int) -> None:
            band = Box(first, min(band_rows, stop - first), 0, whole.columns)  # Its later rows would be drawn last.
            values = np.random.default_rng([self.seed, key, first]).standard_normal(
                (band.rows, band.columns), np.float32
            )
            overlap = band.overlap(box)
            drawn[overlap.slices(within=box)] = values[overlap.slices(within=band)]

        drawn, firsts = out.numpy(), range(box.row - box.row % band_rows, stop, band_rows)
        # numpy draws without Python's lock. One thread takes 10 seconds for a billion weights.
        with ThreadPoolExecutor(torch.get_num_threads(), "initial weights") as threads:
            list(threads.map(draw, firsts) if len(firsts) > 1 else map(draw, firsts))
        return out.mul_(spec.std).add_(spec.mean)


def read_whole(weights: Weights, spec: ParamSpec) -> Tensor:
    """A whole parameter, in its own shape."""
    return weights.read(spec.name, Box.whole(spec.shape)).reshape(spec.shape)


def fill_model(model: Model, weights: Weights, device: torch.device, dtype: torch.dtype = torch.float32) -> Model:
    """Give an unsharded model its memory and values, for use outside the engine.

    What is read becomes the parameter. The largest come first, so that their passing copies add nothing to the peak.
    """
    for name, parameter in sorted(model.params.by_name.items(), key=lambda named: -named[1].numel()):
        values = read_whole(weights, model.params.specs[name]).to(device, dtype).contiguous()
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(values, parameter.requires_grad))
    model.params.allocate(model, device, dtype)  # It moves the buffers.
    return model
