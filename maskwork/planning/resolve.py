"""From what a user wrote to the `Config` of a run.

It takes two steps, because the model's vocabulary comes from the data, and preparing the data needs the settings:
`resolve_settings` checks everything and fills in the defaults, and `with_vocabulary` then gives the `Config`.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from maskwork.checkpoint.saved_model import SavedModel, open_start
from maskwork.config import (
    Config,
    ModelSettings,
    ObjectiveConfig,
    OptimizerConfig,
    Section,
    Settings,
    SourceConfig,
    train_settings,
    validate,
)
from maskwork.config.loading import extended
from maskwork.config.model import RUN_CHOICES
from maskwork.config.phases import Phase, in_steps, phases_of, with_phases
from maskwork.config.training import CheckpointConfig
from maskwork.data_pipeline.corpus import Corpus, is_prepared
from maskwork.data_pipeline.tokenizer.additions import size_without_additions
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.io.storage import is_url
from maskwork.models.registry import check_keys, get_model_spec, resolve_model, with_family_defaults
from maskwork.objectives import resolve_objective
from maskwork.objectives.estimates import expected_choices
from maskwork.planning.inheritance import (
    as_begun,
    inherited,
    with_gentle_rates,
    with_original_length,
    with_warmup_that_ends,
)
from maskwork.planning.limits import check_limits
from maskwork.runs.directory import CheckpointDir


class Resumed(NamedTuple):
    """The phases that a run has stored, and the step that it goes on after."""

    phases: Sequence[Phase[Settings]]
    step: int


def resolve_settings(
    values: dict[str, Any],
    start: SavedModel | None = None,
    resumed: Resumed | None = None,
    collective: Collective | None = None,
) -> tuple[Settings, SavedModel | None]:
    """The settings as far as they do not depend on the data, and the model that the run starts from."""
    wanted = values["model"] if isinstance(values.get("model"), dict) else {}
    if wanted.get("init_from") or start:
        out = validate(_Out, {"out": values["out"]} if "out" in values else {}).out
        run = run_with_weights(out, train_settings(values).branch_from)
        start = start or open_start(str(wanted["init_from"]), run, wanted.get("family"), remote_of(values), collective)
        resumes = start.is_of_run(run)
        if not resumed:  # Its `values` have all of the run's.
            values = as_begun(values, start) if resumes else inherited(values, start)
        values = values | {"model": _model_starting_from(start, values["model"], resumes, not values.get("task"))}
    settings = validate(Settings, values)
    check_limits(settings)
    if start and not settings.task:
        settings = with_gentle_rates(settings)
    elif not start:
        settings = with_warmup_that_ends(settings)
    settings = with_original_length(settings, start, *(resumed or ((), 0)))
    settings = in_steps(_with_objectives(settings), *(resumed or ((), 0)))
    for phase in phases_of(settings):
        check_limits(phase.config)
    if start and settings.model.positions and not settings.task:
        positions = max(settings.model.positions, longest_row(settings))  # Pretraining extends the table.
        settings = settings.changed(model={"positions": positions})
    return with_defaults(settings), start


def remote_of(values: dict[str, Any]) -> str | None:
    """`checkpoint.remote` of settings that are not yet validated."""
    return validate(CheckpointConfig, values.get("checkpoint") or {}, "checkpoint").remote


def run_with_weights(out: Path, branch_from: str | None) -> Path | str:
    """The run whose checkpoints this one goes on from: itself, unless it is a branch that has not saved yet."""
    if not branch_from or CheckpointDir(out).steps():
        return out
    if is_url(branch_from):
        return branch_from
    origin = Path(branch_from).absolute()
    return origin if CheckpointDir(origin).steps() else origin.parent.parent


def longest_row(settings: Settings) -> int:
    return max(phase.config.data.seq_len for phase in phases_of(settings))


class _Out(Section):
    """The one setting that is needed before the others can be checked."""

    out: Path


def with_defaults(settings: Settings) -> Settings:
    """Fill in the defaults that depend on the family or the objective, in every phase."""
    # A table of positions serves the longest rows. Other sizes follow the first, whatever phases are added later.
    positions = with_family_defaults(settings.model, longest_row(settings)).positions
    settings = _with_objectives(settings).changed(
        model=with_family_defaults(settings.model.changed(positions=positions), settings.data.seq_len),
        optimizer={"name": settings.optimizer.name or get_model_spec(settings.model.family).optimizer},
    )
    phases = phases_of(settings)
    for phase in phases[1:]:
        check_keys(phase.config.model)
    return with_phases([Phase(phase.start, _with_objectives(phase.config)) for phase in phases])


def _with_objectives(settings: Settings) -> Settings:
    """The settings with the first phase's objectives spelled out."""
    family = settings.model.family

    def resolved(objective: ObjectiveConfig | None) -> ObjectiveConfig | None:
        return objective and resolve_objective(family, get_model_spec(family).rows, objective)

    def of_source(source: SourceConfig) -> SourceConfig:
        return source.changed(objective=resolved(source.objective))

    valid = {name: of_source(source) for name, source in settings.data.valid.items()}
    data = settings.data.model_copy(update={"train": tuple(map(of_source, settings.data.train)), "valid": valid})
    return settings.changed(objective=resolved(settings.objective), data=data)


def _model_starting_from(start: SavedModel, wanted: dict[str, Any], resumes: bool, pretrains: bool) -> dict[str, Any]:
    """The keys of `model`: the saved model's shape, and the user's free choices."""
    stored = start.config
    asked = validate(ModelSettings, wanted | {"family": wanted.get("family") or stored.family}, "model")
    check_keys(asked)
    shape = stored.model_dump(exclude=set(RUN_CHOICES))
    if resumes and asked.family == stored.family:
        assert start.run_config
        shape["causal"] = start.run_config.model.causal  # As the run began, whatever its objectives have made of it.
        # The run folder compares these with what it holds.
        return extended(shape, {key: value for key, value in wanted.items() if value is not None}, "model")
    if asked.family != stored.family:
        changes = get_model_spec(asked.family).convert(stored)
        if changes is None:
            raise UserError(f"{start.name} is a {stored.family} model, but model.family is {asked.family}.")
        shape |= {"family": asked.family, **changes}
    free = {*RUN_CHOICES, "init_std"}  # That of any new head.
    free |= {key for key in ("rope_base", "rope_scaling", "pooling", "causal") if wanted.get(key) is not None}
    if not stored.next_sentence:
        shape["next_sentence"] = None  # An objective may add that head.
        free.add("next_sentence")
    if not stored.vocab_size:
        free.add("vocab_size")  # A published ELMo has no softmax yet.
    if pretrains and not stored.rows.predicts_words and (asked.vocab_size or 0) > stored.vocab_size:
        free.add("vocab_size")  # A run's config.yaml counts the tokens that it added. The job checks the number.
    if stored.positions and (asked.positions or 0) > stored.positions:
        free.add("positions")
    for key, value in asked.model_dump(include=set(wanted) - free, exclude_none=True).items():
        if value != (own := shape[key] if shape[key] is not None else getattr(stored, key)):
            raise UserError(
                f"model.{key} is {value}, but {start.name} has {own}. The model that a run starts from decides its "
                f"shape: leave out model.{key}."
            )
    return extended(shape, {key: wanted[key] for key in free if key in wanted}, "model")


def with_vocabulary(settings: Settings, bundle: TokenizerBundle) -> Config:
    """The `Config` of a run that reads its data with this tokenizer."""
    if get_model_spec(settings.model.family).rows.predicts_words:
        return with_vocab_size(settings, len(bundle.words))
    wanted, needed = settings.model.vocab_size, bundle.vocabulary.size
    if wanted and wanted < size_without_additions(bundle):
        raise UserError(
            f"model.vocab_size is {wanted}, but the tokenizer has {needed} entries. Set model.vocab_size=null."
        )
    return with_vocab_size(settings, max(wanted or 0, needed))


def with_expected_vocabulary(settings: Settings) -> Config:
    """The `Config` that a run will probably have, for planning before its data is prepared."""
    path, size = settings.data.train[0].path, settings.model.vocab_size
    if size is None and "://" not in path and is_prepared(path):
        size = Corpus(path).manifest.vocab_size
    return with_vocab_size(settings, size or settings.data.vocab_size)


def with_vocab_size(settings: Settings, vocab_size: int) -> Config:
    """The `Config` of a model with this many rows of embedding, and the heads that its objectives need."""
    model = resolve_model(settings.model.changed(vocab_size=vocab_size), settings.data.seq_len)
    optimizer = OptimizerConfig(**settings.optimizer.model_dump(exclude_unset=True))
    config = Config(**dict(settings) | {"model": model, "optimizer": optimizer})
    if "next_sentence" not in get_model_spec(model.family).settings:
        return config
    if config.task:
        return config.changed(model={"next_sentence": False})
    choices = [choice for phase in phases_of(config) for choice in expected_choices(phase.config)]
    needed = any(choice.objective.next_sentence for choice in choices)
    if needed and settings.model.next_sentence is False:
        raise UserError("The objective predicts the next sentence, but model.next_sentence is false.")
    return config.changed(model={"next_sentence": needed or model.next_sentence})
