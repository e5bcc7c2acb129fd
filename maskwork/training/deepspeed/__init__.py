"""The only code that talks to DeepSpeed."""

from maskwork.training.deepspeed.engine import Engine

__all__ = ["Engine"]
