"""From a preset or a YAML file, and KEY=VALUE overrides, to `Settings`."""

import copy
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from maskwork.config.model import RUN_CHOICES
from maskwork.config.run import Settings
from maskwork.config.section import validate
from maskwork.config.training import TrainConfig
from maskwork.errors import UserError, did_you_mean

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000

# These values are paths or names even when YAML would read them as numbers or dates.
_TEXT_KEYS = {
    "out",
    "data.train",
    "data.tokenizer",
    "model.init_from",
    "model.word_vectors",
    "task.prefix",
    "task.input",
    "task.pair",
    "task.target",
}


def load_config(source: str | Path, overrides: Iterable[str] = ()) -> Settings:
    """Read a YAML file or a preset, and apply KEY=VALUE overrides."""
    return validate(Settings, read_settings(source, overrides))


def read_settings(source: str | Path | Mapping[str, Any], overrides: Iterable[str] = ()) -> dict[str, Any]:
    """The keys and values of a file, a preset or a mapping, with the overrides applied but nothing validated."""
    values = copy.deepcopy(dict(source)) if isinstance(source, Mapping) else _read(str(source))
    overrides = list(overrides)
    is_preset = not isinstance(source, Mapping) and not Path(source).is_file()
    model = _overridden(copy.deepcopy(values), overrides)["model"]
    if is_preset and isinstance(model, dict) and model.get("init_from"):
        # A preset's shape gives way to the saved model's. One that the user wrote must agree with it.
        values["model"] = {key: value for key, value in values["model"].items() if key in ("family", *RUN_CHOICES)}
    return _overridden(values, overrides)


def _overridden(values: dict[str, Any], overrides: Iterable[str]) -> dict[str, Any]:
    for override in overrides:
        key, equals, text = override.partition("=")
        if not key or not equals:
            raise UserError(f"'{override}' is not a setting. Write KEY=VALUE, such as train.steps=100.")
        literal = key in _TEXT_KEYS and text not in ("", "null") and not text.startswith(("[", "{path"))
        _parent(values, key)[key.rpartition(".")[2]] = text if literal else _parse(text, override)
    # So that a message names `data.train`, not `data`.
    return {"data": {}, "model": {}} | values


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
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def preset_names() -> list[str]:
    entries = files("maskwork").joinpath("presets").iterdir()
    return sorted(entry.name.removesuffix(".yaml") for entry in entries if entry.name.endswith(".yaml"))


def _read(source: str) -> dict[str, Any]:
    if Path(source).is_file():
        with Path(source).open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    elif source in preset_names():
        content = files("maskwork").joinpath("presets", f"{source}.yaml").read_bytes()
    else:
        raise UserError(f"'{source}' is neither a file nor a preset. {did_you_mean(source, preset_names())}")
    values = _parse(content, source)
    if not isinstance(values, dict):
        raise UserError(f"{source} must hold keys and values, such as 'model: {{family: t5}}'.")
    return values


def _parse(content: str | bytes, origin: str) -> Any:
    if len(content) > MAX_BYTES:
        raise UserError(f"{origin:.80} is over {MAX_BYTES:,} bytes, too large for a configuration.")
    try:
        _check_size(content, origin)
        return yaml.load(content, _StrictLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{origin:.200} is not valid YAML: {error}") from None


def _check_size(content: str | bytes, origin: str) -> None:
    """Count on the event stream, where deep nesting cannot overflow the stack and aliases cost nothing."""
    count = 0
    opened: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in yaml.parse(content, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            anchored[event.anchor] = MAX_VALUES + 1  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = count - start
        count += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH:
            raise UserError(f"{origin:.80} is nested more than {MAX_DEPTH} levels deep.")
        if count > MAX_VALUES:
            raise UserError(f"{origin:.80} expands to more than {MAX_VALUES:,} values.")


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"'{key.value}' appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _parent(values: dict[str, Any], key: str) -> dict[str, Any]:
    """The mapping that holds a dotted key, made if need be."""
    parts = key.split(".")
    if len(parts) > MAX_DEPTH:
        raise UserError(f"'{key:.80}' is nested more than {MAX_DEPTH} levels deep.")
    for depth, part in enumerate(parts[:-1], start=1):
        if values.get(part) is None:
            values[part] = {}
        if not isinstance(values[part], dict):
            raise UserError(f"Cannot set '{key}': '{'.'.join(parts[:depth])}' has no keys. Set it as a whole.")
        values = values[part]
    return values
