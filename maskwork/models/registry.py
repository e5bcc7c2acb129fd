"""From a family's name to its `ModelSpec`, from a user's settings to resolved ones, and from those to a model."""

import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

from maskwork.config import FAMILIES, ModelConfig, ModelSettings
from maskwork.errors import UserError
from maskwork.io.users_code import import_users_code
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.model import Model
from maskwork.models.spec import COMMON_SETTINGS, ModelSpec


@cache
def get_model_spec(family: str) -> ModelSpec:
    """A built-in family by its name, or a user's by `module:name`, which imports the module."""
    spec = pkgutil.resolve_name(FAMILIES[family]) if family in FAMILIES else import_users_code(family, "family")
    if not isinstance(spec, ModelSpec):
        raise UserError(f"model.family={family} names a {type(spec).__name__}, not a maskwork.ModelSpec.")
    return spec


def families_where(test: Callable[[ModelSpec], object]) -> list[str]:
    """The built-in families that pass a test, for messages."""
    return [family for family in FAMILIES if test(get_model_spec(family))]


def check_keys(settings: ModelSettings) -> None:
    """Refuse a key of `model` that is set although the family does not have it."""
    own_keys = {*COMMON_SETTINGS, *get_model_spec(settings.family).settings}
    foreign_keys = [key for key in settings.model_dump(exclude_defaults=True) if key not in own_keys]
    if foreign_keys:
        key = foreign_keys[0]
        owners = " and ".join(families_where(lambda spec: key in spec.settings))
        raise UserError(f"model: '{key}' applies to {owners}, not to {settings.family}.")


def with_family_defaults(settings: ModelSettings, seq_len: int) -> ModelSettings:
    """Check the settings against their family, and fill in its defaults for rows of this length."""
    spec = get_model_spec(settings.family)
    check_keys(settings)
    if settings.activation and settings.activation not in spec.activations:
        raise UserError(f"model: The activation of {settings.family} is one of: {', '.join(spec.activations)}.")
    if not spec.recurrent and settings.head_size is None and settings.width % settings.heads:
        raise UserError(f"model: {settings.heads} heads do not divide a width of {settings.width}.")
    if settings.positions and settings.positions < seq_len:
        raise UserError(f"data.seq_len is {seq_len}, but the model has only {settings.positions} positions.")
    if settings.kv_heads and settings.heads % settings.kv_heads:
        raise UserError(
            f"model: {settings.heads} heads cannot share {settings.kv_heads} key-value heads evenly. "
            "Set model.kv_heads to a divisor of model.heads."
        )
    if (last := max(settings.global_layers or (), default=0)) >= settings.layers:
        raise UserError(f"model: global_layers names layer {last}, but the layers are 0 to {settings.layers - 1}.")
    spec.check(settings)
    if settings.causal == spec.causal:
        settings = settings.changed(causal=None)  # Only a departure from the family is stored.
    if settings.rope_scaling and not settings.rope_scaling.original_length:
        settings = settings.changed(rope_scaling={"original_length": seq_len})
    usual = {
        "positions": max(512, seq_len),
        "decoder_layers": settings.layers,
        "head_size": settings.width // settings.heads,
        "kv_heads": settings.heads,
    }
    defaults: dict[str, Any] = {key: value for key, value in usual.items() if key in spec.settings}
    defaults |= {"activation": spec.activations[0], **spec.defaults(settings, seq_len)}
    return settings.changed(**{key: value for key, value in defaults.items() if getattr(settings, key) is None})


def resolve_model(settings: ModelSettings, seq_len: int) -> ModelConfig:
    """The settings as model code reads them. They must give `vocab_size`."""
    spec, settings = get_model_spec(settings.family), with_family_defaults(settings, seq_len)
    if "next_sentence" in spec.settings:
        settings = settings.changed(next_sentence=bool(settings.next_sentence))
    config = ModelConfig.from_settings(settings, spec.rows)
    return config.changed(causal=spec.causal) if settings.causal is None else config


def build_model(config: ModelConfig, tp_size: int = 1, padded: bool = False) -> Model:
    """The whole model, as yet without memory for its parameters.

    Training takes it `padded`: a GPU's fast products need rows of logits that start at aligned addresses.
    """
    params = ParamStore(tp_size, vocab_multiple=64 if padded else 1)
    return Model(config, get_model_spec(config.family).layers(params, config), params)
