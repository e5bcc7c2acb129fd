"""The step that a run's settings imply: that of its objective, or of its teacher."""

from typing import NamedTuple

from maskwork.config import Settings
from maskwork.errors import UserError

STEP_BY_OBJECTIVE = {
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
    if name in STEP_BY_OBJECTIVE:
        if settings.teacher:
            raise UserError(f"A teacher needs an objective that predicts tokens, not {name}. Leave `teacher` out.")
        return ImpliedStep(STEP_BY_OBJECTIVE[name], f"objective.name={name}")
    return ImpliedStep(_WITH_TEACHER, "teacher.model") if settings.teacher else None


def pretraining_head(settings: Settings) -> str:
    """The `model.head` that the run's objective trains."""
    return _HEADS.get(str(settings.objective.name), "lm")
