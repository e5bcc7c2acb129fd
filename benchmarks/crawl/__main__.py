"""python -m benchmarks.crawl --files TEXT... --tokenizer FOLDER --task FILE [--megabytes 100 1000]

Each measurement is a process of its own with one thread, and is given in CPU seconds.
"""

import argparse
import json
import os
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from benchmarks.crawl.cases import datatroves, ours, write_crawl, write_real


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--files", nargs="+", required=True)
    parser.add_argument("--tokenizer", type=Path, required=True, help="A folder with a tokenizer.json.")
    parser.add_argument("--task", required=True, help="A file to decontaminate against.")
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000])
    arguments = parser.parse_args()
    os.environ |= {"RAYON_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

    def alone(work, *inputs):
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(work, *inputs).result()

    def measure(label, work, folder, task=None):
        result = alone(work, folder, out := folder.with_name("out"), arguments.tokenizer / "tokenizer.json", task)
        print(json.dumps({"case": label} | result), flush=True)
        shutil.rmtree(out)

    for size in (0, *arguments.megabytes):
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, "in")).mkdir()
            if size:
                alone(write_crawl, arguments.files, folder, size)
                measure(f"{size} MB, deduplicated and decontaminated", ours, folder, arguments.task)
            else:
                alone(write_real, arguments.files, folder)
                measure("the files, tokenised", ours, folder)
                measure("the files, tokenised by datatrove", datatroves, folder)


if __name__ == "__main__":
    main()
