"""Attacking many questions: in batches, over ranks, and so that a stopped job resumes."""

import json
import logging
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from maskwork.config import AttackConfig
from maskwork.data_pipeline.keyed_random import KeyedGenerator
from maskwork.distributed.collective import Collective
from maskwork.distributed.context import DistContext
from maskwork.distributed.stopping import StopRequests
from maskwork.inference.runner import Runner
from maskwork.io.files import make_folder, refuse_to_overwrite, write_atomically, write_result
from maskwork.monitoring.progress import ProgressDisplay
from maskwork.tasks.adversarial.insertion import Insertion, InsertionPlanner
from maskwork.tasks.adversarial.perturbation import Perturber
from maskwork.tasks.base import Files, fingerprint_of
from maskwork.tasks.qa import QATask
from maskwork.tasks.registry import open_task
from maskwork.tasks.squad import Question, in_squad_layout

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Attacked:
    """The outcome of attacking a list of questions."""

    questions: list[Question]
    """In the order given. Those without an answer to attack are as they were."""
    changed: list[bool]
    reader_loss: float
    """The mean of minus the log-probability of the true answer under attack."""


def attack_questions(
    task: QATask,
    reader: Runner,
    questions: Sequence[Question],
    journal: Path,
    collective: Collective,
    stops: StopRequests,
) -> Attacked | None:
    """Attack each question, or return None if told to stop. Each finished batch is a file in `journal`."""
    config = task.config
    embeddings = reader.model.params.by_name["embedding.tokens"].detach()
    settings = config.attack or AttackConfig()
    planner = InsertionPlanner(task, embeddings, settings)
    perturber = Perturber(reader, embeddings, settings)
    generator = KeyedGenerator()
    key = fingerprint_of([questions, settings, config.seed, config.data.seq_len, float(embeddings.double().sum())])[:16]
    order = sorted(range(len(questions)), key=lambda index: len(questions[index].context))
    batches = {
        journal / f"{key}-{start}.json": order[start : start + settings.rows]
        for start in range(0, len(order), settings.rows)
    }

    def plan(index: int) -> Insertion | None:
        return planner.plan(questions[index], generator("attack", config.seed, index))

    def attack_batch(indices: list[int]) -> list[tuple[int, float, list[int]]]:
        """For each question that can be attacked: its index, the true answer's log-probability, and the tokens."""
        insertions = {index: insertion for index in indices if (insertion := plan(index))}
        if not insertions:
            return []
        found = perturber.attack(list(insertions.values()))
        return [(index, log_prob, tokens) for index, (log_prob, tokens) in zip(insertions, found, strict=True)]

    def attack_own_batches() -> bool:
        """Whether this rank finished its share."""
        own = pending[collective.rank :: collective.size]
        with closing(ProgressDisplay("Attacking", len(own), config.monitoring.log_every, collective.rank == 0)) as bar:
            for path in own:
                if stops.due(None, config.train.time_limit):
                    return False
                write_atomically(path, json.dumps(attack_batch(batches[path])))
                bar.advance(1)
        return True

    collective.run_on_rank0(lambda: make_folder(journal))
    pending = collective.run_on_rank0(lambda: [path for path in batches if not path.exists()])
    if len(pending) < len(batches):
        logger.info("%d of %d batches are already attacked.", len(batches) - len(pending), len(batches))
    if not all(collective.all_gather_result(attack_own_batches)):
        stops.stopped = True
        return None
    results = collective.run_on_rank0(lambda: [entry for path in batches for entry in json.loads(path.read_text())])
    attacked, changed = list(questions), [False] * len(questions)
    for index, _, tokens in results:
        insertion = plan(index)
        assert insertion
        attacked[index], changed[index] = insertion.attacked([planner.words[token] for token in tokens]), True
    if spared := len(questions) - len(results):
        logger.warning(
            "%d of %d questions have no answer that fits in a window, and are left as they are.", spared, len(questions)
        )
    return Attacked(attacked, changed, -fmean([log_prob for _, log_prob, _ in results] or [0]))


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
    task = collective.run_on_all(lambda: open_task(QATask, model, overrides, data, out, inherit=True))
    questions = collective.run_on_all(lambda: task.load(Files(data)))
    task = task.for_scoring(questions)
    task.report_truncation(questions[:limit], data)
    questions = questions[:limit]
    reader = collective.run_on_all(lambda: task.runner(world))
    attacked = attack_questions(task, reader, questions, journal, collective, stops)
    if attacked is None:
        return None
    collective.run_on_rank0(
        lambda: write_result(out, json.dumps(in_squad_layout(attacked.questions), ensure_ascii=False))
    )
    collective.run_on_rank0(lambda: _remove_journal(journal))

    def score(items: list[Question]) -> dict[str, float]:
        return task.scores(items, task.predict(reader, items))

    clean = {f"clean_{name}": value for name, value in score(questions).items()}
    return {"questions": len(questions), "attacked": sum(attacked.changed), **clean, **score(attacked.questions)}


def _remove_journal(journal: Path) -> None:
    """Only the batches: a folder of that name may have been there before, with the user's files."""
    for path in journal.glob("[0-9a-f]" * 16 + "-*.json"):
        path.unlink()
    with suppress(OSError):
        journal.rmdir()
