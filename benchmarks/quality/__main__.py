"""Pretrain small models for equal time, here and in transformers' Trainer, and measure how good they are.

Two jobs run at a time, each on one thread, so it needs two quiet cores. The same command again goes on from what is in
the folder, and ends by writing tables.md and study.png there.
"""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

from benchmarks.common import KEEP_FREED_MEMORY, print_table
from benchmarks.quality import jobs, report, texts
from benchmarks.quality.plan import REHEARSAL, Sizes, Study
from maskwork.io.files import lock_folder

CORES = 2
_NEEDED = ("novels", "zero_shot/blimp", "classification/sst2", "translation/multi30k")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder that holds {', '.join(_NEEDED)}")
    parser.add_argument("folder", type=Path, help="for the runs and the results")
    parser.add_argument("--rehearse", action="store_true", help="every job for some seconds; the figures mean nothing")
    options, started = parser.parse_args(), time.perf_counter()
    if missing := [name for name in _NEEDED if not (options.data / name).is_dir()]:
        parser.error(f"{options.data} lacks {', '.join(missing)}")
    study = Study(options.data.resolve(), options.folder.resolve(), REHEARSAL if options.rehearse else Sizes())
    with lock_folder(study.folder):
        if study.kept("sizes", lambda: repr(asdict(study.sizes))) != repr(asdict(study.sizes)):
            parser.error(f"{options.folder} holds a study of other sizes; choose another folder")
        held_out = study.kept("held-out-books", lambda: texts.prepare(study))
        os.environ.update(KEEP_FREED_MEMORY, OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        pool = ProcessPoolExecutor(CORES, multiprocessing.get_context("spawn"))
        try:
            tables, runs = jobs.run(study, pool)
        finally:
            pool.shutdown(cancel_futures=True)
        report.plot(runs, study.folder / "study.png")
        with (study.folder / "tables.md").open("w") as file, redirect_stdout(file):
            print(f"Held out: {', '.join(held_out)}. {study.sizes}")
            for table in tables:
                print_table(table)
    print((study.folder / "tables.md").read_text())
    print(f"{(time.perf_counter() - started) / 60:.0f} minutes. The curves are in {study.folder / 'study.png'}.")


if __name__ == "__main__":
    main()
