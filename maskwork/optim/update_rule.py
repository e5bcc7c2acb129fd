"""What every optimizer's rule is given, and what it must offer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from typing import ClassVar, NamedTuple

import torch
import torch.distributed as dist

from maskwork.config import OptimizerConfig
from maskwork.config.training import TensorKind
from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.param_spec import ParamSpec, Unit
from maskwork.optim.flat_partition import FlatPartition, ParamFragment


class Setup(NamedTuple):
    """What a rule may need to know at the start, beside its partition."""

    settings: OptimizerConfig
    specs: Mapping[str, ParamSpec]
    """Those of the whole model that are trained."""
    depths: Mapping[str, int]
    """For each parameter, the layers between it and the head. The head's own have 0."""
    device: torch.device
    """Where collectives run. Under offload the partition is not there, but on the host."""
    stage_group: Callable[[], "dist.ProcessGroup | None"] = lambda: None
    """Gives the group of this pipeline stage's ranks. All ranks must ask for it together."""
    tied: Container[str] = ()
    """The parameters that several stages hold, whose copies must stay equal bit for bit."""
    dtype: torch.dtype = torch.float32
    """The type that the model computes its gradients in."""
    kinds: Mapping[str, TensorKind] = {}
    """Of each parameter, for `optimizer.lr_scale`."""


class Update(NamedTuple):
    """The arguments of one update."""

    settings: OptimizerConfig
    """As they are now: a phase may have changed them."""
    number: int
    """Updates count from 1."""
    lr_by_name: Mapping[str, float]
    lr_factors: Mapping[Unit, float]
    """Only for a rule that `scales_by_rms`."""
    missed: Mapping[str, int]
    """By name, the updates that a tensor has not had."""

    def number_of(self, part: ParamFragment) -> int:
        """A tensor counts only its own updates, as in torch. Or Adam's first after a freeze would be too large."""
        return self.number - self.missed.get(part.spec.name, 0)

    def lr_and_weight_decay(self, part: ParamFragment) -> tuple[float, float]:
        lr = self.lr_by_name[part.spec.name] * self.lr_factors.get(part.unit, 1.0)
        return lr, self.settings.weight_decay if part.spec.decays else 0.0

    def rates(self, part: ParamFragment) -> tuple[float, float]:
        """For `Selection.descend`."""
        lr, weight_decay = self.lr_and_weight_decay(part)
        return lr, lr * weight_decay


class Footprint(NamedTuple):
    """The fp32 elements that a rule needs for one pipeline stage on one tensor rank."""

    sharded: Mapping[int, int]
    """The state that ZeRO shares out with the weights: for a number of values per weight, how many weights have it."""
    replicated: int = 0
    """State that every rank holds whole."""
    workspace: int = 0
    """What an update holds for a moment."""

    def state(self, dp_size: float, zero_stage: int) -> float:
        """The state of the replica that has most. ZeRO-3 shares out each tensor; the others give a rank whole ones."""
        room, total = sum(self.sharded.values()) / dp_size, float(self.replicated)
        for values, weights in sorted(self.sharded.items(), reverse=True):
            held = weights / dp_size if zero_stage == 3 else min(weights, room)
            room, total = room - held, total + values * held
        return total


def local_size(specs: Sequence[ParamSpec], mesh: Mesh) -> int:
    """The elements of these parameters on one tensor rank."""
    return sum(math.prod(spec.local_shape(mesh)) for spec in specs)


class UpdateRule(ABC):
    """An optimizer on one flat partition: `weights -= lr * (direction + weight_decay * weights)`.

    It makes its state at the start, and lists it in `partition.state`, from which checkpoints are saved and loaded.
    """

    state: ClassVar[tuple[str, ...]] = ()
    """The kinds of its state, as a checkpoint names them."""
    scales_by_rms: ClassVar[bool] = False
    """Whether a unit's learning rate is multiplied by its root mean square."""

    @abstractmethod
    def __init__(self, partition: FlatPartition, setup: Setup) -> None: ...

    @abstractmethod
    def apply(self, update: Update) -> None:
        """Apply the clipped gradient in `partition.grad`. All ranks call it together."""

    def fallbacks(self, settings: OptimizerConfig) -> dict[str, str]:
        """The fast paths that these settings ask for and that this device has failed, each with the reason."""
        return {}

    @staticmethod
    def keeps_apart(spec: ParamSpec) -> bool:
        """Whether it treats this parameter unlike the rest. Such ones are laid side by side, to take few launches."""
        return False

    @classmethod
    @abstractmethod
    def footprint(cls, held: Sequence[ParamSpec], everything: Sequence[ParamSpec], mesh: Mesh) -> Footprint:
        """For a stage that holds these parameters, of a model that has `everything`."""
