"""A saved model's answers to a task's examples, their scores, and its accuracy on minimal pairs."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from maskwork.config import TaskConfig, named_family, read_settings, train_settings, validate
from maskwork.config.loading import Override
from maskwork.distributed.context import DistContext
from maskwork.errors import UserError
from maskwork.inference.loading import job_runner, rows_of
from maskwork.inference.pairs import PairRows, read_pairs
from maskwork.inference.runner import Runner
from maskwork.io.files import write_result
from maskwork.runs.models import open_model
from maskwork.tasks.base import Files, Task, report_cuts
from maskwork.tasks.registry import TASKS, open_task


def evaluate_task(
    kind: str,
    model: str,
    files: Files,
    overrides: Iterable[Override],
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
    runner = task.runner(world, "Scoring")
    task.check(items)
    truncated = task.report_truncation(items, files.path)
    written = task.predict(runner, items)
    if predictions:
        world.collective.run_on_rank0(lambda: write_predictions(predictions, items, written))
    return task.scores(items, written) | {"examples": len(items), "truncated": truncated}


def evaluate_pairs(
    model: str,
    data: str,
    overrides: Sequence[Override],
    world: DistContext,
    limit: int | None = None,
    predictions: Path | None = None,
) -> dict[str, Any]:
    """How often the model prefers the good sentence of a minimal pair, among the first `limit` pairs of each file."""
    values = read_settings({}, overrides)
    train, settings = train_settings(values), validate(TaskConfig, values.get("task") or {}, "task")

    def prepare() -> tuple[Runner, PairRows]:
        pairs = read_pairs(data, limit, settings.encoding)
        saved = open_model(model, family=named_family(values))
        if changed := set(values.get("model") or {}) - {"family", "dropout"}:
            raise UserError(f"`evaluate pairs` scores the model as it is. Leave out model.{min(changed)}.")
        if saved.config.head != "lm":
            raise UserError(
                f"Scoring sentences needs a language model, but {model} has the head '{saved.config.head}'."
            )
        runner = job_runner(saved, world, train, "lm", rows=settings.rows, activity="Scoring")
        return runner, PairRows(pairs, rows_of(saved).trained_by(saved.training.objective_parts))

    runner, rows = world.collective.run_on_all(prepare)
    log_probabilities = rows.log_probabilities(runner)
    if predictions:
        lines = [
            {"file": pair.file, "good": pair.good, "bad": pair.bad, "log_p_good": good, "log_p_bad": bad}
            for pair, good, bad in zip(rows.pairs, *log_probabilities.tolist(), strict=True)
        ]
        world.collective.run_on_rank0(lambda: write_result(predictions, json_lines(lines)))
    return rows.scores(log_probabilities)


def predict_file(
    kind: str,
    model: str,
    path: str,
    overrides: Iterable[Override],
    world: DistContext,
    limit: int | None = None,
    out: Path | None = None,
) -> list[dict[str, Any]]:
    """Each example's `id`, its answer, and any tokens that were cut. With `out`, they are also written there."""

    def prepare() -> tuple[Task[Any], list[Any], Runner]:
        task = open_task(TASKS[kind], model, overrides, path, Path(), inherit=True)
        if not (items := task.read_inputs(path)[:limit]):
            raise UserError(f"{path} holds no examples.")
        task = task.for_predicting(items)
        return task, items, task.runner(world, "Predicting")

    task, items, runner = world.collective.run_on_all(prepare)
    report_cuts(cuts := task.cuts(items), path, task.config.model.max_positions)
    lines = [
        {"id": item.id} | answer | ({"truncated": sum(cut.lost for cut in own)} if own else {})
        for item, answer, own in zip(items, task.answers(runner, items), cuts, strict=True)
    ]
    if out:
        world.collective.run_on_rank0(lambda: write_result(out, json_lines(lines)))
    return lines


def write_predictions(path: Path, items: Sequence[Any], predictions: Sequence[object]) -> None:
    lines = ({"id": item.id, "prediction": each} for item, each in zip(items, predictions, strict=True))
    write_result(path, json_lines(lines))


def json_lines(lines: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
