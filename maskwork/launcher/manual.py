"""Prints docs/configuration.md, from the types of the settings."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic_core import to_jsonable_python

from maskwork.config import FAMILIES, ModelSettings, Section, Settings
from maskwork.models.registry import config_class
from maskwork.objectives import OBJECTIVES

_INTRODUCTION = """# Configuration

This page is generated from the types by `python -m maskwork.launcher.manual`.

`CONFIG` is a YAML file or a [preset](presets.md), and `KEY=VALUE` overrides a dotted key. A file may nest its keys or
write them with dots. Values are read like this, in settings and in a command's arguments:

| Kind | Examples | Notes |
| --- | --- | --- |
| Count | `100000`, `1e5`, `100_000`, `10k`, `2M`, `300B`, `1.7T` | `k` is 1,000, not 1,024. Leading zeros are ignored |
| Duration | `90`, `90s`, `30m`, `1h30m`, `2d`, `04:00:00`, `1-12:00:00` | `90` is seconds, and `30:00` is 30 minutes |
| Path | `runs/a`, `~/runs/a`, `$SCRATCH/a` | A URL is refused where only a local path works |
"""
_NARROWED = ("activation", "norm_eps")
"""Keys of every model, to which each family gives a default of its own."""
_KEYS_FOR_A_TABLE = 5
"""Families that share so many keys have a table for them."""


class _Row(NamedTuple):
    key: str
    default: str
    meaning: str
    choices: tuple[str, ...] = ()

    def __str__(self) -> str:
        is_said = all(f"`{choice}`" in self.meaning for choice in self.choices)
        choices = "" if is_said else f" One of {_listed(self.choices)}."
        return f"| `{self.key}` | {self.default} | {self.meaning}{choices} |"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from _parts(argument)


def _choices(parts: list[Any]) -> tuple[str, ...]:
    values = [value for part in parts if get_origin(part) is Literal for value in get_args(part)]
    values += [False, True] if values and bool in parts else []
    return tuple(value if isinstance(value, str) else json.dumps(value) for value in values)


def _rows(section: type[Section], prefix: str, names: Sequence[str] = ()) -> Iterator[_Row]:
    """The rows of a section's keys. A kind of section that it holds twice is spelled out once."""
    spelled_out: dict[type[Section], str] = {}
    for name in names or section.model_fields:
        field, key = section.model_fields[name], prefix + name
        # A family's class may narrow a common key, and say nothing new of it.
        description = field.description or getattr(ModelSettings.model_fields.get(name), "description", None)
        meaning = " ".join((description or "").split())
        value = None if field.is_required() else field.get_default(call_default_factory=True)
        default = "required" if field.is_required() else f"`{json.dumps(to_jsonable_python(value))}`"
        parts = list(_parts(field.annotation))
        inner = next((part for part in parts if isinstance(part, type) and issubclass(part, Section)), None)
        listed = get_origin(field.annotation) in (tuple, dict)
        if not inner or listed or name == "objective":
            yield _Row(key, default, meaning, _choices(parts))
        if not inner or name in ("objective", "parts", "valid"):
            continue
        if inner in spelled_out:
            yield _Row(key, default, f"{meaning} It has the keys of `{spelled_out[inner]}`.".strip())
        else:
            spelled_out[inner] = key
            yield from _rows(inner, f"{key}[]." if listed else f"{key}.")


def _table(title: str, rows: Sequence[_Row], note: str = "") -> str:
    header = ["| Key | Default | Meaning |", "| --- | --- | --- |"]
    return "\n\n".join(filter(None, [f"## {title}", note, "\n".join([*header, *map(str, rows)])])) + "\n"


def _common_tables() -> Iterator[str]:
    tables: dict[str, list[_Row]] = {}
    for row in _rows(Settings, ""):
        section, _, name = row.key.partition(".")
        if not (section == "model" and name in _NARROWED):
            tables.setdefault(f"`{section}`" if name else "The run", []).append(row)
    return (_table(title, rows) for title, rows in tables.items())


def _shared_row(by_family: dict[str, _Row], heading: Sequence[str] = ()) -> _Row:
    """One row for a key that means the same in these families. Its default names them, unless the `heading` does."""
    families: dict[str, list[str]] = {}
    for family, row in by_family.items():
        families.setdefault(row.default, []).append(family)
    defaults = (
        value if names == list(heading) else f"{value} in {', '.join(names)}" for value, names in families.items()
    )
    choices = dict.fromkeys(choice for row in by_family.values() for choice in row.choices)
    return next(iter(by_family.values()))._replace(default="; ".join(defaults), choices=tuple(choices))


def _family_tables() -> Iterator[str]:
    alike: dict[tuple[str, str], dict[str, _Row]] = {}
    for family in FAMILIES:
        section = config_class(family)
        names = [name for name in section.model_fields if name not in ModelSettings.model_fields or name in _NARROWED]
        for row in _rows(section, "model.", names):
            alike.setdefault((row.key, row.meaning), {})[family] = row
    groups: dict[tuple[str, ...], list[dict[str, _Row]]] = {}
    for key in sorted(alike.values(), key=lambda key: len(key) == 1):
        groups.setdefault(tuple(key), []).append(key)
    apart = {names: keys for names, keys in groups.items() if len(names) == 1 or len(keys) >= _KEYS_FOR_A_TABLE}
    yield _table("Keys of several families", [_shared_row(key) for key in alike.values() if tuple(key) not in apart])
    for families, keys in apart.items():
        title = f"Family {_listed(families)}" if len(families) == 1 else f"Families {_listed(families)}"
        yield _table(title, [_shared_row(key, families) for key in keys])


def _objective_tables() -> Iterator[str]:
    """An objective that has several rows of an earlier one names those keys, in place of the rows."""
    earlier: dict[str, list[_Row]] = {}
    for name, recipe in OBJECTIVES.items():
        rows, note = list(_rows(recipe.settings, "objective.")), ""
        shared = {other: [row for row in rows if row in theirs] for other, theirs in earlier.items()}
        nearest = max(shared, key=lambda other: len(shared[other]), default="")
        if len(shared.get(nearest, ())) > 1:
            rows = [row for row in rows if row not in shared[nearest]]
            note = f"It shares these keys with `{nearest}`: {_listed(row.key for row in shared[nearest])}."
        earlier[name] = rows
        if rows or note:
            yield _table(f"Objective `{name}`", rows, note)


def manual() -> str:
    return "\n".join([_INTRODUCTION, *_common_tables(), *_family_tables(), *_objective_tables()])


if __name__ == "__main__":
    print(manual(), end="")
