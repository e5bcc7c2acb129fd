"""Each preset as it stands, on one GPU's share of its batch: its speed, its memory, and its first step's loss."""

import json
import statistics
import urllib.request
from functools import partial
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.gpu_check.checks import Check, Figures
from benchmarks.gpu_check.history import History, compare, read_history, require_sound, tokens_per_second
from benchmarks.gpu_check.parts.losses import PLAIN
from benchmarks.gpu_check.runs import Runs

GPUS_IN_A_NODE = 8


def share_of_batch(runs: Runs, preset: str) -> int:
    """Rows for one GPU, when as many of a node's GPUs as divide the batch train together."""
    rows = runs.settings(preset).batch.global_size
    return rows // max(gpus for gpus in range(1, GPUS_IN_A_NODE + 1) if rows % gpus == 0)


def _time(runs: Runs, preset: str) -> tuple[History, Figures]:
    sizes, folder = runs.sizes, runs.folder(preset)
    steps = sizes.warm_up_steps + sizes.timed_steps
    rows = share_of_batch(runs, preset)
    with runs.start(preset, preset, sizes.preset_backend, f"batch.global_size={rows}") as process:
        process.wait_until(lambda: len(read_history(folder)) >= steps)
        metrics = _scrape(folder)
        (folder / "STOP").touch()
        process.wait()
    history = read_history(folder)
    require_sound(history, max(steps, len(history)))
    timed = history[sizes.warm_up_steps : steps]
    seconds = statistics.median(line["step_seconds"] for line in timed)
    # The metric is of the latest step alone, whose FLOPs are about those of any other.
    seconds_at_peak = metrics["maskwork_model_flops_utilization_ratio"] * metrics["maskwork_step_duration_seconds"]
    return history, {
        "step_seconds": seconds,
        "tokens_per_second": tokens_per_second(history[:steps], sizes.timed_steps),
        "share_of_peak_flops": seconds_at_peak / seconds,
        "peak_gib": metrics["maskwork_memory_bytes/device_peak"] / 2**30,
        "rows": rows,
    }


def _scrape(run: Path) -> dict[str, float]:
    """A live run's Prometheus samples, by name and labels' values."""
    address = json.loads((run / "prometheus-targets.json").read_text())[0]["targets"][0]
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(f"http://{address}/metrics", timeout=60) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples]
    return {"/".join([sample.name, *sample.labels.values()]): sample.value for sample in samples}


def _first_reference_step(runs: Runs, preset: str) -> Figures:
    """The same batch on the reference ops, in micro-batches small enough to share the GPU."""
    name, rows = f"{preset}-first-step", share_of_batch(runs, preset)
    micro_size = max(size for size in range(1, 5) if rows % size == 0)
    settings = (f"batch.global_size={rows}", f"batch.micro_size={micro_size}", "train.stop_at=1", *PLAIN)
    history = runs.once(name, lambda: runs.train(name, preset, "reference", *settings))
    require_sound(history, 1)
    return {"loss": history[0]["loss"], "grad_norm": history[0]["grad_norm"]}


def _as_it_stands(runs: Runs, preset: str) -> Figures:
    history, figures = _time(runs, preset)
    return figures | compare(history[:1], [_first_reference_step(runs, preset)], fields=("loss", "grad_norm"))


def checks(runs: Runs) -> list[Check]:
    references = [
        Check(f"presets/{preset}/reference", partial(_first_reference_step, runs, preset), shares_gpu=True)
        for preset in runs.sizes.presets
    ]
    return references + [
        Check(f"presets/{preset}", partial(_as_it_stands, runs, preset), shares_gpu=False)
        for preset in runs.sizes.presets
    ]
