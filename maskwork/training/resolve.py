"""From what a user wrote to the settings of a run, with nothing left to a default."""

from typing import Any

from maskwork.checkpoint.saved_model import SavedModel, open_model
from maskwork.config import FAMILIES, Config, ModelConfig, validate
from maskwork.data_pipeline.tokenizer.bundle import TokenizerBundle
from maskwork.distributed.collective import Collective
from maskwork.errors import UserError
from maskwork.models import resolve_model
from maskwork.objectives import resolve_objective

# What stays the user's choice when a checkpoint decides the shape.
_FREE = ("init_from", "word_vectors", "dropout", "memory", "negatives", "head", "labels")


def resolve_config(
    values: dict[str, Any], collective: Collective | None = None, start: SavedModel | None = None
) -> tuple[Config, SavedModel | None]:
    """The settings as far as they do not depend on the data, and the model that the run starts from."""
    wanted = values.get("model")
    if isinstance(wanted, dict) and isinstance(wanted.get("init_from"), str):
        start = start or open_model(wanted["init_from"], collective)
    if start:
        values = values | {"model": _shape_of(start, wanted if isinstance(wanted, dict) else {})}
    config = validate(Config, values)
    model = config.model
    if start and model.positions and model.positions < config.data.seq_len and not config.task:
        model = model.changed(positions=config.data.seq_len)
    model = resolve_model(model, config.data.seq_len)
    sources = tuple(
        s.changed(objective=s.objective and resolve_objective(model.family, s.objective)) for s in config.data.train
    )
    return config.changed(
        model=model,
        objective=resolve_objective(model.family, config.objective),
        data={"train": sources},
        optimizer={"name": config.optimizer.name or FAMILIES[model.family].optimizer},
    ), start


def _shape_of(start: SavedModel, wanted: dict[str, Any]) -> dict[str, Any]:
    stored = start.config
    family = wanted.get("family") or start.config.family
    validate(
        ModelConfig,
        {"family": family, "width": 2, "heads": 1} | {k: v for k, v in wanted.items() if k not in ("width", "heads")},
        "model",
    )
    shape = {key: value for key, value in stored.model_dump().items() if key not in _FREE}
    if (stored.family, family) == ("bert", "unilm") and stored.segments:
        shape |= {"family": "unilm", "segments": 6}
    elif family != stored.family:
        raise UserError(f"{start.name} is a {stored.family} model, but model.family is {family}.")
    if not stored.next_sentence:
        shape["next_sentence"] = None
    if stored.positions:
        shape["positions"] = max(stored.positions, wanted.get("positions") or 0)
    return shape | {key: wanted[key] for key in _FREE if key in wanted}


def with_vocabulary(config: Config, bundle: TokenizerBundle) -> Config:
    size, model = bundle.vocabulary.size, config.model
    if model.family == "elmo":
        return config.changed(model={"vocab_size": len(bundle.words)})
    if model.vocab_size and model.vocab_size < size:
        raise UserError(
            f"model.vocab_size is {model.vocab_size}, but the tokenizer has {size} entries. Set model.vocab_size=null."
        )
    return config.changed(model={"vocab_size": model.vocab_size or size})


def with_next_sentence(config: Config, used: bool) -> Config:
    if config.model.family not in ("bert", "unilm"):
        return config
    if used and config.model.next_sentence is False:
        raise UserError("The objective predicts the next sentence, but model.next_sentence is false.")
    return config.changed(model={"next_sentence": used or bool(config.model.next_sentence)})
