"""What earlier releases stored, as this one would store it. Settings, manifests and histories pass here when read.

`Section` refuses unknown keys, so a key may be removed from `config/` only once it is dropped here. These functions
take and give plain JSON values, and change nothing in place.
"""

import re
from typing import Any

from maskwork.config.urls import is_url, map_strings, redact_url, without_secrets

Values = dict[str, Any]

_SECTIONS_OF_EVERY_RUN = {"seed", "parallel", "checkpoint", "monitoring"}
_REMOVED_KEYS = {"batch": {"recut"}}
_RENAMED_PRESETS = {"bert-tiny-phased": "bert-tiny", "unilm-tiny-phased": "unilm-tiny"}
_FLAT_MODEL_DEFAULTS: Values = {
    **dict.fromkeys(("head_size", "kv_heads", "memory", "clamp_distance", "decoder_layers", "padding_id", "positions")),
    **dict.fromkeys(("segments", "next_sentence", "rope_base", "local_rope_base", "rope_scaling", "window")),
    **dict.fromkeys(("global_layers", "pooling", "causal")),
    "init_std": 0.02,
    "version": "1.0",
    "buckets": 32,
    "max_distance": 128,
    "multilingual": False,
    "qk_norm": False,
    "qkv_bias": False,
    "tied": True,
    "cell_clip": 3.0,
    "projection_clip": 3.0,
    "skip_connections": True,
    "negatives": 8192,
    "characters": {
        "size": 16,
        "per_word": 50,
        "filters": [[1, 32], [2, 32], [3, 64], [4, 128], [5, 256], [6, 512], [7, 1024]],
        "highways": 2,
    },
}
"""One `model` section once had the keys of all families. Those of other families than the run's had these values."""


def is_stored(values: object) -> bool:
    """Whether a job wrote these settings. A run records every section, as hardly a user does."""
    return isinstance(values, dict) and values.keys() >= _SECTIONS_OF_EVERY_RUN


def upgraded_file(values: Values) -> Values:
    """The content of a settings file that a user names. It may be a run's config.yaml, or a copy of one."""
    return upgraded_settings(values) if is_stored(values) else values


def upgraded_settings(stored: Values) -> Values:
    """A run's settings, from its config.yaml or from a manifest."""
    values = stored | {
        name: {key: value for key, value in stored[name].items() if key not in removed}
        for name, removed in _REMOVED_KEYS.items()
        if isinstance(stored.get(name), dict)
    }
    if isinstance(model := stored.get("model"), dict) and model.keys() >= {"cell_clip", "buckets"}:
        values["model"] = {
            key: value for key, value in model.items() if (key, value) not in _FLAT_MODEL_DEFAULTS.items()
        }
    return values


def upgraded_manifest(stored: Values) -> Values:
    """A checkpoint's manifest."""
    settings, digests = upgraded_settings(stored["config"]), dict(stored.get("digests", {}))
    values = stored | {"config": settings, "digests": digests}
    if stored["format_version"] < 2:
        values["index"] = _index_of_boxes(stored["files"])
    if stored["format_version"] < 3:  # The data's blocks were shuffled and held out, and not its documents.
        values["progress"] = stored["progress"] | {"held_out_by_position": True}
        values["positions_in_blocks"] = not settings.get("task")
    if name := settings["model"]["init_from"]:
        digests.setdefault("start", digest_of_name(name))
    if preset := _RENAMED_PRESETS.get(digests.get("preset", "")):
        digests["preset"] = preset
    # Where a run has not recorded its preset, the shape stands for it. But these two now have another shape.
    if (model := stored["config"]["model"]).get("family") in ("bert", "unilm") and model.get("init_std") == 0.08:
        digests.setdefault("preset", f"{model['family']}-tiny")
    return values


def digest_of_name(model: str) -> str:
    """It stands for the hash of the model that a run began from, where release 0.1.0 stored only the model's name."""
    return f"name:{redact_url(model)}"


def _index_of_boxes(files: list[Values]) -> Values:
    """Format 1 lists each file's boxes. Each becomes a `Stripe` of one piece."""
    index: Values = {}
    for number, file in enumerate(files):
        for name, boxes in file["boxes"].items():
            index.setdefault(name, []).extend(
                [column, columns, row * columns, (row + rows) * columns, rows * columns, number]
                for row, rows, column, columns in boxes
                if rows and columns
            )
    return index


def manifest_without_secrets(stored: Values) -> Values:
    """Release 0.1.0 stored the secrets of URLs. All else stays as it is, because the result is written back."""
    if (config := without_secrets(stored["config"])) == stored["config"]:
        return stored
    return stored | {"config": config, "places": map_strings(redact_url, stored.get("places", {}))}


def upgraded_line(stored: Values) -> Values:
    """A line of the history. Release 0.1.0 could name a source with a part of its URL's password, or with its query."""

    def public(name: str) -> str:
        if is_url(name):
            return redact_url(name)
        if not re.search(r"[?&][\w-]+=", name):
            return name
        return name.partition("?")[0] if "?" in name else "train"  # It was cut at a slash within the query.

    named = {key: stored[key] for key in ("source_loss", "valid_loss_by_set") if isinstance(stored.get(key), dict)}
    return stored | {key: {public(name): loss for name, loss in losses.items()} for key, losses in named.items()}
