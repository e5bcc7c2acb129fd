"""The only code that talks to DeepSpeed."""

from maskwork.training.engine.adapter import Engine

__all__ = ["Engine"]
