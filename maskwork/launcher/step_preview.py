"""The rows that a run trained on at one step, in words, each with the documents that it holds."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maskwork.config import DataConfig, named_family, validate
from maskwork.config.loading import extended, load_command
from maskwork.config.phases import in_force
from maskwork.config.urls import forget_secrets, redact_url
from maskwork.config.values import expand_path
from maskwork.errors import UserError
from maskwork.launcher.preview import as_lines, check_code_is_named, in_words, on_one_line
from maskwork.planning.amendment import stored_phases
from maskwork.planning.recipe import Recipe
from maskwork.runs.run import Run
from maskwork.training.past.rows import rows_of_step
from maskwork.training.past.sources import PastSources

_NOT_FOR_THE_TERMINAL = ("row", "loss", "documents", "ids", "labels")


def examples_of_step(
    name: str, step: int, overrides: Sequence[str], allowed: Sequence[str], count: int | None
) -> dict[str, Any]:
    """As `--json` prints them. `count` is as for `rows_of_step`, and `allowed` names the code that may be imported."""
    forget_secrets()
    run = Run(expand_path(name))
    if not (run.exists() and (values := run.settings())):
        raise UserError(f"{run.name} is not a run. With --step, give the folder that was `out`, or checkpoint.remote.")
    if values.get("task"):
        raise UserError(f"{run.name} is a fine-tuning run. Only those of pretraining record their rows.")
    check_code_is_named(run.name, values | {"teacher": None}, allowed)  # The teacher is not opened.
    paths, storage = _where_to_read(overrides)
    values = extended(values, {"data": {"storage": storage}})
    recipe = Recipe(stored_phases(values, named_family(values) or "", Path(run.name)))
    phase, tokenizer = in_force(recipe.phases, step), run.tokenizer()
    with tempfile.TemporaryDirectory() as cache:
        past = rows_of_step(PastSources(run, tokenizer, paths, Path(cache)), recipe, step, count)
    examples = [
        {
            "row": row,
            "loss": past.highest.get(row),
            **component._asdict(),
            "documents": [origin._asdict() if origin else {"file": None, "id": None} for origin in origins],
            **in_words(example, tokenizer, phase.config),
            "ids": example.inputs.ids.tolist(),
            "labels": example.labels.tolist(),
        }
        for row, component, example, origins in past.rows
    ]
    return {
        "step": step,
        "batch": past.batch,
        "phase": sum(each.start <= phase.start for each in recipe.phases),
        "rows": past.size,
        "highest_losses": [{"row": row, "loss": loss} for row, loss in past.highest.items()],
        "examples": examples,
    }


def describe_step(found: dict[str, Any]) -> str:
    """For a terminal. Names and ids come from a crawl as its text does, so they are escaped too."""
    head = [f"Step {found['step']:,} trained on batch {found['batch']:,}, in phase {found['phase']}."]
    if len(found["examples"]) < found["rows"]:
        head.append(f"These are {len(found['examples']):,} of its {found['rows']:,} rows.")
    if losses := ", ".join(f"row {each['row']} ({each['loss']:.2f})" for each in found["highest_losses"]):
        head.append(f"The highest losses: {losses}.")
    parts = [" ".join(head)]
    for example in found["examples"]:
        row = str(example["row"]) + ("" if example["loss"] is None else f", loss {example['loss']:.2f}")
        words = {key: value for key, value in example.items() if key not in _NOT_FOR_THE_TERMINAL}
        words["source"] = _escaped(words["source"])
        origins = [("from", _place_of(**each)) for each in example["documents"]]
        parts.append(as_lines([("row", row), *origins, *words.items()]))
    return "\n\n".join(parts)


def _place_of(file: str | None, id: object) -> str:
    if file is None:
        return "a corpus that was prepared before documents kept their files and ids"
    return _escaped(f"{file}, id {id}")


def _escaped(text: str) -> str:
    return on_one_line(text.encode(errors="replace"))


def _where_to_read(overrides: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The paths that the command gives for sources that have moved, and its settings of `data.storage`."""
    keys = [each.partition("=")[0] for each in overrides]
    if others := [key for key in keys if key != "data.train" and not key.startswith("data.storage.")]:
        raise UserError(
            f"A step that has been trained keeps its settings: leave out {redact_url(others[0])}. With --step, only "
            "data.train and data.storage can be given, to say where its text lies now."
        )
    data = load_command({}, overrides).arguments["data"]
    sources = validate(DataConfig, data, "data").train if "train" in data else ()
    return [source.path for source in sources], data.get("storage", {})
