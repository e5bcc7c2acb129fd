"""A run's recipe: its settings, spelled out for every phase."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

from maskwork.config import Settings
from maskwork.config.phases import Phase, in_force, with_phases
from maskwork.objectives.registry import run_objectives, trains_causally

S = TypeVar("S", bound=Settings)


@dataclass(frozen=True)
class Recipe(Generic[S]):
    """A run's whole history, past and planned. `resolve` makes it; once the vocabulary is known, it holds `Config`s."""

    phases: Sequence[Phase[S]]
    step: int = 0
    """The last step that the run has made. This job begins after it."""
    may_have_moved: frozenset[str] = frozenset()
    """The origins of the stored sources that the command no longer names. Only their content can tell."""

    @property
    def first(self) -> S:
        """The first phase's settings. What no phase can change is the same in all."""
        return self.phases[0].config

    @cached_property
    def settings(self) -> S:
        """As the run stores them: the first phase's, with what each later one changes."""
        return with_phases(self.phases)

    @property
    def to_come(self) -> list[Phase[S]]:
        """The phases that are still to train. A finished run is left with its last."""
        steps = self.first.train.steps
        current = in_force(self.phases, min(self.step + 1, steps))
        return [phase for phase in self.phases if current.start <= phase.start < steps]

    def at(self, step: int) -> S:
        """The settings that this step is trained with."""
        return in_force(self.phases, step).config


def is_causal_at(phases: Sequence[Phase[Any]], step: int) -> bool | None:
    """Whether the last objective of one kind, up to this step, was causal. None if none has decided the direction."""
    if phases[0].config.task:
        return None
    begun = (phase for phase in reversed(phases) if phase.start < max(1, step))
    kinds = (trains_causally(run_objectives(phase.config)) for phase in begun)
    return next((causal for causal in kinds if causal is not None), None)
