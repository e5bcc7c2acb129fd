"""Each fast path, when it is forced, gives the losses of the plain one. A forced path cannot fall back unnoticed."""

import csv
from functools import partial
from pathlib import Path

from benchmarks.gpu_check.checks import Check, Figures
from benchmarks.gpu_check.history import History, compare, read_history, require_sound
from benchmarks.gpu_check.parts.losses import PLAIN, compare_with_reference, kernel_run, short_run
from benchmarks.gpu_check.runs import Runs, made_up_documents, on_the_gpu

GRAPHS = "train.graphs=on"
PATHS = {"workers": ["data.workers=2"], "recompute": ["parallel.recompute=true"], "light": ["parallel.recompute=light"]}
"""For the presets that also train under every layout. Graphs are tried on all."""


def _forced(runs: Runs, preset: str, path: str, *settings: str) -> Figures:
    history = runs.train(f"{preset}-{path}", preset, runs.sizes.layout_backend, *short_run(runs, preset), *settings)
    return compare_with_reference(runs, preset, history)


def _fp8(runs: Runs, preset: str) -> Figures:
    """So few steps stay as close to bf16's as the other paths do."""
    settings = (*short_run(runs, preset), "train.precision=bf16", "train.fp8=true")
    history = runs.train(f"{preset}-fp8", preset, runs.sizes.layout_backend, *settings)
    return compare_with_reference(runs, preset, history)


def _examples(runs: Runs) -> Path:
    """Sentences of varying lengths, in two classes."""
    with (path := runs.folder("examples.csv")).open("w", newline="") as file:
        texts = made_up_documents(20_000, 100, spread=0.5)
        csv.writer(file).writerows([("text", "label"), *((text, "ab"[len(text) % 2]) for text in texts)])
    return path


def _fine_tuning(runs: Runs, preset: str) -> Figures:
    sizes, examples = runs.sizes, _examples(runs)
    steps = 2 * sizes.compared_steps
    kernel_run(runs, preset)

    def tuned(path: str, *settings: str) -> History:
        name = f"{preset}-classify-{path}"
        command = [
            *("finetune", "classify", runs.folder(f"{preset}-kernels"), "--train", examples, "--valid", examples),
            *("--out", runs.folder(name), *on_the_gpu(sizes.layout_backend), *settings),
            *(f"train.steps={steps}", f"batch.global_size={sizes.compared_rows}", "optimizer.lr=1e-5"),
            "task.max_length=24",  # Most batches then have one shape, and only a shape that recurs is replayed.
        ]
        with runs.judged(name, sizes.layout_backend), runs.launcher.start(name, "maskwork", *command) as process:
            process.wait()
        require_sound(history := read_history(runs.folder(name)), steps)
        return history

    return compare(tuned("graphs", GRAPHS), tuned("plain", *PLAIN), fields=("loss", "grad_norm"))


def checks(runs: Runs) -> list[Check]:
    sizes = runs.sizes
    measures = {f"{preset}/graphs": partial(_forced, runs, preset, "graphs", GRAPHS) for preset in sizes.presets}
    measures[f"{sizes.inference[0]}/graphs-fine-tuning"] = partial(_fine_tuning, runs, sizes.inference[0])
    for preset in sizes.layout_presets:
        measures |= {f"{preset}/{path}": partial(_forced, runs, preset, path, *each) for path, each in PATHS.items()}
        if runs.has_fp8:
            measures[f"{preset}/fp8"] = partial(_fp8, runs, preset)
    return [Check(f"paths/{name}", measure, shares_gpu=True) for name, measure in measures.items()]
