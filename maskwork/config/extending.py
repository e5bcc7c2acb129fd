"""Laying one set of settings over another, as `extends` and a command's overrides do."""

from typing import Any

from maskwork.config.phases import merged_objective

# A run's length is given in one of two ways, and the later word counts.
_LENGTHS = ("steps", "tokens")


def extended(base: dict[str, Any], own: dict[str, Any], key: str = "") -> dict[str, Any]:
    """Sections are merged key by key. Anything else, such as a list or the sets of `data.valid`, is replaced whole."""
    if key == "objective":
        return merged_objective(base, own)
    values = dict(without_other_length(base, own) if key == "" else base)
    for name, value in own.items():
        inner, before = f"{key}.{name}".lstrip("."), values.get(name)
        if isinstance(before, dict) and isinstance(value, dict) and inner != "data.valid":
            values[name] = extended(before, value, inner)
        elif not (isinstance(before, dict) and value is None and key == ""):  # A section may be left empty.
            values[name] = value
    return values


def without_other_length(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """`base` without its `train.steps` and `train.tokens`, if `own` sets either."""
    train, own_train = base.get("train"), own.get("train")
    if isinstance(train, dict) and isinstance(own_train, dict) and any(own_train.get(key) for key in _LENGTHS):
        return base | {"train": {key: value for key, value in train.items() if key not in _LENGTHS}}
    return base
