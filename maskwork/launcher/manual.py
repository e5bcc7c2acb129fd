"""Prints docs/configuration.md, from the types of the settings."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args, get_origin

from pydantic_core import to_jsonable_python

from maskwork.config import FAMILIES, ModelSettings, Section, Settings, preset_names
from maskwork.models.registry import config_class
from maskwork.objectives import OBJECTIVES

_INTRODUCTION = """# Configuration

This page is generated from the types by `python -m maskwork.launcher.manual`.

`CONFIG` is a YAML file or a preset, and `KEY=VALUE` overrides a dotted key. Every preset runs once it has `data.train`
and `out`. The presets are: {presets}.

A file may nest its keys or write them with dots. Values are read like this, in settings and in a command's arguments:

| Kind | Examples | Notes |
| --- | --- | --- |
| Count | `100000`, `1e5`, `100_000`, `10k`, `2M`, `300B`, `1.7T` | `k` is 1,000, not 1,024. Leading zeros are ignored |
| Duration | `90`, `90s`, `30m`, `1h30m`, `2d`, `04:00:00`, `1-12:00:00` | `90` is seconds, and `30:00` is 30 minutes |
| Path | `runs/a`, `~/runs/a`, `$SCRATCH/a` | A URL is refused where only a local path works |
"""


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def _rows(section: type[Section], prefix: str, names: Sequence[str] = ()) -> Iterator[str]:
    for name in names or section.model_fields:
        field = section.model_fields[name]
        # A family's class may narrow a common key, and say nothing new of it.
        meaning = field.description or getattr(ModelSettings.model_fields.get(name), "description", None)
        parts = list(_parts(field.annotation))
        inner = next((part for part in parts if isinstance(part, type) and issubclass(part, Section)), None)
        listed = get_origin(field.annotation) in (tuple, dict)
        if not inner or listed or name == "objective":
            choices = [f"`{choice}`" for part in parts if get_origin(part) is Literal for choice in get_args(part)]
            default = (
                "required"
                if field.is_required()
                else f"`{json.dumps(to_jsonable_python(field.get_default(call_default_factory=True)))}`"
            )
            yield _row(prefix + name, default, meaning, choices)
        if inner and name not in ("objective", "parts", "valid"):
            yield from _rows(inner, f"{prefix}{name}[]." if listed else f"{prefix}{name}.")


def _row(key: str, default: str, meaning: str | None, choices: list[str]) -> str:
    return (
        f"| `{key}` | {default} | {' '.join((meaning or '').split())}"
        + (f" One of {', '.join(choices)}." if choices else "")
        + " |"
    )


def manual() -> str:
    tables: dict[str, list[str]] = {}
    for row in _rows(Settings, ""):
        key = row.split("`")[1]
        tables.setdefault(f"`{key.partition('.')[0]}`" if "." in key else "The run", []).append(row)
    for family in FAMILIES:
        fields = config_class(family).model_fields
        own = [key for key in fields if key not in ModelSettings.model_fields or key in ("activation", "norm_eps")]
        tables[f"Family `{family}`"] = list(_rows(config_class(family), "model.", own))
    tables |= {
        f"Objective `{name}`": rows
        for name, recipe in OBJECTIVES.items()
        if (rows := list(_rows(recipe.settings, "objective.")))
    }
    sections = (
        "\n".join([f"## {title}\n", "| Key | Default | Meaning |", "| --- | --- | --- |", *rows]) + "\n"
        for title, rows in tables.items()
    )
    return "\n".join([_INTRODUCTION.format(presets=", ".join(f"`{name}`" for name in preset_names())), *sections])


if __name__ == "__main__":
    print(manual(), end="")
