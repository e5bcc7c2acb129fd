"""Pure functions from text to examples: who sees what, and what is predicted."""

from maskwork.objectives.base import Choice, Frame, Objective, Text, Vocabulary, Window
from maskwork.objectives.registry import OBJECTIVES, build_objectives, resolve_objective

__all__ = [
    "OBJECTIVES",
    "Choice",
    "Frame",
    "Objective",
    "Text",
    "Vocabulary",
    "Window",
    "build_objectives",
    "resolve_objective",
]
