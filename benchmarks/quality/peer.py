"""The runs to beat: transformers' Trainer, at the best rate that a search finds."""

import shutil

from benchmarks.quality import pretraining, recipes, trainer
from benchmarks.quality.pretraining import Run
from benchmarks.quality.study import Study

_MOST_RATES = 6


def search(study: Study, kind: str) -> dict[float, float]:
    """The final loss at each rate. It is halved and doubled until the best has a worse one on each side."""
    losses: dict[float, float] = {}
    best = study.sizes.scale.rate
    while len(losses) < _MOST_RATES and (left := [each for each in (best, best / 2, best * 2) if each not in losses]):
        tried = run(study, kind, left[0])
        [losses[left[0]]] = pretraining.scored(study, tried | {"models": tried["models"][-1:]}, "search")["losses"]
        best = min(losses, key=losses.__getitem__)
    return dict(sorted(losses.items()))


def run(study: Study, kind: str, rate: float, seed: int = 0) -> Run:
    scale, name = study.sizes.scale, f"{kind}-trainer-{rate:g}-{seed}"

    def train() -> Run:
        # The Trainer takes its model's configuration, and its tokenizer, from an export.
        one_step = recipes.trainers(kind, scale, rate) | {"train": {"steps": 1}}
        [shape] = pretraining.run(study, f"{kind}-shape", one_step)["models"]
        steps = pretraining.saved_steps(scale.steps, study.sizes.points)
        shutil.rmtree(out := study.folder / name, ignore_errors=True)
        clock = trainer.pretrain(study.folder / shape, study.folder / "train.jsonl", out, scale, rate, seed, steps[0])
        return pretraining.recorded(study, {step: f"{name}/checkpoint-{step}" for step in steps}, clock)

    return dict(study.kept(name, train))
