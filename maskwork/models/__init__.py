"""A model is an ordered list of named layers. One process runs them all, and a pipeline stage a slice."""

from maskwork.models.forward_context import ForwardContext
from maskwork.models.model import Model
from maskwork.models.op_shapes import all_op_shapes, op_shapes
from maskwork.models.registry import build_model, config_class, get_model_spec, resolve_model, starting_from
from maskwork.models.spec import ModelSpec

__all__ = [
    "ForwardContext",
    "Model",
    "ModelSpec",
    "all_op_shapes",
    "build_model",
    "config_class",
    "get_model_spec",
    "op_shapes",
    "resolve_model",
    "starting_from",
]
