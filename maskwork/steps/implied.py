"""The step that a run's settings imply: that of its objective, or of its teacher."""

from collections.abc import Sequence
from typing import NamedTuple

from maskwork.config import Settings
from maskwork.errors import UserError
from maskwork.objectives.registry import parts_of

_BY_OBJECTIVE = {
    "contrastive": "maskwork.steps.contrastive:ContrastiveStep",
    "replaced_tokens": "maskwork.steps.replaced_tokens:ReplacedTokens",
}
"""The objectives whose loss is not the model's own on each row."""
_HEADS = {"contrastive": "none", "replaced_tokens": "detect"}
_WITH_TEACHER = "maskwork.steps.distillation:Distillation"


class ImpliedStep(NamedTuple):
    path: str
    """Its class, as module:Class."""
    cause: str
    """The setting that asks for it."""


def implied_step(settings: Settings) -> ImpliedStep | None:
    """None if any step will do."""
    name = str(settings.objective.name)
    if name in _BY_OBJECTIVE:
        if settings.teacher:
            raise UserError(f"A teacher needs an objective that predicts tokens, not {name}. Leave `teacher` out.")
        return ImpliedStep(_BY_OBJECTIVE[name], f"objective.name={name}")
    return ImpliedStep(_WITH_TEACHER, "teacher.model") if settings.teacher else None


def pretraining_head(settings: Settings) -> str:
    """The `model.head` that the run's objective trains."""
    return _HEADS.get(str(settings.objective.name), "lm")


def check_one_step(phases: Sequence[Settings]) -> None:
    """A run has one step. So an objective that brings its own must be the only one, in all phases and sources."""
    first = phases[0].objective.name
    for phase in phases:
        of_sources = (source.objective for source in (*phase.data.train, *phase.data.valid.values()))
        for part in parts_of([phase.objective, *filter(None, of_sources)]):
            if part.name != first and (own := {str(part.name), str(first)} & _BY_OBJECTIVE.keys()):
                raise UserError(
                    f"The objective {min(own)} has a loss of its own, and so must be the run's `objective`, and the "
                    "only one in all its phases, sources and mixtures. To follow one objective with another, start a "
                    "second run with model.init_from."
                )
