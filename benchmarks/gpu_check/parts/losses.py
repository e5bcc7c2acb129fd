"""Each preset's model learns through the Triton kernels as it does through the reference ops."""

import re
from functools import partial

from benchmarks.gpu_check.checks import Check, Figures
from benchmarks.gpu_check.history import History, compare, require_learning, require_sound
from benchmarks.gpu_check.runs import Runs

PLAIN = ("train.graphs=off", "data.workers=0")
"""Turns off the fast paths that do not belong to a back end."""
MUON = "optimizer.name=muon"
EXPERTS = ("model.experts=4", "model.experts_per_token=2")
_HIGH_RATE = 5e-4


def short_run(runs: Runs, preset: str) -> list[str]:
    """Settings for a few small steps. The presets' own warm-up would leave the weights all but unchanged."""
    steps = runs.sizes.compared_steps
    # A high rate that is reached too soon makes the loss jump about, and magnifies rounding. ELMo's does so even under
    # its own recipe, for some dozens of steps.
    warmup = (20 if runs.settings(preset).optimizer.lr > _HIGH_RATE else 2) * steps
    return [
        f"batch.global_size={runs.sizes.compared_rows}",
        "batch.micro_size=2",
        f"optimizer.warmup={warmup}",
        f"train.stop_at={steps}",
        f"train.valid_every={steps // 2}",
        "train.valid_batches=1",
    ]


def reference_run(runs: Runs, preset: str, *variant: str) -> History:
    """The short run on one GPU and the plain paths, which all other short runs of this variant must match."""
    name = "-".join([preset, *(re.findall(r"\w+", setting)[-1] for setting in variant), "reference"])
    plain = (*PLAIN, *(["optimizer.muon_precision=fp32"] if MUON in variant else []))
    history = runs.once(name, lambda: runs.train(name, preset, "reference", *short_run(runs, preset), *plain, *variant))
    require_sound(history, runs.sizes.compared_steps)
    return history


def kernel_run(runs: Runs, preset: str) -> History:
    """The short run on the kernels, with the default paths. Its checkpoint is kept if later checks use its model."""
    name, backend, keep = f"{preset}-kernels", runs.sizes.preset_backend, preset in runs.sizes.inference
    return runs.once(name, lambda: runs.train(name, preset, backend, *short_run(runs, preset), keep=keep))


def compare_with_reference(runs: Runs, preset: str, history: History, *variant: str) -> Figures:
    require_sound(history, runs.sizes.compared_steps)
    require_learning(history)
    return compare(history, reference_run(runs, preset, *variant))


def _through_kernels(runs: Runs, preset: str) -> Figures:
    return compare_with_reference(runs, preset, kernel_run(runs, preset))


def checks(runs: Runs) -> list[Check]:
    return [
        Check(f"losses/{preset}", partial(_through_kernels, runs, preset), shares_gpu=True)
        for preset in runs.sizes.presets
    ]
