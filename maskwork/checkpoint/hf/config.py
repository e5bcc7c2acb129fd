"""Reading and writing the options in transformers' config.json that several architectures share."""

from collections.abc import Mapping
from typing import Any

from maskwork.errors import UserError

HFConfig = Mapping[str, Any]
"""The contents of a config.json, or of ELMo's options.json."""

# By transformers' name. An export takes the first name that fits.
_ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "gelu_python": "gelu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu_tanh")


def activation_from_hf(hf_name: str) -> str:
    if hf_name not in _ACTIVATIONS:
        raise UserError(f"The activation '{hf_name}' is not supported; these are: {', '.join(_ACTIVATIONS)}.")
    return _ACTIVATIONS[hf_name]


def activation_to_hf(name: str) -> str:
    return next(hf_name for hf_name in _ACTIVATIONS if _ACTIVATIONS[hf_name] == name)


def require_config(hf_config: HFConfig, **supported: Any) -> None:
    """Refuse a model that gives any of these options another value."""
    for key, value in supported.items():
        if hf_config.get(key, value) != value:
            raise UserError(f"Its configuration has {key}={hf_config[key]!r}; only {value!r} is supported.")


def class_labels(hf_config: HFConfig, count: int) -> tuple[str, ...]:
    """The names of a classifier's classes, in order."""
    names = hf_config.get("id2label") or {}
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(count))
