"""Pure functions from text to examples: who sees what, and what is predicted."""

from maskwork.objectives.base import Objective, ObjectiveContext, WeightedObjective, Window
from maskwork.objectives.registry import OBJECTIVES, build_objectives, resolve_objective

__all__ = [
    "OBJECTIVES",
    "Objective",
    "ObjectiveContext",
    "WeightedObjective",
    "Window",
    "build_objectives",
    "resolve_objective",
]
