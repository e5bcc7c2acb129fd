"""The defaults that follow the family, the model that a run starts from, or the run's own length and rows."""

import logging
import math
from collections.abc import Sequence
from typing import Any

from maskwork.config import Config, Key, ObjectiveConfig, OptimizerConfig, Settings, SourceConfig, dotted
from maskwork.config.loading import extended
from maskwork.config.phases import Phase, merged_objective
from maskwork.config.run import kept_values, properties_of
from maskwork.models.registry import get_model_spec, resolve_model, starting_from
from maskwork.objectives.registry import parts_of, resolve_objective
from maskwork.planning.facts import InitialModel, StoredRun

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

# Of these sections, the keys that a resumed task keeps. The others follow from the model and the examples again.
_CHOSEN = {
    "data": ("seq_len",),
    "task": ("prompt", "max_length", "score_units", "max_question", "max_answer", "max_target", "valid_limit"),
}


Values = dict[str, Any]


def with_family_choices(settings: Settings) -> Settings:
    """One phase's settings with the family's optimizer and objective where it names none, and objectives in full."""
    family = settings.model.family
    spec = get_model_spec(family)

    def resolved(objective: ObjectiveConfig | None) -> ObjectiveConfig | None:
        return objective and resolve_objective(family, spec.rows, objective)

    def of_source(source: SourceConfig) -> SourceConfig:
        return source.changed(objective=resolved(source.objective))

    valid = {name: of_source(source) for name, source in settings.data.valid.items()}
    data = settings.data.model_copy(update={"train": tuple(map(of_source, settings.data.train)), "valid": valid})
    optimizer = {"name": settings.optimizer.name or spec.optimizer}
    return settings.changed(objective=resolved(settings.objective), data=data, optimizer=optimizer)


def with_defaults(
    phases: Sequence[Phase[Settings]], initial: InitialModel | None = None, stored: StoredRun | None = None
) -> list[Phase[Config]]:
    """The phases with all the defaults that follow the family, the objective, or the rows that came before.

    A table of positions serves the longest rows. Other sizes follow the first, whatever phases are added later.
    """
    first, past = phases[0].config, stored.phases if stored else ()
    earlier = [*(phase.config.model for phase in past), *([initial.config] if initial else [])]
    trained = [phase.config.data.seq_len for phase in past if stored and phase.start < stored.step]
    longest_before = max([first.model.trained_length or 0, *trained])
    longest_row, filled = max(phase.config.data.seq_len for phase in phases), []
    for phase in phases:
        model = resolve_model(
            phase.config.model,
            first.data.seq_len,
            longest_row=longest_row,
            longest_before=longest_before,
            earlier=earlier,
            grows=bool(initial) and not first.task,
        )
        settings = with_family_choices(phase.config)
        optimizer = OptimizerConfig(**settings.optimizer.model_dump(exclude_unset=True))
        filled.append(Phase(phase.start, Config(**dict(settings) | {"model": model, "optimizer": optimizer})))
        earlier, longest_before = [model, *earlier], max(longest_before, settings.data.seq_len)
    return filled


def with_default_rates(settings: Settings, initial: InitialModel | None) -> Settings:
    """Pretraining from trained weights is gentle. From random ones, a short run's warm-up ends within the run."""
    if initial:
        rates = {} if settings.task else _gentle_rates(settings)
    else:
        rates = {"warmup": _steps(settings) // 10} if _steps(settings) <= settings.optimizer.warmup else {}
    given = settings.optimizer.model_fields_set
    return settings.changed(optimizer={key: float(rate) for key, rate in rates.items() if key not in given})


def _gentle_rates(settings: Settings) -> dict[str, float]:
    """The defaults of `optimizer.lr` and `optimizer.warmup` for trained weights."""
    name = settings.optimizer.name or get_model_spec(settings.model.family).optimizer
    tokens = settings.batch.global_size * settings.data.seq_len
    by_width = min(10, _BASE_WIDTH / settings.model.width) if name in ("adamw", "muon") else 1
    rate = _RATES[name] * by_width * math.sqrt(min(1, tokens / _FULL_BATCH))
    return {"lr": float(f"{rate:.2g}"), "warmup": min(_LONGEST_WARMUP, _steps(settings) // 10)}


def _steps(settings: Settings) -> int:
    """The run's length, as far as its first phase shows."""
    tokens = settings.train.tokens
    return tokens // (settings.batch.global_size * settings.data.seq_len) if tokens else settings.train.steps


def with_kept_values(values: Values, initial: InitialModel | None) -> Values:
    """A command's keys. If its model is the run's own checkpoint, those that it leaves out keep the run's values."""
    if not (initial and (run := initial.resumed)):
        return values
    stored = kept_values(run)
    chosen = initial.config.run_choices() - {"init_from", "word_vectors", "head", "labels"}
    for section, keys in (("model", chosen), *_CHOSEN.items()):
        if section != "task" or values.get("task") is not None:
            values = _filled(values, section, {key: (stored[section] or {}).get(key) for key in keys})
    if "task.epochs" in dotted(values):
        del stored["train"]["steps"]
    kept = {name: stored[name] for name in ("seed", "batch", "optimizer", "train", "checkpoint", "monitoring")}
    return _with_objective(
        extended(kept, values), None if run.task and not run.objective.is_contrastive else run.objective
    )


def with_initial_model(values: Values, initial: InitialModel, is_new_run: bool) -> Values:
    """A command's keys with the model's shape. A new run also takes from the model what the command leaves out."""
    if is_new_run:
        values = _inherited(values, initial)
    wanted, pretrains = values["model"], not values.get("task")
    # Under another tokenizer, the vocabulary may be smaller too. Its size is checked once that has been read.
    may_differ = pretrains and (dotted(values).get("data.tokenizer") or not is_new_run)
    size = {"vocab_size": wanted["vocab_size"]} if may_differ and wanted.get("vocab_size") else {}
    others = {key: value for key, value in wanted.items() if key not in size}
    return values | {"model": _model_starting_from(initial, others, pretrains) | size}


def _inherited(values: Values, initial: InitialModel) -> Values:
    model = initial.config
    trained_length = None if model.max_positions else initial.longest_row
    brought = {"dropout": model.dropout, "base_model": initial.base_model, "trained_length": trained_length}
    values = _filled(values, "model", brought)
    if values.get("task") is not None:
        return values
    values = _filled(values, "data", {"seq_len": _default_row(initial)})
    if (values["model"].get("family") or model.family) != model.family:
        return values
    same_rows = isinstance(values["data"], dict) and values["data"]["seq_len"] == initial.seq_len
    values = _filled(values, "model", {"memory": initial.memory if same_rows else None, "negatives": initial.negatives})
    return _with_objective(values, initial.objective)


def _default_row(initial: InitialModel) -> int:
    return initial.seq_len or min(initial.longest_row, _LONGEST_DEFAULT_ROW)


def _filled(values: Values, section: str, defaults: Values) -> Values:
    given = values.get(section) or {}
    if not isinstance(given, dict):  # Validation will name it.
        return values
    unset = {key: value for key, value in defaults.items() if value is not None and given.get(key) is None}
    return values | {section: given | unset}


def _with_objective(values: Values, own: ObjectiveConfig | None) -> Values:
    """A stored file never decides what code is imported, so an objective of the user's own must be named again."""
    given = values.get("objective") or {}
    if own is None or not isinstance(given, dict) or any(":" in str(part.name) for part in parts_of([own])):
        return values
    return values | {"objective": merged_objective(own.model_dump(mode="json"), given)}


def _model_starting_from(initial: InitialModel, wanted: Values, pretrains: bool) -> Values:
    run = initial.resumed
    if not run or (wanted.get("family") or run.model.family) != run.model.family:
        return starting_from(initial.config, wanted, initial.name, pretrains)
    # The shape is as the run began, whatever its objectives have made of it. `amendment.py` compares what is given.
    shape = resolve_model(run.model, run.data.seq_len).shape()
    return extended(shape, {key: value for key, value in wanted.items() if value is not None}, "model")


def log_inheritance(config: Settings, initial: InitialModel) -> None:
    """Say which of a new run's settings are the model's own, and which are the defaults for trained weights."""
    model, row_length = initial.config, initial.seq_len or initial.longest_row
    of_model = dotted(model.model_dump(), "model.")
    brought = {key: value for key, value in of_model.items() if Key.PHASE in properties_of(key, type(model))}
    brought["task.max_length"] = initial.longest_row
    if not config.task:
        brought |= {"data.seq_len": row_length, "model.memory": initial.memory}
        brought |= {"objective.name": initial.objective and initial.objective.name}
    values = dotted(config.model_dump(mode="json"))
    if taken := [f"{key}={value}" for key, value in brought.items() if value is not None and values.get(key) == value]:
        logger.info("As in %s: %s.", initial.name, ", ".join(taken))
    if len(set(initial.dropouts.values())) > 1 and config.model.dropout == model.dropout:
        listed = ", ".join(f"{key}={rate}" for key, rate in initial.dropouts.items())
        logger.info("%s has %s. One rate serves all sites here, and that is the lowest of them.", initial.name, listed)
    if config.task:
        return
    if config.data.seq_len == _default_row(initial) < row_length:
        logger.info(f"Rows have {config.data.seq_len:,} tokens. It takes up to data.seq_len={row_length}.")
    gentle = _gentle_rates(config).items()
    if chosen := [f"optimizer.{key}={rate:g}" for key, rate in gentle if getattr(config.optimizer, key) == rate]:
        logger.info("For trained weights, and this batch and length: %s.", ", ".join(chosen))
