"""From what a user wrote to the `Config` of a run.

It takes two steps, because the model's vocabulary comes from the data, and preparing the data needs the settings:
`resolve_settings` checks everything and fills in the defaults, and `with_vocabulary` then gives the `Config`.
"""

from pathlib import Path
from typing import Any

from maskwork.checkpoint.saved_model import SavedModel, open_start
from maskwork.config import Config, ModelSettings, ObjectiveConfig, OptimizerConfig, Section, Settings, validate
from maskwork.config.model import RUN_CHOICES
from maskwork.data_pipeline.corpus import Corpus, is_prepared
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.errors import UserError
from maskwork.models.registry import check_keys, get_model_spec, resolve_model, with_family_defaults
from maskwork.objectives import resolve_objective
from maskwork.objectives.estimates import expected_choices
from maskwork.training.limits import check_limits


def resolve_settings(values: dict[str, Any], start: SavedModel | None = None) -> tuple[Settings, SavedModel | None]:
    """The settings as far as they do not depend on the data, and the model that the run starts from."""
    wanted = values["model"] if isinstance(values.get("model"), dict) else {}
    if wanted.get("init_from") or start:
        out = validate(_Out, {"out": values["out"]} if "out" in values else {}).out
        start = start or open_start(str(wanted["init_from"]), out, wanted.get("family"))
        values = values | {"model": _model_starting_from(start, wanted, resumes=start.is_of_run(out))}
    settings = validate(Settings, values)
    check_limits(settings)
    if start and settings.model.positions and not settings.task:
        positions = max(settings.model.positions, settings.data.seq_len)  # Pretraining extends the table.
        settings = settings.changed(model={"positions": positions})
    return with_defaults(settings), start


class _Out(Section):
    """The one setting that is needed before the others can be checked."""

    out: Path


def with_defaults(settings: Settings) -> Settings:
    """Fill in the defaults that depend on the family or the objective."""
    model = settings.model
    spec = get_model_spec(model.family)

    def resolved(objective: ObjectiveConfig | None) -> ObjectiveConfig | None:
        return objective and resolve_objective(model.family, spec.traits, objective)

    return settings.changed(
        model=with_family_defaults(model, settings.data.seq_len),
        objective=resolved(settings.objective),
        data={"train": tuple(source.changed(objective=resolved(source.objective)) for source in settings.data.train)},
        optimizer={"name": settings.optimizer.name or spec.optimizer},
    )


def _model_starting_from(start: SavedModel, wanted: dict[str, Any], resumes: bool) -> dict[str, Any]:
    """The keys of `model`: the saved model's shape, and the user's free choices."""
    stored = start.config
    asked = validate(ModelSettings, wanted | {"family": wanted.get("family") or stored.family}, "model")
    check_keys(asked)
    shape = stored.model_dump(exclude=set(RUN_CHOICES))
    if resumes and asked.family == stored.family:
        # The run folder compares these with what it holds.
        return shape | {key: value for key, value in wanted.items() if value is not None}
    if asked.family != stored.family:
        changes = get_model_spec(asked.family).convert(stored)
        if changes is None:
            raise UserError(f"{start.name} is a {stored.family} model, but model.family is {asked.family}.")
        shape |= {"family": asked.family, **changes}
    free = {*RUN_CHOICES, "init_std"}  # That of any new head.
    if not stored.next_sentence:
        shape["next_sentence"] = None  # An objective may add that head.
        free.add("next_sentence")
    if not stored.vocab_size:
        free.add("vocab_size")  # A published ELMo has no softmax yet.
    if stored.positions and (asked.positions or 0) > stored.positions:
        free.add("positions")
    for key, value in asked.model_dump(include=set(wanted) - free, exclude_none=True).items():
        if value != (own := shape[key] if shape[key] is not None else getattr(stored, key)):
            raise UserError(
                f"model.{key} is {value}, but {start.name} has {own}. The model that a run starts from decides its "
                f"shape: leave out model.{key}."
            )
    return shape | {key: wanted[key] for key in free if key in wanted}


def with_vocabulary(settings: Settings, bundle: TokenizerBundle) -> Config:
    """The `Config` of a run that reads its data with this tokenizer."""
    if get_model_spec(settings.model.family).reads_words:
        return with_vocab_size(settings, len(bundle.words))
    wanted, needed = settings.model.vocab_size, bundle.vocabulary.size
    if wanted and wanted < needed:
        raise UserError(
            f"model.vocab_size is {wanted}, but the tokenizer has {needed} entries. Set model.vocab_size=null."
        )
    return with_vocab_size(settings, wanted or needed)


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
    needed = any(choice.objective.next_sentence for choice in expected_choices(config))
    if needed and settings.model.next_sentence is False:
        raise UserError("The objective predicts the next sentence, but model.next_sentence is false.")
    return config.changed(model={"next_sentence": needed or model.next_sentence})
