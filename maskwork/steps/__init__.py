"""What a training step computes: its networks, its loss terms, and its passes through an engine."""

from maskwork.config import Section
from maskwork.models.losses import LossTerm
from maskwork.steps.hidden_states import HiddenStateLoss
from maskwork.steps.step import Engine, LocalEngine, Step

__all__ = ["Engine", "HiddenStateLoss", "LocalEngine", "LossTerm", "Section", "Step"]
