"""Our runs, timed as the Trainer's are, and exported so that transformers can score them."""

import shutil
from typing import Any

import maskwork
from benchmarks.quality import trainer
from benchmarks.quality.recipes import Recipe
from benchmarks.quality.study import Study
from maskwork.runs.directory import CheckpointDir

Run = dict[str, Any]
"""`models` are folders in the study's; `seconds` and `tokens` are what each had taken."""


def run(study: Study, name: str, recipe: Recipe, points: int = 1, seed: int = 0) -> Run:
    return dict(study.kept(name, lambda: _train(study, name, recipe, points, seed)))


def scored(study: Study, run: Run, books: str = "test") -> Run:
    """With each model's loss in transformers."""

    def losses() -> list[float]:
        text, scale = study.folder / f"{books}.jsonl", study.sizes.scale
        return [trainer.held_out_loss(study.folder / model, text, scale) for model in run["models"]]

    return run | {"losses": study.kept(f"{books}/{run['models'][-1]}-of-{len(run['models'])}", losses)}


def saved_steps(steps: int, points: int) -> list[int]:
    """Evenly spaced, but for the last."""
    every = -(-steps // points)
    return [*range(every, steps, every), steps]


def recorded(study: Study, models: dict[int, str], clock: list[float]) -> Run:
    """From the models by their step, and the seconds of training by the end of each step."""
    scale = study.sizes.scale
    return {
        "models": list(models.values()),
        "seconds": [clock[step - 1] for step in models],
        "tokens": [step * scale.rows * scale.length for step in models],
    }


def _train(study: Study, name: str, recipe: Recipe, points: int, seed: int) -> Run:
    scale, out, clock = study.sizes.scale, study.folder / name, list[float]()
    steps = saved_steps(recipe["train"]["steps"], points)

    def on_step(line: dict[str, Any]) -> None:
        now = scale.now()
        clock.extend([now] if clock else [now - line["step_seconds"], now])

    own = {
        # On a CPU the rank makes its own rows, so that their time counts.
        "data": {"train": str(study.folder / "corpus"), "workers": 0 if scale.device == "cpu" else "auto"},
        "seed": seed,
        "train": {"valid_every": 0, "device": scale.device},
        "checkpoint": {"every": 0, "keep_every": steps[0]},
        "monitoring": {"port": 0},
    }
    shutil.rmtree(out, ignore_errors=True)  # A resumed run would have half a clock.
    maskwork.train(recipe, own, f"out={out}", on_step=on_step)
    if recipe.get("objective") == {"name": "causal_lm"}:  # An encoder does not export until it has been turned.
        steps = [step for step in steps if step > recipe["phases"][0]["after_step"]]
    models = {step: f"{name}/export-{step}" for step in steps}
    for step, model in models.items():
        maskwork.load(CheckpointDir(out).path(step)).export(study.folder / model)
    return recorded(study, models, [now - clock[0] for now in clock[1:]])
