"""An export's README.md: what the model is, how to load it, and the recipe and losses of the run that trained it.

A card is made to be published, so it names files without their folders, hosts or credentials.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from maskwork.checkpoint.hf import adapter_for
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.io.hub import came_from_hub
from maskwork.models import get_model_spec

_PLACES = ("path", "train", "init_from", "branch_from", "tokenizer")
"""The keys whose values say where something is."""
_OF_ONE_OPTIMIZER = {"muon": "muon_", "adagrad": "initial_accumulator"}
"""What its own keys start with."""
_ROWS_OF_LOSSES = 5


def model_card(saved: SavedModel, notes: Iterable[str] = ()) -> str:
    """The card as Markdown, under the metadata that the Hugging Face hub reads. `notes` are on how to load it."""
    config, adapter = saved.config, adapter_for(saved.config)
    in_transformers = adapter.file_format == "transformers"
    origin = saved.training.base_model
    library = "sentence-transformers" if saved.training.embeds else "transformers"
    metadata = [f"library_name: {library}"] if in_transformers else []
    metadata += [f"base_model: {origin}"] if origin else []
    parameters = sum(spec.size for spec in saved.specs.values())
    paragraphs = [
        "\n".join(["---", *metadata, "tags: [maskwork]", "---"]),
        f"# {adapter.class_name(config) if in_transformers else config.family}",
        f"A model of maskwork's family `{config.family}`, with {parameters:,} parameters, {config.layers} layers "
        f"and a width of {config.width}.",
    ]
    if config.is_causal != get_model_spec(config.family).causal:
        sees = "only the tokens before it" if config.is_causal else "the tokens on both sides of it"
        paragraphs.append(f"Unlike in others of its kind, a token sees {sees}.")
    if config.regresses:
        paragraphs.append("It predicts one score for a text or a pair.")
    elif config.labels:
        paragraphs.append(f"Its classes are {', '.join(f'`{label}`' for label in config.labels)}.")
    paragraphs += notes
    if saved.training.embeds:
        paragraphs.append(
            "```python\nfrom sentence_transformers import SentenceTransformer\n\n"
            'model = SentenceTransformer(".")  # or wherever these files are\n'
            'scores = model.similarity(model.encode_query(["a query"]), model.encode_document(["a document"]))\n```'
        )
    elif in_transformers:
        paragraphs.append(
            f"```python\nfrom transformers import AutoTokenizer, {adapter.class_name(config)}\n\n"
            'folder = "."  # or wherever these files are\n'
            "tokenizer = AutoTokenizer.from_pretrained(folder)\n"
            f"model = {adapter.class_name(config)}.from_pretrained(folder)\n```"
        )
    if saved.checkpoint:
        manifest = saved.checkpoint.manifest
        step, tokens = manifest.progress.step, manifest.progress.tokens
        paragraphs += ["## Recipe", f"These are the weights after step {step:,}, and {tokens:,} tokens."]
        if steps := saved.averaged_steps:
            paragraphs[-1] = f"These are the mean of the weights after steps {'; '.join(f'{n:,}' for n in steps)}. "
            paragraphs[-1] += (
                f"The run had then seen {tokens:,} tokens. The losses below are the run's, not the mean's."
            )
        paragraphs += [_table(("Part", "Settings"), [*_recipe(manifest.config), *_phases(manifest.config, step)])]
        paragraphs += ["## Losses", _losses(saved.history(), step)]
    else:
        paragraphs.append(f"It was converted from `{_public_name(saved.name)}`, and not trained further.")
    return "\n\n".join(paragraphs) + "\n"


def _recipe(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The settings that decide what a run learns, from a checkpoint's manifest."""

    def chosen(section: str, *keys: str) -> str:
        return _listed({key: settings[section].get(key) for key in keys})

    start = settings["model"]["init_from"]
    published = f"`init_from={start}`" if start and start == settings["model"].get("base_model") else ""
    yield "Start", published or chosen("model", "init_from") or chosen("train", "branch_from") or "random weights"
    if settings.get("task"):
        yield "Task", _listed({"head": settings["model"]["head"], "prefix": settings["task"]["prefix"]})
    if not settings.get("task") or settings["objective"]["name"] == "contrastive":
        yield "Objective", _listed(settings["objective"])
    if teacher := settings.get("teacher"):
        yield "Teacher", _listed(teacher | {"model": _public_name(teacher["model"])})
    for source in settings["data"]["train"]:
        yield "Data", _listed(source)
    yield "Batch", f"{settings['batch']['global_size']} rows of up to {settings['data']['seq_len']} tokens"
    optimizer = settings["optimizer"]
    of_others = tuple(start for name, start in _OF_ONE_OPTIMIZER.items() if name != optimizer["name"])
    yield "Optimizer", _listed({key: value for key, value in optimizer.items() if not key.startswith(of_others)})
    yield "Training", ", ".join((chosen("train", "steps", "precision", "spike_factor"), chosen("model", "dropout")))


def _phases(settings: Mapping[str, Any], step: int) -> Iterator[tuple[str, str]]:
    """What each later phase changed, as far as the weights of this step have been through them."""
    for phase in settings.get("phases", ()):
        if phase["after_step"] < step:
            sections = {name: keys for name, keys in phase.items() if isinstance(keys, dict)}
            changes = {f"{name}.{key}": value for name, keys in sections.items() for key, value in keys.items()}
            unset = {key: "null" for key, value in changes.items() if value is None}
            yield f"After step {phase['after_step']:,}", _listed(sections | unset)


def _listed(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"`{key}={value}`" for key, value in _flattened(settings))


def _flattened(value: Any, key: str = "", is_place: bool = False) -> Iterator[tuple[str, Any]]:
    """Each value that is set, under its dotted key."""
    if isinstance(value, list) and any(isinstance(item, dict) or is_place for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for name, item in value.items():
            place = name in _PLACES or (is_place and isinstance(name, int))
            yield from _flattened(item, f"{key}.{name}" if key else name, place)
    elif value not in (None, "", []):
        yield key, _public_name(value) if is_place and isinstance(value, str) else value


def _public_name(place: str) -> str:
    """A hub model's name, or the last part of a path or a URL."""
    if came_from_hub(place):
        return place
    return PurePosixPath(urlsplit(place).path if "://" in place else place).name or "."


def _losses(history: Iterable[dict[str, Any]], step: int) -> str:
    """A few lines of the run's history, evenly spread up to `step`. Lines with a validation are preferred."""
    chosen: dict[int, dict[str, Any]] = {}
    for line in history:
        if line["step"] <= step:
            part = math.ceil(_ROWS_OF_LOSSES * line["step"] / max(1, step))
            if _held_out(line) or not _held_out(chosen.get(part, {})):
                chosen[part] = line
    if not chosen:
        return "The run's history was not beside this checkpoint."
    rows = [{"Training loss": line.get("loss"), **_held_out(line)} for line in chosen.values()]
    columns = list(dict.fromkeys(column for row in rows for column in row))
    cells = (
        (f"{line['step']:,}", *(_number(row.get(column)) for column in columns))
        for line, row in zip(chosen.values(), rows, strict=True)
    )
    return "Losses are in nats for each target. The training loss is that of the one step.\n\n" + _table(
        ("Step", *columns), cells
    )


def _held_out(line: Mapping[str, Any]) -> dict[str, Any]:
    """A line's figures on held-out data, by the title of their column."""
    figures = {"Validation loss": line["valid_loss"]} if "valid_loss" in line else {}
    for name, loss in line.get("valid_loss_by_set", {}).items():
        # A set without a name of its own goes by its path. Two paths may end alike.
        title = f"Loss on {_public_name(name)}"
        figures[f"{title} ({len(figures)})" if title in figures else title] = loss
    return figures | dict(line.get("scores", {}))


def _number(value: object) -> str:
    return f"{value:.4f}" if isinstance(value, int | float) else ""


def _table(titles: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = (titles, ("---",) * len(titles), *rows)
    escaped = ([" ".join(cell.replace("|", r"\|").split()) for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped)
