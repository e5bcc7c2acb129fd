"""What the user wrote: a command's settings, read and validated as far as that is possible before its run is opened.

Nothing here imports torch, so a mistake is named at once.
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from maskwork.config import (
    CheckpointConfig,
    Section,
    Settings,
    StorageConfig,
    dotted,
    named_family,
    train_settings,
    validate,
)
from maskwork.config.loading import Command, Override, load_command
from maskwork.config.urls import forget_secrets
from maskwork.config.values import expand_path
from maskwork.runs.run import check_out
from maskwork.runs.upgrade import upgraded_file


def read_command(source: str | Path | Mapping[str, Any], overrides: Sequence[Override], trains: bool = True) -> Command:
    """From a preset, a mapping or a file, which may be the config.yaml of a run of any release.

    In its place may stand the first KEY=VALUE, for a command that gives all its settings so.
    """
    forget_secrets()
    # Path.is_file would raise on a setting that is too long for a file's name.
    if isinstance(source, str) and re.match(r"[a-z_.]+=", source) and not os.path.isfile(source):  # noqa: PTH113
        source, overrides = {}, [source, *overrides]
    command = load_command(source, overrides, upgraded_file)
    if trains and not isinstance(source, Mapping) and "out" not in command.arguments:
        check_out(Path(expand_path(source)), command.values.get("out"))
    return command


class Places(NamedTuple):
    """The settings that say where a run lies and what it starts from. They are needed before the rest is resolved."""

    out: Path
    checkpoint: CheckpointConfig
    storage: StorageConfig
    branch_from: str | None
    init_from: str | None
    family: str | None
    """The one that the user has named, if any. Only that code may be imported."""


class _Out(Section):
    out: Path


def places_in(values: Mapping[str, Any]) -> Places:
    data, init_from = values.get("data"), dotted(values).get("model.init_from")
    storage = data.get("storage") if isinstance(data, dict) else None
    return Places(
        out=validate(_Out, {"out": values["out"]} if "out" in values else {}).out,
        checkpoint=validate(CheckpointConfig, values.get("checkpoint") or {}, "checkpoint"),
        storage=validate(StorageConfig, storage or {}, "data.storage"),
        branch_from=train_settings(values).branch_from,
        init_from=str(init_from) if init_from else None,
        family=named_family(values),
    )


def check_written(values: Mapping[str, Any]) -> Places:
    """Refuse an unknown key or a bad value. With `model.init_from`, that waits for the model to fill in its keys."""
    if not dotted(values).get("model.init_from"):
        validate(Settings, values)
    return places_in(values)
