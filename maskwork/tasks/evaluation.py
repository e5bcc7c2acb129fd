"""Scoring a saved model on a task's examples, or on minimal pairs."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from maskwork.config import TaskConfig, named_family, read_settings, train_settings, validate
from maskwork.distributed.context import DistContext
from maskwork.distributed.precision import compute_dtype
from maskwork.errors import UserError
from maskwork.inference.pairs import PairRows, read_pairs
from maskwork.inference.predictor import Predictor, load_predictor, map_in_batches
from maskwork.inference.sentence_rows import sentence_rows
from maskwork.io.files import write_result
from maskwork.runs.models import open_model
from maskwork.tasks.base import Files, map_over_ranks
from maskwork.tasks.prediction import json_lines, predictor_for, write_predictions
from maskwork.tasks.registry import TASKS, open_task


def evaluate_task(
    kind: str,
    model: str,
    files: Files,
    overrides: Iterable[str],
    world: DistContext,
    limit: int | None = None,
    predictions: Path | None = None,
) -> dict[str, float]:
    """The task's scores on a file, with the counts of its examples and of those that were truncated."""
    task = world.collective.run_on_all(
        lambda: open_task(TASKS[kind], model, overrides, files.path, Path(), inherit=True)
    )
    items = task.load(files)
    task = task.for_scoring(items)
    items = items[:limit]
    predictor = predictor_for(task, world, "Scoring")
    task.check(items)
    truncated = task.report_truncation(items, files.path)
    written = task.predict(predictor, items, world.collective)
    if predictions:
        world.collective.run_on_rank0(lambda: write_predictions(predictions, items, written))
    return task.scores(items, written) | {"examples": len(items), "truncated": truncated}


def evaluate_pairs(
    model: str,
    data: str,
    overrides: Sequence[str],
    world: DistContext,
    limit: int | None = None,
    predictions: Path | None = None,
) -> dict[str, Any]:
    """How often the model prefers the good sentence of a minimal pair, among the first `limit` pairs of each file."""
    values = read_settings({}, overrides)
    train, settings = train_settings(values), validate(TaskConfig, values.get("task") or {}, "task")

    def prepare() -> tuple[Predictor, PairRows]:
        pairs = read_pairs(data, limit, settings.encoding)
        saved = open_model(model, family=named_family(values))
        if changed := set(values.get("model") or {}) - {"family", "dropout"}:
            raise UserError(f"`evaluate pairs` scores the model as it is. Leave out model.{min(changed)}.")
        if saved.config.head != "lm":
            raise UserError(
                f"Scoring sentences needs a language model, but {model} has the head '{saved.config.head}'."
            )
        predictor = load_predictor(
            saved, world.device, compute_dtype(train.precision, world.device), "lm", train.backend, "Scoring"
        )
        return predictor, PairRows(pairs, sentence_rows(saved.config, saved.bundle, saved.training))

    predictor, rows = world.collective.run_on_all(prepare)

    def losses_of(batch: list[int]) -> list[float]:
        return predictor.checked(predictor.losses(list(map(rows.example, batch))).sum(1)).tolist()

    losses = map_over_ranks(
        world.collective,
        range(len(rows)),
        lambda share: map_in_batches(losses_of, share, settings.rows, lambda row: row, predictor.activity),
    )
    if predictions:
        lines = [
            {"file": pair.file, "good": pair.good, "bad": pair.bad, "log_p_good": good, "log_p_bad": bad}
            for pair, good, bad in zip(rows.pairs, *rows.log_probabilities(losses).tolist(), strict=True)
        ]
        world.collective.run_on_rank0(lambda: write_result(predictions, json_lines(lines)))
    return rows.scores(losses)
