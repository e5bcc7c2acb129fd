"""A model is an ordered list of named layers. One process runs them all, and a pipeline stage a slice."""

from maskwork.models.building import build_model, resolve_model
from maskwork.models.forward_pass import Pass
from maskwork.models.model import Model

__all__ = ["Model", "Pass", "build_model", "resolve_model"]
