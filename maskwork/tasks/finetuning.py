"""Fine-tuning is the training loop with another head and another source of examples."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from maskwork.config import Config
from maskwork.config.urls import redact_url
from maskwork.data_pipeline.loader.build import DataLoaders
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.loader.sources import ExampleSource
from maskwork.distributed.context import DistContext
from maskwork.distributed.stopping import StopRequests
from maskwork.inference.loading import has_vocabulary, load_runner
from maskwork.inference.runner import Runner
from maskwork.runs.models import open_model
from maskwork.tasks.base import Files, Task, fingerprint_of
from maskwork.tasks.evaluation import write_predictions
from maskwork.tasks.registry import TASKS, open_task
from maskwork.training.job import Job
from maskwork.training.run import Summary, run_job


def finetune(
    kind: str,
    model: str,
    train: Files,
    valid: Files,
    out: Path,
    overrides: Iterable[str],
    world: DistContext,
    stops: StopRequests,
    predictions: Path | None = None,
) -> Summary:
    """Train on one file and score on another. `predictions` gets the best checkpoint's answers on the second."""

    def prepare() -> tuple[Task[Any], list[Any], Job]:
        task = open_task(TASKS[kind], model, overrides, train.path, out, inherit=False)
        items, held_out = task.load(train), task.load(valid)
        task = task.for_training(items, held_out).sized_for([*items, *held_out])
        task.report_overlap(items, held_out)
        digest = fingerprint_of(held_out)
        held_out = held_out[: task.settings.valid_limit]
        task.report_truncation(items, train.path)
        task.report_truncation(held_out, valid.path)
        return task, held_out, replace(task_job(task, items, held_out), held_out=digest)

    task, held_out, job = world.collective.run_on_all(prepare)
    summary = run_job(job, world, stops)
    if predictions and not summary.stopped_by:
        best = open_model(task.config.checkpoint.remote or out, world.collective, task.config.model.family)
        options = {"collective": world.collective, "rows": task.settings.rows}
        runner = load_runner(best, world.device, backend=task.config.train.backend, **options)
        written = task.predict(runner, held_out)
        world.collective.run_on_rank0(lambda: write_predictions(predictions, held_out, written))
    return summary


def task_job(task: Task[Any], items: Sequence[Any], held_out: Sequence[Any]) -> Job:
    """The job that trains on `items` and scores on `held_out`."""
    task.check(held_out)
    count, make = task.examples(items)
    config = _with_schedule(task.config, count, task.settings.epochs)
    saved = task.saved
    source = ExampleSource(
        Path(redact_url(config.data.train[0].path)).name,
        fingerprint_of(items),
        make,
        range(count),
        config.batch.global_size,
        config.seed,
        held_out=False,
    )

    def score(runner: Runner) -> dict[str, float]:
        return task.scores(held_out, task.predict(replace(runner, rows=task.settings.rows), held_out))

    bundle = saved.bundle if has_vocabulary(saved) else None
    loaders = DataLoaders([Mixture([source], [1], config.seed)])
    return Job(config, bundle, loaders, saved, score, task.best_score)


def _with_schedule(config: Config, examples: int, epochs: float) -> Config:
    """Fit the run's length, validation and warm-up to the examples, except where the user has set them."""
    steps_per_epoch = examples / config.batch.global_size
    train, optimizer = config.train, config.optimizer
    if "steps" not in train.model_fields_set:
        train = train.changed(steps=math.ceil(epochs * steps_per_epoch))
    if "valid_every" not in train.model_fields_set:
        train = train.changed(valid_every=math.ceil(min(steps_per_epoch, max(100, train.steps / 5))))
    if "warmup" not in optimizer.model_fields_set:
        optimizer = optimizer.changed(warmup=train.steps // 10)
    return config.changed(train=train, optimizer=optimizer)
