"""ZeRO, offload, fp16, a resume, and several ranks over NCCL each give the losses of the reference run."""

from functools import partial
from itertools import takewhile
from typing import NamedTuple

from benchmarks.gpu_check.checks import Check, CheckFailed, Figures
from benchmarks.gpu_check.history import compare, require_applied, require_learning
from benchmarks.gpu_check.parts.losses import EXPERTS, MUON, compare_with_reference, reference_run, short_run
from benchmarks.gpu_check.runs import Runs
from benchmarks.gpu_check.sizes import Sizes

ONE_GPU = {"zero2": ["parallel.zero=2"], "zero3": ["parallel.zero=3"], "offload": ["parallel.offload=true"]}


class Layout(NamedTuple):
    ranks: int
    settings: tuple[str, ...]
    variant: tuple[str, ...] = ()
    """Settings that change the losses, and so are the reference run's too."""


ON_RANKS = {
    "zero1": Layout(2, ("parallel.zero=1",)),
    "tensor": Layout(2, ("parallel.tensor=2", "parallel.sequence=true")),
    "pipeline": Layout(2, ("parallel.pipeline=2",)),
    "zero2": Layout(2, ("parallel.zero=2",)),
    "zero3": Layout(2, ("parallel.zero=3",)),
    "graphs": Layout(2, ("parallel.zero=1", "train.graphs=on")),
    "muon": Layout(2, ("parallel.zero=1",), (MUON,)),
    "all": Layout(8, ("parallel.tensor=2", "parallel.pipeline=2")),
    "context": Layout(2, ("parallel.context=2",)),
    "interleave": Layout(2, ("parallel.pipeline=2", "parallel.interleave=2")),
    "expert": Layout(2, ("parallel.expert=2",), EXPERTS),
    "expert-context-tensor": Layout(8, ("parallel.expert=2", "parallel.context=2", "parallel.tensor=2"), EXPERTS),
}


def preset_for(sizes: Sizes, layout: Layout) -> str:
    return sizes.encoder if layout.variant == EXPERTS else sizes.layout_presets[0]


def _layout(runs: Runs, preset: str, layout: str, *arguments: str) -> Figures:
    history = runs.train(f"{preset}-{layout}", preset, runs.sizes.layout_backend, *short_run(runs, preset), *arguments)
    return compare_with_reference(runs, preset, history)


def _on_ranks(runs: Runs, preset: str, name: str) -> Figures:
    ranks, settings, variant = ON_RANKS[name]
    arguments = (*short_run(runs, preset), *settings, *variant)
    history = runs.train_on_ranks(ranks, f"{preset}-nccl-{name}", preset, runs.sizes.layout_backend, *arguments)
    figures = compare_with_reference(runs, preset, history, *variant)
    return {"ranks": ranks, "gpus": ranks if ranks <= runs.gpus else 1} | figures


def _resume(runs: Runs, preset: str) -> Figures:
    name, halfway = f"{preset}-resume", runs.sizes.compared_steps // 2
    before = runs.train(
        name, preset, runs.sizes.layout_backend, *short_run(runs, preset), f"train.stop_at={halfway}", keep=True
    )
    after = runs.train(name, preset, runs.sizes.layout_backend, *short_run(runs, preset))
    # A run that began again would have the same losses, but other step times.
    if len(before) != halfway or after[:halfway] != before:
        raise CheckFailed(f"The second start did not resume from step {halfway}.")
    return compare_with_reference(runs, preset, after)


def _fp16(runs: Runs, preset: str) -> Figures:
    """fp16 finds its loss scale by skipping steps, so here alone some may be skipped, and the run is longer."""
    needed = runs.sizes.compared_steps
    settings = (*short_run(runs, preset), "train.precision=fp16", f"train.stop_at={4 * needed}")
    history = runs.train(f"{preset}-fp16", preset, runs.sizes.layout_backend, *settings)
    applied = [line for line in history if not line.get("skipped")]
    if len(applied) < 2 * needed:
        raise CheckFailed(f"Only {len(applied)} of {4 * needed} steps were applied.")
    for line in applied:
        require_applied(line)
    require_learning(history)
    # Up to and including the first skipped step, the weights are those of the reference run.
    comparable = min(needed, 1 + len(list(takewhile(lambda line: not line.get("skipped"), history))))
    figures = compare(history[:comparable], reference_run(runs, preset)[:comparable], fields=("loss",))
    return figures | {"skipped_steps": len(history) - len(applied), "loss_scale": history[-1]["loss_scale"]}


def checks_on_one_gpu(runs: Runs) -> list[Check]:
    checks = []
    for preset in runs.sizes.layout_presets:
        measures = {name: partial(_layout, runs, preset, name, *settings) for name, settings in ONE_GPU.items()}
        measures |= {"resume": partial(_resume, runs, preset), "fp16": partial(_fp16, runs, preset)}
        checks += [Check(f"layouts/{preset}/{name}", measure, shares_gpu=True) for name, measure in measures.items()]
    return checks


def checks_on_ranks(runs: Runs) -> list[Check]:
    presets = {layout: preset_for(runs.sizes, ON_RANKS[layout]) for layout in runs.sizes.nccl_layouts}
    return [
        Check(f"nccl/{preset}/{layout}", partial(_on_ranks, runs, preset, layout), shares_gpu=False)
        for layout, preset in presets.items()
    ]
