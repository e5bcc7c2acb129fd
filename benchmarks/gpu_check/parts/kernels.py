"""Every Triton kernel against the reference. Each group of cases is a process, so that they compile in parallel."""

from functools import partial

from benchmarks.gpu_check.checks import Check, CheckFailed, Figures
from benchmarks.gpu_check.runs import Runs

GROUPS = ("xlnet-attention", "t5-attention", "plain-attention", "grouped-attention", "projected-attention", "rows")


def _compare(runs: Runs, precision: str, group: str) -> Figures:
    size = "tiny" if runs.sizes.tiny_kernels else "full"
    name = f"kernels-{precision}-{group}"
    problems = runs.launcher.ask(name, "benchmarks.gpu_check.kernel_cases", precision, group, size)
    if wrong := [f"{case}: {problem}" for case, problem in problems.items() if problem]:
        raise CheckFailed("\n".join([f"{len(wrong)} of {len(problems)} cases differ from the reference.", *wrong]))
    if not problems:
        raise CheckFailed("No case ran.")
    return {"cases": len(problems)}


def checks(runs: Runs) -> list[Check]:
    return [
        Check(f"kernels/{precision}/{group}", partial(_compare, runs, precision, group), shares_gpu=True)
        for precision in runs.sizes.kernel_precisions
        for group in GROUPS
    ]
