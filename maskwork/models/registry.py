"""From a family's name to its `ModelSpec`, from a user's settings to resolved ones, and from those to a model."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

from maskwork.config import FAMILIES, ModelConfig, ModelSettings, Settings, validate
from maskwork.config.families import load_family
from maskwork.config.loading import extended
from maskwork.config.model import OnStart
from maskwork.errors import UserError, did_you_mean
from maskwork.io.users_code import import_users_code
from maskwork.model_parallel.param_store import ParamStore
from maskwork.models.model import Model
from maskwork.models.settings import Resolve, RunFacts
from maskwork.models.spec import ModelSpec


@cache
def get_model_spec(family: str) -> ModelSpec:
    """A built-in family by its name, or a user's by `module:name`, which imports the module."""
    spec = load_family(family) if family in FAMILIES else import_users_code(family, "family")
    if not isinstance(spec, ModelSpec):
        raise UserError(f"model.family={family} names a {type(spec).__name__}, not a maskwork.ModelSpec.")
    return spec


def config_class(family: str) -> type[ModelConfig]:
    return get_model_spec(family).config_class


def families_where(test: Callable[[ModelSpec], object]) -> list[str]:
    """The built-in families that pass a test, for messages."""
    return [family for family in FAMILIES if test(get_model_spec(family))]


def resolve_model(
    settings: ModelSettings,
    seq_len: int,
    *,
    longest_row: int = 0,
    longest_before: int = 0,
    earlier: Sequence[ModelConfig] = (),
    grows: bool = False,
) -> ModelConfig:
    """The settings as their family's class: checked, and with every default filled in. See `RunFacts` for the rest."""
    spec, given = get_model_spec(settings.family), settings.model_dump(exclude_unset=True)
    draft = _validated(given)
    if not spec.recurrent and draft.get("head_size") is None and draft.width % draft.heads:
        raise UserError(f"model: {draft.heads} heads do not divide a width of {draft.width}.")
    if defaults := {key: value for key, value in spec.defaults(draft, seq_len).items() if given.get(key) is None}:
        draft = _validated(given | defaults)
    run = RunFacts(seq_len, max(seq_len, longest_row), longest_before, earlier, grows)
    for key, field in type(draft).model_fields.items():
        for mark in field.metadata:
            if isinstance(mark, Resolve):
                draft = draft.changed(**{key: mark.settle(draft.get(key), draft, run)})
    draft.check()
    return draft


def _validated(values: Mapping[str, Any]) -> ModelConfig:
    """The family's class, still without the values that are to be resolved. Null takes back another family's key."""
    family = values["family"]
    known = config_class(family).model_fields
    for key in values:
        if key not in known:
            owners = [other for other in FAMILIES if key in config_class(other).model_fields]
            if not owners:
                raise UserError(f"Unknown key 'model.{key}'. {_suggest_key(key, list(known))}")
            if values[key] is not None:
                listed = " and ".join(filter(None, (", ".join(owners[:-1]), owners[-1])))
                raise UserError(
                    f"model: '{key}' applies to {listed}, not to {family}. Leave it out, or set model.{key}=null."
                )
    return validate(config_class(family), {key: value for key, value in values.items() if key in known}, "model")


def _suggest_key(key: str, known: list[str]) -> str:
    sections = {name: getattr(field.annotation, "model_fields", ()) for name, field in Settings.model_fields.items()}
    elsewhere = [f"{name}.{key}" for name, keys in sections.items() if key in keys] + [key] * (key in sections)
    return f"Did you mean '{elsewhere[0]}'?" if len(elsewhere) == 1 else did_you_mean(key, known, prefix="model.")


def starting_from(stored: ModelConfig, wanted: dict[str, Any], name: str, pretrains: bool) -> dict[str, Any]:
    """The keys of `model` in a run that starts from the model `name`: its shape, and the user's free choices."""
    family = validate(ModelSettings, wanted | {"family": wanted.get("family") or stored.family}, "model").family
    asked, shape = _validated(wanted | {"family": family}), stored.shape()
    if family != stored.family:
        if (changes := asked.converting(stored)) is None:
            raise UserError(f"{name} is a {stored.family} model, but model.family is {family}.")
        shape = {key: value for key, value in shape.items() if asked.has(key)} | {"family": family, **changes}
    given = {key for key, value in wanted.items() if value is not None}
    free = asked.run_choices() | (asked.keys_marked(OnStart.DEFAULT) & given)
    for key in asked.keys_marked(OnStart.GROWS):
        # Only pretraining adds tokens, and a list of words is as the corpus made it.
        fixed = key == "vocab_size" and not (pretrains and stored.characters_per_word is None)
        if not shape[key]:  # The model lacks that part, and the run may add it.
            shape[key] = None
            free.add(key)
        elif not fixed and (asked.get(key) or 0) > shape[key]:
            free.add(key)
    for key, value in asked.model_dump(include=given - free).items():
        if value != shape[key]:
            raise UserError(
                f"model.{key} is {value}, but {name} has {shape[key]}. The model that a run starts from decides its "
                f"shape: leave out model.{key}."
            )
    return extended(shape, {key: wanted[key] for key in free if key in wanted}, "model")


@lru_cache(maxsize=64)
def tensor_problem(config: ModelConfig, tp_size: int) -> str | None:
    """Why a tensor group of this size cannot share the model's layers, if it cannot."""
    build_model(config)  # What no layout would fix is raised as it is.
    try:
        build_model(config, tp_size)
    except UserError as error:
        return str(error)
    return None


def build_model(config: ModelConfig, tp_size: int = 1, padded: bool = False) -> Model:
    """The whole model, as yet without memory for its parameters.

    Training takes it `padded`: a GPU's fast products need rows of logits that start at aligned addresses.
    """
    params = ParamStore(tp_size, vocab_multiple=64 if padded else 1)
    return Model(config, get_model_spec(config.family).layers(params, config), params)
