"""How the settings that a run stored differ from those of a command that wants to go on with it."""

import json
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from maskwork.config import Settings, dotted
from maskwork.config.model import ORIGIN_KEYS
from maskwork.io.storage import redact_url

# The keys that decide what a run computes. Of those, files count by their content, and a run keeps its own `rewarm`.
_DECIDING = (
    *("seed", "model.*", "objective.*", "optimizer.*", "batch.global_size"),
    *("data.train*", "data.seq_len", "data.temperature", "data.size_cap", "data.vocab_size"),
    *("task.prefix", "task.max_question", "task.overlap", "task.max_target", "task.mask_rate"),
    *("task.score_units", "task.prompt"),
)
_PLACES = (*(f"model.{key}" for key in ORIGIN_KEYS), "optimizer.rewarm*", "data.train*.path")


class Change(NamedTuple):
    """One key's value as the run stored it and as it is now, both as JSON has them."""

    old: Any
    new: Any


def changed_settings(before: Settings, now: Settings) -> dict[str, Change]:
    """Every dotted key that differs between two phases, which both have today's defaults.

    Sources are compared key by key, as `data.train[0].weight`; if their number differs, `data.train` lists their paths.
    """
    by_source = len(before.data.train) == len(now.data.train)
    old, new = _by_key(before, by_source), _by_key(now, by_source)
    return {key: Change(old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def decides_the_run(key: str) -> bool:
    """Whether a run that goes on with another value of this key would be another run."""
    return any(fnmatchcase(key, each) for each in _DECIDING) and not any(fnmatchcase(key, each) for each in _PLACES)


def describe_changes(changes: Mapping[str, Change]) -> str:
    """A line for each key."""

    def shown(value: Any) -> str:
        return "unset" if value is None else json.dumps(value, ensure_ascii=False)

    return "\n".join(f"  {key} was {shown(old)}, now {shown(new)}" for key, (old, new) in changes.items())


def _by_key(settings: Settings, by_source: bool) -> dict[str, Any]:
    values = settings.model_dump(mode="json")
    sources = [source | {"path": redact_url(source["path"])} for source in values["data"].pop("train")]
    if by_source:
        values["data"] |= {f"train[{index}]": source for index, source in enumerate(sources)}
    else:
        values["data"]["train"] = [source["path"] for source in sources]
    return dotted(values)
