"""Families by name. Each module has `defaults(config, length)` and `layers(make, config)`."""

from types import ModuleType

from maskwork.config import Family, ModelConfig
from maskwork.errors import UserError
from maskwork.model_parallel.parameters import Parameters
from maskwork.models import bert, elmo, gpt, t5, xlnet
from maskwork.models.model import Model

FAMILIES: dict[Family, ModuleType] = {"xlnet": xlnet, "t5": t5, "unilm": bert, "bert": bert, "gpt": gpt, "elmo": elmo}


def resolve_model(config: ModelConfig, length: int) -> ModelConfig:
    """The settings with the family's defaults filled in, for rows of this length."""
    defaults = FAMILIES[config.family].defaults(config, length)
    config = config.changed(**{key: value for key, value in defaults.items() if getattr(config, key) is None})
    if config.positions and config.positions < length:
        raise UserError(f"data.seq_len is {length}, but the model has only {config.positions} positions.")
    return config


def build_model(config: ModelConfig, tensor_size: int = 1) -> Model:
    """The whole model, as yet without memory for its parameters."""
    store = Parameters(tensor_size)
    return Model(config, FAMILIES[config.family].layers(store, config), store)
