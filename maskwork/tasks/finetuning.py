"""Fine-tuning is the training loop with another head and another source of examples."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from maskwork.config.loading import Override
from maskwork.config.urls import redact_url
from maskwork.data_pipeline.loader.build import DataLoaders
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.loader.sources import ExampleSource
from maskwork.distributed.context import DistContext
from maskwork.distributed.stopping import StopRequests
from maskwork.inference.loading import has_vocabulary
from maskwork.inference.runner import Runner
from maskwork.runs.models import open_model
from maskwork.tasks.base import Files, Task, fingerprint_of
from maskwork.tasks.evaluation import write_predictions
from maskwork.tasks.registry import TASKS, open_task
from maskwork.training.inputs import TrainingInputs
from maskwork.training.run import Summary, run_task


def finetune(
    kind: str,
    model: str,
    train: Files,
    valid: Files,
    out: Path,
    overrides: Iterable[Override],
    world: DistContext,
    stops: StopRequests,
    predictions: Path | None = None,
) -> Summary:
    """Train on one file and score on another. `predictions` gets the best checkpoint's answers on the second."""

    def prepare() -> tuple[Task[Any], list[Any], int, TrainingInputs]:
        task = open_task(TASKS[kind], model, overrides, train.path, out, inherit=False)
        items, held_out = task.load(train), task.load(valid)
        task = task.for_training(items, held_out).sized_for([*items, *held_out])
        task.report_overlap(items, held_out)
        digest = fingerprint_of(held_out)
        held_out = held_out[: task.settings.valid_limit]
        task.report_truncation(items, train.path)
        task.report_truncation(held_out, valid.path)
        count, inputs = task_inputs(task, items, held_out)
        return task, held_out, count, replace(inputs, digests={"held_out": digest})

    task, held_out, count, inputs = world.collective.run_on_all(prepare)
    summary = run_task(task.config, count, inputs, world, stops)
    if predictions and not summary.stopped_by:
        best = open_model(task.config.checkpoint.remote or out, world.collective, task.config.model.family)
        written = task.predict(replace(task, saved=best).runner(world), held_out)
        world.collective.run_on_rank0(lambda: write_predictions(predictions, held_out, written))
    return summary


def task_inputs(task: Task[Any], items: Sequence[Any], held_out: Sequence[Any]) -> tuple[int, TrainingInputs]:
    """The number of examples in `items`, and the inputs of a run that trains on them and scores on `held_out`."""
    task.check(held_out)
    count, make = task.examples(items)
    config, saved = task.config, task.saved
    source = ExampleSource(
        Path(redact_url(config.data.train[0].path)).name,
        fingerprint_of(items),
        make,
        range(count),
        config.batch.global_size,
        config.seed,
        held_out=False,
    )
    if lengths := task.example_lengths(items):
        source.longest_row, source.mean_row = max(lengths), sum(lengths) // len(lengths)

    def score(runner: Runner) -> dict[str, float]:
        return task.scores(held_out, task.predict(replace(runner, rows=task.settings.rows), held_out))

    tokenizer = saved.tokenizer if has_vocabulary(saved) else None
    loaders = DataLoaders([Mixture([source], [1], config.seed)])
    return count, TrainingInputs(tokenizer, loaders, saved, score, task.best_score)
