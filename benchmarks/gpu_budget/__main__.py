"""What a step of each base preset asks of one H100 of eight, counted without a GPU, and its modelled speed.

python -m benchmarks.gpu_budget [--json] [PRESET]...
"""

import argparse
import json
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.gpu_budget.counts import count
from benchmarks.gpu_budget.host_time import time_host
from benchmarks.gpu_budget.modelled import count_attention_instructions, model_speeds
from benchmarks.gpu_budget.one_rank import prepare_corpus

PRESETS = ("bert-base", "t5-base", "xlnet-base", "gpt-small", "modernbert-base", "smollm2-135m", "llama-1b")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=PRESETS)
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    # Each measurement changes its process for good.
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as processes:
        corpus = prepare_corpus(Path(scratch))
        results = processes.submit(count, arguments.presets, corpus).result()
        times = processes.submit(time_host, results, corpus).result()
        instructions = processes.submit(count_attention_instructions).result()
        speeds = processes.submit(model_speeds, arguments.presets, corpus, instructions).result()
    for preset, figures in results.items():
        figures |= times[preset] | speeds.get(preset, {})
    if arguments.json:
        print(json.dumps(results, indent=1))
        return
    print(" " * 40 + "".join(f"{preset:>17}" for preset in results))
    names = {
        name: None for figures in results.values() for name, value in figures.items() if not isinstance(value, dict)
    }
    for name in names:
        cells = (f"{figures[name]:17,}" if name in figures else " " * 17 for figures in results.values())
        print(f"{name:40}" + "".join(cells))


if __name__ == "__main__":
    main()
