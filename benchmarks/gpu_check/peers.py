"""The step time of the same model and batch in transformers, eager and compiled. Any ratio passes, once measured."""

import math
from functools import partial

from benchmarks.gpu_check.checks import Check, CheckFailed, Figures
from benchmarks.gpu_check.presets import share_of_batch, timed_run
from benchmarks.gpu_check.runs import Runs

LARGEST_MICRO_BATCH = 64


def _time_peer(runs: Runs, preset: str, mode: str, largest_micro_batch: int) -> Figures:
    _, ours = timed_run(runs, preset)
    arguments = (runs.folder(preset), mode, largest_micro_batch, runs.sizes.warm_up_steps, runs.sizes.timed_steps)
    theirs = runs.launcher.ask(f"{preset}-{mode}", "benchmarks.gpu_check.time_peer", *arguments)
    if not all(map(math.isfinite, theirs["losses"])):
        raise CheckFailed(f"The losses of transformers are not finite: {theirs['losses']}")
    return {"our_speed_up": theirs["step_seconds"] / ours["step_seconds"]} | theirs


def _eager(runs: Runs, preset: str) -> Figures:
    largest = min(LARGEST_MICRO_BATCH, share_of_batch(runs, preset))
    return runs.once(f"{preset}-eager", partial(_time_peer, runs, preset, "eager", largest))


def _compiled(runs: Runs, preset: str) -> Figures:
    """Starts from the micro-batch that fitted the eager model, as each further try would compile again."""
    return _time_peer(runs, preset, "compiled", _eager(runs, preset)["micro_size"])


def eager_checks(runs: Runs) -> list[Check]:
    return [Check(f"eager/{name}", partial(_eager, runs, name), shares_gpu=False) for name in runs.sizes.peer_presets]


def compiled_checks(runs: Runs) -> list[Check]:
    return [
        Check(f"compiled/{name}", partial(_compiled, runs, name), shares_gpu=False) for name in runs.sizes.peer_presets
    ]
