"""TEMPORARY: until its importers have moved."""

from maskwork.training.step_runner import StepRunner as BatchRunner
from maskwork.training.step_runner import empty_memory

__all__ = ["BatchRunner", "empty_memory"]
