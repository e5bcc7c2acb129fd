"""How one job runs a recipe on its devices. All of it is decided and checked before the first step."""

from collections.abc import Sequence
from dataclasses import dataclass

from maskwork.config import Config
from maskwork.model_parallel.mesh import Mesh
from maskwork.models import Model
from maskwork.planning.gradient_path import GradientPath
from maskwork.planning.recipe import Recipe


@dataclass(frozen=True)
class PhasePlan:
    """One phase, ready to run: the steps after `start`, up to and with `stop`."""

    number: int
    """Counted from 1."""
    start: int
    stop: int
    config: Config
    micro_size: int
    new_gradients: bool
    """Whether more than the optimizer differs from the phase before, so that gradients may have another size."""


@dataclass(frozen=True)
class RunPlan:
    """All that the trainer and the engine are told. Nothing changes a setting after it is made."""

    recipe: Recipe[Config]
    model: Model
    """All stages, with no memory for their parameters. The engine gives that to its own."""
    mesh: Mesh
    """As rank 0 sees it."""
    stages: Sequence[range]
    """For each pipeline stage, its range of `model.parts()`. They suit the phase that takes the most memory."""
    gradient_path: GradientPath
    phases: Sequence[PhasePlan]
    """Those that are still to come, as far as they have the precision of the next one: one engine trains them."""
    later: Sequence[PhasePlan]
    """The others. The job resumes for them, with a new plan."""
    validation: PhasePlan
    """The first phase, whose rows the held-out loss keeps. Its batch is padded to a multiple of the replicas."""

    @property
    def config(self) -> Config:
        """The whole run's settings, as it stores them."""
        return self.recipe.settings
