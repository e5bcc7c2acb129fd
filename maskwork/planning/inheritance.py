"""The defaults that follow the model that a run starts from, or the run's own length and rows."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from maskwork.checkpoint.importing import ImportedWeights
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.training_record import TrainingRecord
from maskwork.config import Settings, dotted
from maskwork.config.loading import extended
from maskwork.config.phases import Phase, applied, merged_objective
from maskwork.config.run import kept_values
from maskwork.models.registry import get_model_spec
from maskwork.objectives.registry import parts_of

logger = logging.getLogger(__name__)

_LONGEST_DEFAULT_ROW = 2048
"""A published model's limit is mostly that of a short last phase, and rows of 100,000 tokens would fit no device."""

# By optimizer, the peak rate for trained weights at a full batch. Adafactor's and its like are relative to the weights.
_RATES = {"adamw": 1e-4, "muon": 1e-4, "adamw_scaled": 1e-3, "adafactor": 1e-3, "adagrad": 2e-2, "sgd": 1e-2}
_FULL_BATCH = 65_536
"""Below so many tokens in a step, gradients are mostly noise, and the rate falls as the root of the batch."""
_BASE_WIDTH = 768
"""Adam and Muon move every weight by about the rate, so a layer's output moves in proportion to its width."""
_LONGEST_WARMUP = 1000

# Of these sections, the keys that are the user's to give. The others follow from the model and the examples.
_CHOSEN = {
    "model": ("dropout", "memory", "negatives", "base_model", "trained_length"),
    "data": ("seq_len",),
    "task": ("prompt", "max_length", "score_units", "max_question", "max_answer", "max_target", "valid_limit"),
}


def as_begun(values: dict[str, Any], run: SavedModel) -> dict[str, Any]:
    """A command's keys, and for those that it leaves out, the values of the run whose own checkpoint this is."""
    assert run.run_config
    stored = kept_values(run.run_config)
    for section, keys in _CHOSEN.items():
        if section != "task" or values.get("task") is not None:
            values = _with_defaults(values, section, {key: (stored[section] or {}).get(key) for key in keys})
    if "task.epochs" in dotted(values):
        del stored["train"]["steps"]
    kept = {name: stored[name] for name in ("seed", "batch", "optimizer", "train", "checkpoint", "monitoring")}
    values = extended(kept, values)
    return values if run.run_config.task else _with_objective(values, run.run_config)


def inherited(values: dict[str, Any], start: SavedModel) -> dict[str, Any]:
    """A command's keys, and for those that it leaves out, what the model brings."""
    record, model = start.training, start.config
    brought = {"dropout": model.dropout, "base_model": record.base_model}
    values = _with_defaults(
        values, "model", brought | {"trained_length": None if model.positions else start.longest_row}
    )
    if values.get("task") is not None:
        return values
    values = _with_defaults(values, "data", {"seq_len": _default_row(start)})
    if (values["model"].get("family") or model.family) != model.family:
        return values
    same_rows = isinstance(values["data"], dict) and values["data"]["seq_len"] == record.seq_len
    values = _with_defaults(values, "model", {"memory": record.memory if same_rows else None})
    return _with_objective(_with_defaults(values, "model", {"negatives": record.negatives}), record)


def _default_row(start: SavedModel) -> int:
    return start.training.seq_len or min(start.longest_row, _LONGEST_DEFAULT_ROW)


def _with_defaults(values: dict[str, Any], section: str, defaults: dict[str, Any]) -> dict[str, Any]:
    given = values.get(section) or {}
    if not isinstance(given, dict):  # Validation will name it.
        return values
    unset = {key: value for key, value in defaults.items() if value is not None and given.get(key) is None}
    return values | {section: given | unset}


def _with_objective(values: dict[str, Any], source: Settings | TrainingRecord) -> dict[str, Any]:
    """A stored file never decides what code is imported, so an objective of the user's own must be named again."""
    own, given = source.objective, values.get("objective") or {}
    if own is None or not isinstance(given, dict) or any(":" in str(part.name) for part in parts_of([own])):
        return values
    return values | {"objective": merged_objective(own.model_dump(mode="json"), given)}


def gentle_rates(settings: Settings) -> dict[str, float]:
    """The defaults of `optimizer.lr` and `optimizer.warmup` for trained weights."""
    name = settings.optimizer.name or get_model_spec(settings.model.family).optimizer
    tokens = settings.batch.global_size * settings.data.seq_len
    by_width = min(10, _BASE_WIDTH / settings.model.width) if name in ("adamw", "muon") else 1
    rate = _RATES[name] * by_width * math.sqrt(min(1, tokens / _FULL_BATCH))
    return {"lr": float(f"{rate:.2g}"), "warmup": min(_LONGEST_WARMUP, _steps(settings) // 10)}


def with_warmup_that_ends(settings: Settings) -> Settings:
    """From random weights, a run that would end within the default warm-up takes a tenth of its steps instead."""
    if "warmup" in settings.optimizer.model_fields_set:
        return settings
    steps = _steps(settings)
    return (
        settings.changed(optimizer={"warmup": float(steps // 10)}) if steps <= settings.optimizer.warmup else settings
    )


def _steps(settings: Settings) -> int:
    """The run's length, as far as its first phase shows."""
    tokens = settings.train.tokens
    return tokens // (settings.batch.global_size * settings.data.seq_len) if tokens else settings.train.steps


def with_gentle_rates(settings: Settings) -> Settings:
    given = settings.optimizer.model_fields_set
    return settings.changed(
        optimizer={key: float(rate) for key, rate in gentle_rates(settings).items() if key not in given}
    )


def with_original_length(
    settings: Settings, start: SavedModel | None, stored: Sequence[Phase[Settings]], step: int
) -> Settings:
    """Fill in `rope_scaling.original_length` of each phase as it is written.

    It is that of an earlier scaling, or else the longest row so far. A run that resumes after `step` has `stored`.
    """
    earlier = [*(phase.config.model for phase in stored), *([start.config] if start else [])]
    length = next((model.rope_scaling.original_length for model in earlier if model.rope_scaling), 0)
    longest = max([settings.model.trained_length or 0, *(p.config.data.seq_len for p in stored if p.start < step)])
    if scaling := settings.model.rope_scaling:
        length = scaling.original_length or length or longest or settings.data.seq_len
        settings = settings.changed(model={"rope_scaling": {"original_length": length}})
    longest, phases = max(longest, settings.data.seq_len), []
    for index, phase in enumerate(settings.phases):
        if isinstance(written := phase.model.get("rope_scaling"), dict):
            length = written.get("original_length") or length or longest
            model = phase.model | {"rope_scaling": written | {"original_length": length}}
            phase = phase.model_copy(update={"model": model})
        rows = {"data": {"seq_len": phase.data["seq_len"]}} if "seq_len" in phase.data else {}
        longest = max(longest, applied(settings, rows, f"phases.{index}").data.seq_len)
        phases.append(phase)
    return settings.changed(phases=tuple(phases))


def log_inheritance(config: Settings, start: SavedModel) -> None:
    """Say which of a new run's settings are the model's own, and which are the defaults for trained weights."""
    record, model = start.training, start.config
    brought: dict[str, object] = {"model.dropout": model.dropout, "task.max_length": start.longest_row}
    brought |= dotted(model.model_dump(include={"rope_base", "rope_scaling"}), "model.")
    if not config.task:
        brought |= {"data.seq_len": start.row_length, "model.memory": record.memory}
        brought |= {"objective.name": record.objective and record.objective.name}
    values = dotted(config.model_dump(mode="json"))
    if taken := [f"{key}={value}" for key, value in brought.items() if value is not None and values.get(key) == value]:
        logger.info("As in %s: %s.", start.name, ", ".join(taken))
    rates = start.weights.dropouts if isinstance(start.weights, ImportedWeights) else {}
    if len(set(rates.values())) > 1 and config.model.dropout == model.dropout:
        listed = ", ".join(f"{key}={rate}" for key, rate in rates.items())
        logger.info("%s has %s. One rate serves all sites here, and that is the lowest of them.", start.name, listed)
    if config.task:
        return
    if config.data.seq_len == _default_row(start) < start.row_length:
        logger.info(f"Rows have {config.data.seq_len:,} tokens. It takes up to data.seq_len={start.row_length}.")
    gentle = gentle_rates(config).items()
    if chosen := [f"optimizer.{key}={rate:g}" for key, rate in gentle if getattr(config.optimizer, key) == rate]:
        logger.info("For trained weights, and this batch and length: %s.", ", ".join(chosen))
