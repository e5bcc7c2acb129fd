"""Check maskwork on a GPU: speed beside transformers, losses, kernels, fast paths, layouts, NCCL and inference."""

import argparse
import os
import platform
import sys
import time
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from benchmarks.gpu_check.checks import Results, run_checks
from benchmarks.gpu_check.parts import inference, kernels, layouts, losses, methods, paths, presets, speed
from benchmarks.gpu_check.processes import Launcher
from benchmarks.gpu_check.runs import Runs
from benchmarks.gpu_check.sizes import FULL, LONG_REHEARSAL, REHEARSAL

# In order of value, which is the order in which they run.
PARTS = {
    "speed": speed.checks,
    "losses": losses.checks,
    "kernels": kernels.checks,
    "paths": paths.checks,
    "methods": methods.checks,
    "presets": presets.checks,
    "layouts": layouts.checks_on_one_gpu,
    "nccl": layouts.checks_on_ranks,
    "inference": inference.checks,
    "large": speed.large_checks,
    "eager": speed.eager_checks,
}
PACKAGES = ("torch", "triton", "deepspeed", "megatron-core", "transformers")
GIB_PER_JOB = 13
"""An allowance for a base-size model on the reference ops, which store whole attention matrices."""


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--out", type=Path, help="a new folder for results.json and the logs; by default under runs/")
    parser.add_argument("--text", type=Path, help="your documents; by default made-up ones, as long as web pages")
    parser.add_argument("--jobs", type=int, help="checks that share the GPU at a time; by default as many as fit")
    parser.add_argument("--timeout", type=float, default=600, help="seconds after which a process fails (600)")
    rehearsals = parser.add_argument_group("rehearsals", "Tiny sizes on simulated GPUs. They need the dev extra.")
    rehearsals.add_argument("--rehearse", dest="rehearsal", action="store_const", const=REHEARSAL, help="one family")
    rehearsals.add_argument(
        "--rehearse-all", dest="rehearsal", action="store_const", const=LONG_REHEARSAL, help="every family and layout"
    )
    options = parser.parse_args(arguments)
    options.out = (options.out or Path("runs", time.strftime("gpu-check-%Y%m%d-%H%M%S"))).resolve()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part '{unknown[0]}'. Choose from: {', '.join(PARTS)}.")
    if options.out.exists():
        parser.error(f"{options.out} exists. Name a new folder, so that no earlier run is taken for this one's.")
    if options.text and not options.text.exists():
        parser.error(f"{options.text} does not exist.")
    if options.jobs is not None and options.jobs < 1:
        parser.error("--jobs must be at least 1.")
    return options


def find_gpus() -> list[dict]:
    import torch

    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    is_recent = Version(torch.version.cuda or "0") >= Version("12.9")  # FP8's block scales need that, and a Hopper.
    return [
        {"name": gpu.name, "gib": round(gpu.total_memory / 2**30), "fp8": is_recent and gpu.major == 9} for gpu in gpus
    ]


def main(arguments: list[str] | None = None) -> int:
    options = parse_options(arguments)
    rehearse = options.rehearsal is not None
    gpus = (
        [{"name": "simulated", "gib": 80, "fp8": True}] * options.rehearsal.simulated_gpus if rehearse else find_gpus()
    )
    if not gpus:
        print("torch finds no GPU here, so nothing was checked. --rehearse runs without one.", file=sys.stderr)
        return 1
    cores = len(os.sched_getaffinity(0))
    jobs = options.jobs or max(1, min(cores // 2, gpus[0]["gib"] // GIB_PER_JOB))
    options.out.mkdir(parents=True)
    launcher = Launcher(options.out, options.timeout, threads=max(1, cores // max(2, jobs)), simulated=rehearse)
    text = options.text and options.text.resolve()
    runs = Runs(launcher, options.rehearsal or FULL, len(gpus), jobs, text, gpus[0]["fp8"])

    parts = [part for part in PARTS if part in options.parts or not options.parts]
    checks = [check for part in parts for check in PARTS[part](runs)]
    versions = {package.name: package.version for package in metadata.distributions() if package.name in PACKAGES}
    versions["python"] = platform.python_version()
    setting = {"rehearsal": rehearse, "parts": parts, "gpus": gpus, "cores": cores, "versions": versions}
    results = Results(options.out / "results.json", checks, setting)
    print(f"{len(checks)} checks on {len(gpus)} x {gpus[0]['name']}. Results and logs: {options.out}", flush=True)
    if {"paths", "large"} & set(parts) and not runs.has_fp8:
        print("FP8 is not checked: it needs a Hopper GPU and CUDA 12.9 or later.", flush=True)
    run_checks(checks, results, jobs)
    print(results.summary())
    if rehearse:
        print("This was a rehearsal. It says nothing of a real GPU, and its times mean nothing.")
    return 0 if results.passed else 1


if __name__ == "__main__":
    sys.exit(main())
