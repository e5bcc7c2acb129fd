"""From a family's name to its `ModelSpec`, and from settings to a model."""

import importlib

from maskwork.config import FAMILIES, ModelConfig
from maskwork.errors import UserError
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.model import Model
from maskwork.models.spec import ModelSpec


def get_model_spec(family: str) -> ModelSpec:
    module = importlib.import_module(f"maskwork.models.families.{FAMILIES[family].module}")
    spec: ModelSpec = getattr(module, family.upper())
    return spec


def resolve_model(config: ModelConfig, length: int) -> ModelConfig:
    """The settings with the family's defaults filled in, for rows of this length."""
    defaults = get_model_spec(config.family).defaults(config, length)
    config = config.changed(**{key: value for key, value in defaults.items() if getattr(config, key) is None})
    if config.positions and config.positions < length:
        raise UserError(f"data.seq_len is {length}, but the model has only {config.positions} positions.")
    return config


def build_model(config: ModelConfig, tensor_size: int = 1) -> Model:
    """The whole model, as yet without memory for its parameters."""
    store = ParamStore(tensor_size)
    return Model(config, get_model_spec(config.family).layers(store, config), store)
