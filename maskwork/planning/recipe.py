"""A run's recipe: its settings, spelled out for every phase."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from maskwork.config import Config, ModelConfig
from maskwork.config.phases import Phase, in_force, with_phases
from maskwork.objectives.registry import run_objectives, trains_causally


@dataclass(frozen=True)
class Recipe:
    """A run's whole history, past and planned. `resolve` makes it, with all but the size of the vocabulary."""

    phases: Sequence[Phase[Config]]
    step: int = 0
    """The last step that the run has made. This job begins after it."""
    commanded: Sequence[Phase[Config]] = ()
    """On a resume, the phases as the command has them. They say where the sources lie now, while the past in `phases`
    has them where they lay then. `amendment.with_places` joins the two, once their content has been compared."""

    @property
    def first(self) -> Config:
        """The first phase's settings. What no phase can change is the same in all."""
        return self.phases[0].config

    @cached_property
    def validated(self) -> Config:
        """The settings of the held-out loss: the first phase's, with the first objective in the run's last direction.

        A model that is turned from causal to bidirectional, or back, unlearns the objective that it began with.
        """
        first, last = self.first, is_causal_at(self.phases, self.first.train.steps)
        if is_causal_at(self.phases, 1) in (None, last):
            return first
        turned = next(phase for phase in self.phases if is_causal_at(self.phases, phase.start + 1) == last)
        return first.model_copy(update={"objective": turned.config.objective})

    @cached_property
    def settings(self) -> Config:
        """As the run stores them: the first phase's, with what each later one changes."""
        return with_phases(self.phases)

    @property
    def to_come(self) -> list[Phase[Config]]:
        """The phases that are still to train. A finished run is left with its last."""
        phases, steps = self.commanded or self.phases, self.first.train.steps
        current = in_force(phases, min(self.step + 1, steps))
        return [phase for phase in phases if current.start <= phase.start < steps]

    def at(self, step: int) -> Config:
        """The settings that this step is trained with."""
        return in_force(self.phases, step).config

    def model_at(self, step: int) -> ModelConfig:
        """The model as this step leaves it: with its phase's settings, and the direction that it has been taught."""
        model, causal = self.at(step).model, is_causal_at(self.phases, step)
        return model if causal is None else model.directed(causal)

    def map(self, change: Callable[[Config], Config]) -> "Recipe":
        """With this done to the settings of every phase."""
        return Recipe([each.map(change) for each in self.phases], self.step, [x.map(change) for x in self.commanded])


def is_causal_at(phases: Sequence[Phase[Any]], step: int) -> bool | None:
    """Whether the last objective of one kind, up to this step, was causal. None if none has decided the direction."""
    if phases[0].config.task:
        return None
    begun = (phase for phase in reversed(phases) if phase.start < max(1, step))
    kinds = (trains_causally(run_objectives(phase.config)) for phase in begun)
    return next((causal for causal in kinds if causal is not None), None)
