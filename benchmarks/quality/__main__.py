"""Race the speedrun presets against transformers' Trainer, and measure what small models are good for.

On a CPU two jobs run at a time, each on one thread, so it needs two quiet cores. The same command again goes on from
what is in the folder, and ends by writing tables.md and study.png there.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.common import KEEP_FREED_MEMORY, print_table
from benchmarks.quality import report, texts
from benchmarks.quality.jobs import Jobs
from benchmarks.quality.sizes import SIZES
from benchmarks.quality.study import Study
from maskwork.io.files import lock_folder

_TASKS = ("zero_shot/blimp", "classification/sst2", "translation/multi30k")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("data", type=Path, help=f"a folder that holds novels, {', '.join(_TASKS)}")
    parser.add_argument("folder", type=Path, help="for the runs and the results")
    parser.add_argument("--size", choices=list(SIZES), default="cpu", help="a rehearsal's figures mean nothing")
    parser.add_argument("--race-only", action="store_true", help="leave out the tasks, so only novels is needed")
    options = parser.parse_args()
    needed = ("novels", *(() if options.race_only else _TASKS))
    if missing := [name for name in needed if not (options.data / name).is_dir()]:
        parser.error(f"{options.data} lacks {', '.join(missing)}")
    study = Study(options.data.resolve(), options.folder.resolve(), SIZES[options.size])
    with lock_folder(study.folder):
        if study.kept("sizes", lambda: repr(study.sizes)) != repr(study.sizes):
            parser.error(f"{options.folder} holds a study of other sizes; choose another folder")
        held_out = study.kept("held-out-books", lambda: texts.prepare(study))
        tables = _run(study, options.race_only)
        with (study.folder / "tables.md").open("w") as file, redirect_stdout(file):
            print(f"Held out: {held_out}. {study.sizes}")
            for table in tables:
                print_table(table)
    print((study.folder / "tables.md").read_text())
    print(f"The curves are in {study.folder / 'study.png'}.")


def _run(study: Study, race_only: bool) -> list[report.Table]:
    if on_cpu := study.sizes.scale.device == "cpu":
        os.environ.update(KEEP_FREED_MEMORY, OMP_NUM_THREADS="1", RAYON_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
    pool = ProcessPoolExecutor(2 if on_cpu else 1, multiprocessing.get_context("spawn"))
    try:
        jobs = Jobs(study, pool)
        races = jobs.races()
        report.plot(races, study.folder / "study.png")
        tables = [report.headline(races), report.rates(races), report.changes(races)]
        return tables if race_only else [*tables, report.uses(jobs.uses(races))]
    finally:
        pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
