"""Rounds of attacking a reader and retraining it on what was found."""

import json
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from maskwork.config import HardenConfig
from maskwork.distributed.context import DistContext
from maskwork.distributed.stopping import StopRequests
from maskwork.errors import UserError
from maskwork.inference.runner import Runner
from maskwork.io.files import lock_folder, refuse_to_overwrite, write_atomically
from maskwork.runs.models import HARDENING
from maskwork.tasks.adversarial.attacking import attack_questions
from maskwork.tasks.base import Files, fingerprint_of
from maskwork.tasks.finetuning import task_inputs
from maskwork.tasks.qa import QATask
from maskwork.tasks.registry import open_task
from maskwork.tasks.squad import Question
from maskwork.training.run import run_task

logger = logging.getLogger(__name__)


def harden(
    model: str, train: str, valid: str, out: Path, overrides: Sequence[str], world: DistContext, stops: StopRequests
) -> dict[str, Any]:
    """Each round is a run in `out`, and `out` itself stands for the last one's model. The same command resumes."""
    collective = world.collective
    overrides = ["task.epochs=1", "batch.global_size=16", "optimizer.lr=3e-5", *overrides]
    task = collective.run_on_all(lambda: open_task(QATask, model, overrides, train, out, inherit=True))
    questions = collective.run_on_all(lambda: task.load(Files(train)))
    all_held_out = collective.run_on_all(lambda: task.load(Files(valid)))
    task.report_overlap(questions, all_held_out)
    task.report_truncation(questions, train)
    held_out = all_held_out[: task.settings.valid_limit]

    def open_round(start: str | Path, run: Path) -> tuple[QATask, Runner]:
        task = open_task(QATask, start, overrides, train, run, inherit=True).for_training(questions, all_held_out)
        return task, task.runner(world)

    task, reader = collective.run_on_all(lambda: open_round(model, out / "round-1"))
    settings = task.config.harden or HardenConfig()
    rounds = list[dict[str, Any]]()
    gathered = list[Question]()
    identity = fingerprint_of([model, questions, task.config.attack, settings.share, task.config.seed])
    with ExitStack() as held:
        collective.run_on_rank0(lambda: _claim(out, identity, held))
        for number in range(1, settings.rounds + 1):
            drawn = np.random.default_rng([task.config.seed, number]).permutation(len(questions))
            subset = [questions[index] for index in sorted(drawn[: max(1, round(settings.share * len(questions)))])]
            logger.info("Round %d: attacking %d questions.", number, len(subset))
            attacked = attack_questions(task, reader, subset, out / f"attacks-{number}", collective, stops)
            if attacked is None:
                return {"stopped_by": stops.reason or "another rank", "rounds": rounds}
            if rounds and settings.threshold is not None and attacked.reader_loss < settings.threshold:
                logger.info("The reader's loss on fresh attacks is %.3f, below the threshold.", attacked.reader_loss)
                break
            gathered += [*subset, *compress(attacked.questions, attacked.changed)]
            count, inputs = task_inputs(task, gathered, held_out)
            # The clean score need not rise, so the round's model is its last, not its best.
            summary = run_task(task.config, count, replace(inputs, best_score=None), world, stops)
            if summary.stopped_by:
                return {"stopped_by": summary.stopped_by, "rounds": rounds}
            rounds.append(
                {
                    "round": number,
                    "attacked": sum(attacked.changed),
                    "attack_loss": attacked.reader_loss,
                    "clean_before": summary.first_scores,
                    "clean_after": summary.last_scores,
                }
            )
            run = task.config.out
            record = json.dumps({"identity": identity, "model": run.name, "rounds": rounds}, indent=1)
            collective.run_on_rank0(partial(write_atomically, out / HARDENING, record))
            task, reader = collective.run_on_all(partial(open_round, run, out / f"round-{number + 1}"))
    return {"stopped_by": None, "rounds": rounds}


def _claim(out: Path, identity: str, held: ExitStack) -> None:
    """Lock the folder, which must be new or hold the same hardening."""
    if not (out / HARDENING).is_file():
        refuse_to_overwrite(out)
    held.enter_context(lock_folder(out))
    if not (out / HARDENING).is_file():
        write_atomically(out / HARDENING, json.dumps({"identity": identity, "model": None, "rounds": []}))
    elif json.loads((out / HARDENING).read_text()).get("identity") != identity:
        raise UserError(f"{out} holds the hardening of another model, file or attack. Choose another --out.")
