"""Fine-tuning is the training loop with another head and another source of examples."""

import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from maskwork.checkpoint.saved_model import open_model
from maskwork.config import Config
from maskwork.data_pipeline.loader.build import DataLoaders
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.loader.sources import ExampleSource
from maskwork.distributed.collective import Collective
from maskwork.distributed.context import DistContext
from maskwork.distributed.stopping import StopRequests
from maskwork.errors import UserError
from maskwork.inference.predictor import Predictor
from maskwork.io.files import write_result
from maskwork.tasks.base import Files, Task, fingerprint_of, shared_out
from maskwork.tasks.settings import TASKS, load_predictor, resolve_task_config, task_values
from maskwork.training.job import Job
from maskwork.training.run import Summary, run_training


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
    def prepare() -> tuple[Task[Any], list[Any], Job]:
        saved = open_model(model)
        values = task_values(kind, saved, overrides, str(out), train.path, inherit=False)
        task = TASKS[kind](resolve_task_config(values, saved), saved)
        items = task.load(train)
        held_out = task.load(valid, task.settings.valid_limit)
        for examples, files in ((items, train), (held_out, valid)):
            task.config = task.config.changed(model=task.head(items))
            task.report_truncation(examples, files.path)
        return task, held_out, task_job(task, items, held_out, values)

    task, held_out, job = world.collective.run_on_all(prepare)
    summary = run_job(job, world, stops)
    if predictions and not summary.stopped_by:
        predictor = load_predictor(open_model(out, world.collective), world.device)
        written = shared_out(world.collective, held_out, lambda share: task.predict(predictor, share))
        world.collective.run_on_rank0(lambda: write_predictions(predictions, held_out, written))
    return summary


def run_job(job: Job, world: DistContext, stops: StopRequests) -> Summary:
    return run_training(job.config, job.start, world, stops, lambda *_: job)


def task_job(task: Task[Any], items: Sequence[Any], held_out: Sequence[Any], values: dict[str, Any]) -> Job:
    """`values` tell which settings the user chose; the length of the run otherwise follows from the examples."""
    if task.config.parallel.pipeline > 1 or task.config.parallel.zero == 3:
        raise UserError(
            "Fine-tuning scores whole models, so it runs under data and tensor parallelism with ZeRO-1 or 2. "
            "Leave out parallel.pipeline and parallel.zero=3."
        )
    task.check(held_out)
    count, make = task.examples(items)
    config = _with_schedule(task.config, count, task.settings.epochs, values)
    saved = task.saved
    source = ExampleSource(
        Path(config.data.train[0].path).name,
        fingerprint_of(items),
        make,
        range(count),
        config.batch.global_size,
        config.seed,
        False,
    )

    def score(predictor: Predictor, collective: Collective) -> dict[str, float]:
        return task.scores(held_out, shared_out(collective, held_out, lambda share: task.predict(predictor, share)))

    bundle = saved.bundle if saved.has_tokenizer or config.model.family != "elmo" else None
    return Job(config, bundle, DataLoaders(Mixture([source], [1], config.seed), None), saved, score)


def _with_schedule(config: Config, count: int, epochs: float, values: dict[str, Any]) -> Config:
    chosen = values.get("train") or {}
    per_epoch = count / config.batch.global_size
    steps = config.train.steps if "steps" in chosen else math.ceil(epochs * per_epoch)
    every = config.train.valid_every if "valid_every" in chosen else math.ceil(min(per_epoch, max(100, steps / 5)))
    warmup = config.optimizer.warmup if "warmup" in values["optimizer"] else steps // 10
    return config.changed(train={"steps": steps, "valid_every": every}, optimizer={"warmup": warmup})


def write_predictions(path: Path, items: Sequence[Any], predictions: Sequence[str]) -> None:
    lines = (
        {"id": getattr(item, "id", number), "prediction": text}
        for number, (item, text) in enumerate(zip(items, predictions, strict=True), start=1)
    )
    write_result(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))
