"""The optimizer: an update rule on each of this rank's flat partitions."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from maskwork.optim.adafactor import Adafactor
from maskwork.optim.elementwise import Adagrad, AdamW, ScaledAdamW, Sgd
from maskwork.optim.flat_partition import FlatPartition
from maskwork.optim.muon import Muon
from maskwork.optim.norms import norms_by_unit
from maskwork.optim.update_rule import Setup, Update, UpdateRule

UPDATE_RULES: dict[str, type[UpdateRule]] = {
    "adamw": AdamW,
    "adamw_scaled": ScaledAdamW,
    "adafactor": Adafactor,
    "muon": Muon,
    "adagrad": Adagrad,
    "sgd": Sgd,
}
"""By `optimizer.name`."""

_SMALLEST_RMS = 1e-3


class Optimizer:
    """Updates master weights from gradients that the caller has summed and clipped. All ranks make theirs together.

    `settings` is read at each step, so it may be replaced by other settings for the same rule.
    """

    def __init__(self, partitions: Iterable[FlatPartition], setup: Setup) -> None:
        self.settings, self.rule, self.setup = setup.settings, UPDATE_RULES[setup.settings.name], setup
        self.missed: Mapping[str, int] = {}
        """For the tensors that were frozen earlier in the run, how many of its updates they have not had."""
        self.partitions = list(partitions)
        self._units = [unit for spec in setup.specs.values() for unit in spec.units] if self.rule.scales_by_rms else []
        self._rules = {id(partition): self.rule(partition, setup) for partition in self.partitions}

    @property
    def fallbacks(self) -> dict[str, str]:
        return {name: why for rule in self._rules.values() for name, why in rule.fallbacks(self.settings).items()}

    @torch.no_grad()
    def weight_norms(self) -> list[Tensor]:
        """If the rule needs them: for each unit of the whole model, the norm of the part that this rank owns."""
        if not self.rule.scales_by_rms:
            return []
        owned = {unit: part for each in self.partitions for unit, part in each.owned_parts(each.master).items()}
        return norms_by_unit(owned, self._units, self.partitions[0].master)

    @torch.no_grad()
    def step(self, partition: FlatPartition, lr: float, number: int, weight_squares: Sequence[float] = ()) -> None:
        """Apply update `number`, counted from 1, with the gradient in `partition.grad`. All ranks call it together.

        `weight_squares` are the squares of `weight_norms`, summed over all ranks.
        """
        specs, depths, kinds = self.setup.specs, self.setup.depths, self.setup.kinds
        rates = {name: lr * self.settings.layer_decay ** depths.get(name, 0) for name in specs}
        for name in rates.keys() & kinds.keys():
            rates[name] *= getattr(self.settings.lr_scale, kinds[name])
        factors = {
            unit: max(_SMALLEST_RMS, math.sqrt(square / math.prod(specs[unit.name].unit_shape)))
            for unit, square in zip(self._units, weight_squares, strict=True)
        }
        self._rules[id(partition)].apply(Update(self.settings, number, rates, factors, self.missed))
