"""From a preset or a YAML file, and KEY=VALUE overrides, to `Settings`."""

import copy
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from maskwork.config.data import is_one_source
from maskwork.config.model import ORIGIN_KEYS
from maskwork.config.phases import merged_objective
from maskwork.config.run import Settings, properties_of
from maskwork.config.section import Key, validate
from maskwork.config.training import TrainConfig
from maskwork.config.urls import conceal, redact_url
from maskwork.config.values import expand_path, local_path
from maskwork.config.yaml_text import MAX_BYTES, MAX_DEPTH, dump_yaml, is_text, parse_yaml, usual_key
from maskwork.errors import UserError, did_you_mean

_LENGTHS = ("steps", "tokens")
"""A run's length is given in one of two ways, and the later word counts."""
_CODE_KEYS = (".model.family", ".teacher.family", ".objective.name", ".parts.name", ".step.name")
NOT_A_SHAPE = ("family", *ORIGIN_KEYS, "head", "labels", "dropout", "memory", "negatives")
"""The keys of a preset's `model` that it keeps when the run starts from a model."""

Override = str | Mapping[str, Any]
"""KEY=VALUE, or keys with their values, nested or with dots."""
Upgrade = Callable[[dict[str, Any]], dict[str, Any]]
"""Rewrites the content of a file that an earlier release has stored, and leaves any other as it is."""


@dataclass(frozen=True)
class Command:
    """The settings of a command that trains, and where they come from, which matters to a run that has begun."""

    values: dict[str, Any]
    """All of them, as for a new run."""
    file: dict[str, Any]
    """Those of the user's files, without a preset's."""
    arguments: dict[str, Any] = field(default_factory=dict)
    preset: str | None = None
    preset_model: dict[str, Any] = field(default_factory=dict)
    """The preset's section `model`, with the shape that gives way to that of `model.init_from`."""

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Command":
        """The command that gives all these settings itself."""
        return cls(values, values)


def load_config(source: str | Path, overrides: Iterable[str] = ()) -> Settings:
    """Read a YAML file or a preset, and apply KEY=VALUE overrides."""
    return validate(Settings, read_settings(source, overrides))


def read_settings(source: str | Path | Mapping[str, Any], overrides: Iterable[Override] = ()) -> dict[str, Any]:
    """The keys and values of a file, a preset or a mapping, with the overrides applied but nothing validated."""
    return load_command(source, list(overrides)).values


def load_command(
    source: str | Path | Mapping[str, Any], overrides: Sequence[Override], upgrade: Upgrade = dict
) -> Command:
    """The same, with where each comes from."""
    source = source if isinstance(source, Mapping) else _file_name(source, "CONFIG")
    preset, own, name = _layers(source, Path(), (), upgrade)
    values, arguments = _combined(preset, own, overrides), _overridden({}, overrides)
    # A path that an argument replaces may name a variable that is not set.
    for key in filter(_is_path, dotted(arguments).keys() & dotted(own).keys()):
        del _parent(own, key)[key.rpartition(".")[2]]
    return Command(values, _overridden(own, ()), arguments, name, preset.get("model", {}))


def _combined(preset: dict[str, Any], own: dict[str, Any], overrides: Sequence[Override]) -> dict[str, Any]:
    """The overrides over the user's files, over what is left of a preset."""

    def with_overrides(values: dict[str, Any]) -> dict[str, Any]:
        return _overridden(copy.deepcopy(_without_other_length(values, _overridden({}, overrides))), overrides)

    layout = with_overrides(own).get("parallel")
    if isinstance(layout, dict) and layout.keys() & {"tensor", "pipeline", "expert", "zero"}:
        preset.pop("parallel", None)  # A preset's layout gives way to the user's as a whole.
    values = with_overrides(extended(preset, own))
    if (given := dotted(values)).get("teacher.layers") and not given.get("model.init_from"):
        _parent(own, "model.init_from")["init_from"] = given.get("teacher.model")  # The layers are the teacher's.
        values = with_overrides(extended(preset, own))
    if preset and isinstance(values["model"], dict) and values["model"].get("init_from"):
        # A preset's shape and rates give way to the saved model's. A shape that the user wrote must agree with it.
        preset = _for_trained_weights(preset)
        values = with_overrides(extended(preset, own))
    if "objective" in preset and isinstance(objective := values["objective"], dict) and objective.get("name"):
        # A preset's settings for its objective do not pass to another that the command names.
        preset["objective"] = merged_objective(preset["objective"], {"name": objective["name"]})
        values = with_overrides(extended(preset, own))
    return values


def extended(base: dict[str, Any], own: dict[str, Any], key: str = "") -> dict[str, Any]:
    """Sections are merged key by key. Anything else, such as a list or the sets of `data.valid`, is replaced whole."""
    if key == "objective":
        return merged_objective(base, own)
    values = dict(_without_other_length(base, own) if key == "" else base)
    for name, value in own.items():
        inner, before = f"{key}.{name}".lstrip("."), values.get(name)
        if isinstance(before, dict) and isinstance(value, dict) and inner != "data.valid":
            values[name] = extended(before, value, inner)
        # A section may be left empty. Only `teacher` is taken back by that.
        elif not (isinstance(before, dict) and value is None and key == "" and name != "teacher"):
            values[name] = value
    return values


def _without_other_length(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """`base` without its `train.steps` and `train.tokens`, if `own` sets either."""
    train, own_train = base.get("train"), own.get("train")
    if isinstance(train, dict) and isinstance(own_train, dict) and any(own_train.get(key) for key in _LENGTHS):
        return base | {"train": {key: value for key, value in train.items() if key not in _LENGTHS}}
    return base


def _for_trained_weights(preset: dict[str, Any]) -> dict[str, Any]:
    """The preset without its shape, and without the rates and rotary settings that it chose for random weights.

    One that has the key `model.init_from`, even as null, is a recipe for trained weights, and keeps its rates.
    """
    model = {key: value for key, value in preset["model"].items() if key in NOT_A_SHAPE}
    if "init_from" in model:
        return preset | {"model": model}
    model.pop("dropout", None)
    phases: list[dict[str, Any]] = [_without_rates(phase) | {"model": {}} for phase in preset.get("phases", ())]
    return _without_rates(preset) | {"model": model} | ({"phases": phases} if phases else {})


def _without_rates(values: dict[str, Any]) -> dict[str, Any]:
    rates = ("lr", "lr_scale", "warmup")
    optimizer = {key: value for key, value in values.get("optimizer", {}).items() if key not in rates}
    return values | {"optimizer": optimizer}


def code_named_in(value: Any, key: str = "") -> list[str]:
    """The families, steps and objectives that are given as `module:name`, in any phase, source or mixture."""
    if isinstance(value, dict):
        return [code for name, item in value.items() for code in code_named_in(item, f"{key}.{name}")]
    if isinstance(value, list | tuple):
        return [code for item in value for code in code_named_in(item, key)]
    return [str(value)] if key.endswith(_CODE_KEYS) and ":" in str(value) else []


def _file_name(source: str | Path, key: str) -> str:
    try:
        return expand_path(source)
    except ValueError as error:
        raise UserError(f"{key}: {error}") from None


def _layers(
    source: str | Mapping[str, Any], folder: Path, extending: tuple[str, ...], upgrade: Upgrade
) -> tuple[dict[str, Any], dict[str, Any], str | None]:
    """What a source and all that it extends set: first by presets, then by the user; and the preset that is named.

    A file is sought in `folder`.
    """
    is_preset = False
    if isinstance(source, Mapping):
        values = _nested(source)
    else:
        file = folder / source
        is_preset = not file.is_file() or (bool(extending) and extending[-1] in preset_names())
        name = source if is_preset else str(file.resolve())
        if name in extending:
            raise UserError(f"{source} extends itself: {' -> '.join([*extending, name])}.")
        values = _nested(upgrade(_parsed(preset_text(source, extending) if is_preset else _file_text(file), source)))
        folder, extending = file.parent, (*extending, name)
    base = values.pop("extends", None)
    if not isinstance(base, str | Path | None):
        raise UserError(f"'extends' names one preset or file, not {redact_url(repr(base)):.80}.")
    preset, own, named = (
        _layers(_file_name(base, "extends"), folder, extending, upgrade) if base is not None else ({}, {}, None)
    )
    return (extended(preset, values), own, str(source)) if is_preset else (preset, extended(own, values), named)


def _overridden(values: dict[str, Any], overrides: Iterable[Override]) -> dict[str, Any]:
    for override in overrides:
        if isinstance(override, Mapping):
            if "extends" in override:
                raise UserError("'extends' is no override. Name that preset or file as the configuration.")
            values = extended(values, _nested(override))
            continue
        key, equals, text = override.partition("=")
        if not key or not equals or "://" in key:
            raise UserError(f"'{redact_url(override)}' is not a setting. Write KEY=VALUE, such as train.steps=100.")
        if key == "extends":
            raise UserError("'extends' is a key of a file. On the command line, name that preset or file as CONFIG.")
        if _is_path(key) and not text.strip():
            raise UserError(f"{key}: The path is empty. To leave the key unset, write {key}=null.")
        structured = text.startswith(("[", "{path")) or (
            key.startswith("data.valid") and re.match(r"\{([^{}]+: |\}$)", text)
        )
        literal = is_text(key) and text not in ("", "null") and not structured
        _parent(values, key)[key.rpartition(".")[2]] = text if literal else parse_yaml(text, redact_url(override), key)
    if isinstance(phases := values.get("phases"), list | tuple):
        values["phases"] = [_nested(phase) if isinstance(phase, Mapping) else phase for phase in phases]
    # So that a message names `data.train`, not `data`.
    empty: dict[str, Any] = {section: {} for section in ("data", "model") if values.get(section) is None}
    expanded: dict[str, Any] = _expand_paths(values | empty)
    return expanded


def dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key. A list is one value."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        flat |= dotted(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def named_family(values: Mapping[str, Any]) -> str | None:
    """`model.family` of settings that are not yet validated, if they have it."""
    model = values.get("model")
    return model.get("family") if isinstance(model, dict) else None


def set_defaults(values: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Fill the dotted keys that are not set."""
    for key, value in defaults.items():
        _parent(values, key).setdefault(key.rpartition(".")[2], value)
    return values


def train_settings(values: Mapping[str, Any]) -> TrainConfig:
    """The section `train` alone. The ranks need it to join each other, before the rest can be resolved."""
    return validate(TrainConfig, values.get("train") or {}, "train")


def dump_config(config: Settings) -> str:
    return dump_yaml(config.model_dump(mode="json"))


@cache
def _preset_files() -> dict[str, Path]:
    return {path.stem: path for path in (Path(__file__).parents[1] / "presets").rglob("*.yaml")}


def preset_names() -> list[str]:
    return sorted(_preset_files())


def preset_text(name: str, extending: tuple[str, ...] = ()) -> str:
    if name not in preset_names():
        named = f"{extending[-1]} extends '{name}', which" if extending else f"'{name}'"
        raise UserError(f"{named} is neither a file nor a preset. {did_you_mean(name, preset_names())}")
    return _preset_files()[name].read_text("utf-8")


def _file_text(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)


def _parsed(content: str | bytes, source: str) -> dict[str, Any]:
    values = parse_yaml(content, source)
    if not isinstance(values, dict):
        raise UserError(f"{source} must hold keys and values, such as 'model: {{family: t5}}'.")
    return values


def _nested(values: Mapping[Any, Any], within_objective: bool = False) -> dict[str, Any]:
    """A copy in which dotted keys, such as `train.steps: 5`, have become sections."""
    nested: dict[str, Any] = {}
    for key, value in values.items():
        # What lies within an objective's own setting is the objective's to read, and a set's name may have dots.
        is_section = isinstance(value, Mapping) and not within_objective and key not in ("valid", "data.valid")
        inner = _nested(value, key == "objective") if is_section else _plain(value)
        _merge(nested, str(key), inner, key)
    return nested


def _plain(value: Any) -> Any:
    """A copy in which each `Path` is a string, as it would be in a file. `Path("")` stays, to be refused."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) and value != Path() else copy.deepcopy(value)


def _merge(values: dict[str, Any], key: str, value: Any, written: str) -> None:
    parent, name = _parent(values, key), key.rpartition(".")[2]
    if parent.get(name) is None:
        parent[name] = value
    elif isinstance(parent[name], dict) and isinstance(value, dict | None):
        for inner, item in (value or {}).items():
            _merge(parent[name], inner, item, f"{written}.{inner}")
    else:
        raise UserError(f"'{written}' is set twice. Keep one of them.")


def _is_path(key: str) -> bool:
    return bool(properties_of(usual_key(key)) & (Key.READS | Key.WRITES | Key.STORE))


def _expand_paths(value: Any, key: str = "") -> Any:
    """The settings with `~` and variables replaced in their paths, and with no secrets in their URLs."""
    if key == "data.valid" and (isinstance(value, list | tuple) or is_one_source(value)):
        sets = [value] if isinstance(value, dict) else value
        return [_expand_paths(each, f"{key}.{n}" if isinstance(each, dict) else key) for n, each in enumerate(sets)]
    if isinstance(value, dict):
        return {name: _expand_paths(item, f"{key}.{name}".lstrip(".")) for name, item in value.items()}
    properties = properties_of(usual_key(key))
    if isinstance(value, list | tuple) and (key == "phases" or Key.READS in properties or "objective." in key):
        return [_expand_paths(item, key) for item in value]
    if not isinstance(value, str | Path):
        return value
    try:
        if Key.WRITES in properties:
            return str(local_path(value))
        if Key.READS in properties:
            return expand_path(value)
        return conceal(str(value)) if "objective." in key else value  # A user's objective may take a URL.
    except ValueError as error:
        remedy = " For a run in an object store, set checkpoint.remote." if key == "out" and ":/" in str(value) else ""
        raise UserError(f"{key}: {error}{remedy}") from None


def _parent(values: dict[str, Any], key: str) -> dict[str, Any]:
    """The mapping that holds a dotted key, made if need be."""
    parts = key.split(".")
    if len(parts) > MAX_DEPTH:
        raise UserError(f"'{key:.80}' is nested more than {MAX_DEPTH} levels deep.")
    for depth, part in enumerate(parts[:-1], start=1):
        if values.get(part) is None:
            values[part] = {}
        if not isinstance(values[part], dict):
            problem = "is a list. Change it in a file, or set" if isinstance(values[part], list) else "has no keys. Set"
            raise UserError(f"Cannot set '{key}': '{'.'.join(parts[:depth])}' {problem} it as a whole.")
        values = values[part]
    return values
