"""`embed` and `generate` beside transformers, on a short run's export. The results must agree; any ratio passes."""

import shutil
from functools import partial

from benchmarks.gpu_check.checks import Check, CheckFailed, Figures
from benchmarks.gpu_check.parts.losses import kernel_run
from benchmarks.gpu_check.runs import Runs

LEAST_AGREEMENT = {"fp32": {"cosine": 0.9999, "same_texts": 0.9}, "bf16": {"cosine": 0.99, "same_texts": 0.5}}
"""Of the worst vector with transformers', and the share of equal greedy texts. Rounding can turn a near tie."""


def judge(figures: Figures, precision: str) -> Figures:
    for kind, least in LEAST_AGREEMENT[precision].items():
        for key in (key for key in figures if key.endswith(kind)):
            if not figures[key] >= least:
                raise CheckFailed(f"The results differ from transformers': {key} is {figures[key]}, under {least}.")
    return figures


def _export(runs: Runs, preset: str) -> str:
    kernel_run(runs, preset)
    run, export = runs.folder(f"{preset}-kernels"), runs.folder(f"{preset}-export")
    with runs.launcher.start(export.name, "maskwork", "export", run, "--out", export) as process:
        process.wait()
    shutil.rmtree(run / "checkpoints")
    return str(export)


def _measure(runs: Runs, preset: str, precision: str) -> Figures:
    sizes, export = runs.sizes, runs.once(f"{preset}-export", partial(_export, runs, preset))
    arguments = (export, precision, sizes.inference_texts, sizes.new_tokens, runs.settings(preset).data.seq_len)
    name = f"{preset}-inference-{precision}"
    figures = runs.launcher.ask(name, "benchmarks.gpu_check.time_inference", *arguments)
    lines = runs.folder(f"{name}.log").read_text(errors="replace").splitlines()
    if fallbacks := [line for line in lines if "SELF-CHECK FAILED" in line or "Decoding under a CUDA graph" in line]:
        raise CheckFailed("\n".join(fallbacks))
    return judge(figures, precision)


def checks(runs: Runs) -> list[Check]:
    return [
        Check(f"inference/{preset}/{precision}", partial(_measure, runs, preset, precision), shares_gpu=False)
        for preset in runs.sizes.inference
        for precision in runs.sizes.inference_precisions
    ]
