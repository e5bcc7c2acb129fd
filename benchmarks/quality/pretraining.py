"""Pretraining for a set time, here and in the Trainer, and scoring both with the same code and the same masks."""

import shutil
import statistics
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import maskwork
from benchmarks.common import history
from benchmarks.quality import trainer
from benchmarks.quality.plan import BASELINES, LENGTH, MASK_RATES, RECIPES, ROWS, SHAPE, Recipe, Study
from maskwork.config import train_settings
from maskwork.distributed.context import init_distributed
from maskwork.runs.directory import CheckpointDir
from maskwork.runs.models import open_model
from maskwork.tasks.evaluation import evaluate_pairs
from maskwork.tasks.likelihood import evaluate_lm

_PAUSE = 2
"""Seconds between two steps beyond which the run must have been stopped and resumed."""
_WARMING_UP = 0.1
"""The share of a trial run that is not timed."""

Results = dict[str, dict[str, Any]]


def our_recipe(study: Study, name: str) -> Results:
    recipe = RECIPES[name]

    def trial() -> int:
        run = _train(study, f"{name}-trial", recipe, study.sizes.timed_steps)
        return _steps_that_fit(study, _clock(run))

    return {name: _ours(study, name, recipe, study.kept(f"{name}-steps", trial))}


def baseline(study: Study, family: str) -> Results:
    """The Trainer for the set time, and then its recipe in maskwork for as many steps."""
    recipe, name = BASELINES[family], f"{family}-trainer"
    # The Trainer takes its model's configuration, and its tokenizer, from an export.
    shape = export(_train(study, f"{family}-shape", recipe, steps=2))

    def train(out: Path, steps: int, every: int) -> list[float]:
        shutil.rmtree(out, ignore_errors=True)
        return trainer.pretrain(shape, study.folder / "train.jsonl", out, MASK_RATES[family], steps, every)

    def trial() -> int:
        return _steps_that_fit(study, train(study.folder / f"{name}-trial", *[study.sizes.timed_steps] * 2))

    steps = study.kept(f"{name}-steps", trial)
    out, every = study.folder / name, _every(study, steps)
    clock = study.kept(f"{name}-clock", lambda: train(out, steps, every))
    saved = {step: out / f"checkpoint-{step}" for step in _saved_steps(steps, every)}
    theirs = study.kept(name, lambda: _scored(study, saved, clock, saved[steps]))
    return {name: theirs, f"{family}-same": _ours(study, f"{family}-same", recipe, steps)}


def export(run: Path) -> Path:
    if not (out := run.with_name(f"{run.name}-export")).exists():
        maskwork.load(run).export(out)
    return out


def _ours(study: Study, name: str, recipe: Recipe, steps: int) -> dict[str, Any]:
    def train_and_score() -> dict[str, Any]:
        every = _every(study, steps)
        run = _train(study, name, recipe, steps, f"checkpoint.keep_every={every}")
        saved = {step: CheckpointDir(run).path(step) for step in _saved_steps(steps, every)}
        return _scored(study, saved, _clock(run), export(run))

    return study.kept(name, train_and_score)


def _train(study: Study, name: str, recipe: Recipe, steps: int, *more: str) -> Path:
    def rows_of(length: int) -> dict[str, Any]:
        rows = ROWS * LENGTH // length
        return {"data": {"seq_len": length}, "batch": {"global_size": rows, "micro_size": rows}}

    (_, first), *later = recipe.lengths
    phases = [{"after_step": round(share * steps)} | rows_of(length) for share, length in later]
    run = (f"data.train={study.folder / 'corpus'}", f"out={study.folder / name}", f"train.steps={steps}")
    quiet = ("train.valid_every=0", "checkpoint.every=0", "monitoring.port=0")
    return maskwork.train(rows_of(first) | {"phases": phases}, *SHAPE, *recipe.settings, *run, *quiet, *more).out


def _clock(run: Path) -> list[float]:
    """The seconds of training by the end of each step, with logging and saving, as the Trainer's are counted."""
    lines = history(run)
    gaps = ((line["time"] - before["time"], line["step_seconds"]) for before, line in pairwise(lines))
    return list(accumulate((gap if gap < own + _PAUSE else own for gap, own in gaps), initial=lines[0]["step_seconds"]))


def _steps_that_fit(study: Study, clock: list[float]) -> int:
    timed = clock[int(_WARMING_UP * len(clock)) :]
    return max(10, round(study.sizes.seconds / statistics.fmean(end - start for start, end in pairwise(timed))))


def _every(study: Study, steps: int) -> int:
    return -(-steps // study.sizes.points)


def _saved_steps(steps: int, every: int) -> list[int]:
    return [*range(every, steps, every), steps]


def _scored(study: Study, saved: dict[int, Path], clock: list[float], exported: Path) -> dict[str, Any]:
    """The held-out loss of each saved model, and BLiMP for the last."""
    last = open_model(saved[len(clock)])
    settings = [f"data.seq_len={LENGTH}", *["objective.mask_rate=0.15"] * (last.config.family in MASK_RATES)]
    with init_distributed(train_settings({})) as world:
        losses = [
            evaluate_lm(str(model), str(study.folder / "held-out.jsonl"), settings, world) for model in saved.values()
        ]
        blimp = evaluate_pairs(
            last.name, str(study.data / "zero_shot/blimp"), ["task.rows=128"], world, study.sizes.pairs
        )
    # Diffusion's `loss` is its bound. The others' `text_loss` leaves out the tokens that were not hidden.
    key = "loss" if losses[-1].get("likelihood") == "bound" else "text_loss"
    return {
        "export": exported.relative_to(study.folder).as_posix(),
        "parameters": sum(spec.size for spec in last.specs.values()),
        "tokens": [step * ROWS * LENGTH for step in saved],
        "seconds": [clock[step - 1] for step in saved],
        "losses": [each[key] for each in losses],
        "objective": losses[-1]["objective"],
        "bits_per_byte": losses[-1].get("bits_per_byte"),
        "blimp": blimp["accuracy"],
    }
