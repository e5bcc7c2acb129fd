"""Attacking many questions: in batches, over ranks, and so that a stopped job goes on."""

import json
import logging
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from maskwork.checkpoint.saved_model import open_model
from maskwork.config import AttackConfig
from maskwork.data_pipeline.keyed_random import KeyedGenerator
from maskwork.distributed.collective import Collective
from maskwork.distributed.context import DistContext
from maskwork.distributed.stopping import StopRequests
from maskwork.inference.predictor import Predictor
from maskwork.io.files import make_folder, refuse_to_overwrite, write_atomically, write_result
from maskwork.tasks.adversarial.insertion import Planner
from maskwork.tasks.adversarial.perturbation import Perturber
from maskwork.tasks.base import Files, fingerprint_of, shared_out
from maskwork.tasks.qa import QATask
from maskwork.tasks.settings import load_predictor, resolve_task_config, task_values
from maskwork.tasks.squad import Question, in_squad_layout

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attacked:
    questions: list[Question]
    """In the order given. Those without an answer to attack are as they were."""
    changed: list[bool]
    reader_loss: float
    """The mean of minus the log-probability of the true answer under attack."""


def attack_questions(
    task: QATask,
    reader: Predictor,
    questions: Sequence[Question],
    journal: Path,
    collective: Collective,
    stops: StopRequests,
) -> Attacked | None:
    """None if the job was told to stop. Each finished batch is a file in `journal`."""
    config = task.config
    table = reader.model.store.by_name["embedding.tokens"].detach()
    settings = config.attack or AttackConfig()
    planner = Planner(task, table, settings)
    perturber = Perturber(reader, table, settings)
    generator = KeyedGenerator()
    key = fingerprint_of([questions, settings, config.seed, config.data.seq_len, float(table.double().sum())])[:16]
    order = sorted(range(len(questions)), key=lambda index: len(questions[index].context))
    batches = {
        journal / f"{key}-{start}.json": order[start : start + settings.rows]
        for start in range(0, len(order), settings.rows)
    }

    def attack_batch(indices: list[int]) -> list[tuple[int, float, list[int]]]:
        plans = {
            index: plan
            for index in indices
            if (plan := planner.plan(questions[index], generator("attack", config.seed, index)))
        }
        return [
            (index, *found)
            for index, found in zip(plans, perturber.attack(list(plans.values())) if plans else (), strict=True)
        ]

    def work() -> bool:
        logged_at = time.monotonic()
        for number, path in enumerate(own := pending[collective.rank :: collective.size], start=1):
            if stops.due(None, config.train.time_limit):
                return False
            write_atomically(path, json.dumps(attack_batch(batches[path])))
            if time.monotonic() - logged_at > config.monitoring.log_every:
                logged_at = time.monotonic()
                logger.info("Attacking: batch %d of %d", number, len(own))
        return True

    collective.run_on_rank0(lambda: make_folder(journal))
    pending = collective.run_on_rank0(lambda: [path for path in batches if not path.exists()])
    if len(pending) < len(batches):
        logger.info("%d of %d batches are already attacked.", len(batches) - len(pending), len(batches))
    if not all(collective.all_gather_result(work)):
        return None
    results = {
        index: (harm, tokens)
        for index, harm, tokens in collective.run_on_rank0(
            lambda: [entry for path in batches for entry in json.loads(path.read_text())]
        )
    }
    attacked = list(questions)
    for index, (_, tokens) in results.items():
        if plan := planner.plan(questions[index], generator("attack", config.seed, index)):
            attacked[index] = plan.attacked([planner.words[token] for token in tokens])
    if spared := len(questions) - len(results):
        logger.warning(
            "%d of %d questions have no answer that fits in a window, and are left as they are.", spared, len(questions)
        )
    return Attacked(
        attacked,
        [index in results for index in range(len(questions))],
        -fmean([harm for harm, _ in results.values()] or [0]),
    )


def open_reader(
    model: str | Path, overrides: Sequence[str], data: str, out: Path, world: DistContext
) -> tuple[QATask, Predictor]:
    saved = open_model(model)
    task = QATask(resolve_task_config(task_values("qa", saved, overrides, str(out), data, inherit=True), saved), saved)
    task.config = task.config.changed(model=task.head([]))
    return task, load_predictor(saved, world.device, task.config.train.precision, task.config.model.head)


def attack(
    model: str,
    data: str,
    out: Path,
    overrides: Sequence[str],
    world: DistContext,
    stops: StopRequests,
    limit: int | None = None,
) -> dict[str, float] | None:
    """Write the attacked questions in SQuAD's layout, and return the reader's scores before and after."""
    collective = world.collective
    journal = out.with_name(f"{out.name}.partial")
    collective.run_on_rank0(lambda: refuse_to_overwrite(out))
    task, reader = collective.run_on_all(lambda: open_reader(model, overrides, data, out, world))
    questions = collective.run_on_all(lambda: task.load(Files(data), limit))
    attacked = attack_questions(task, reader, questions, journal, collective, stops)
    if attacked is None:
        return None
    collective.run_on_rank0(
        lambda: write_result(out, json.dumps(in_squad_layout(attacked.questions), ensure_ascii=False))
    )
    collective.run_on_rank0(lambda: shutil.rmtree(journal))
    clean, harmed = (
        task.scores(items, shared_out(collective, items, lambda share: task.predict(reader, share)))
        for items in (questions, attacked.questions)
    )
    return (
        {"questions": len(questions), "attacked": sum(attacked.changed)}
        | {f"clean_{name}": value for name, value in clean.items()}
        | harmed
    )
