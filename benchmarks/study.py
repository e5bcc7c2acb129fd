"""Does pretraining help? Small exports, fine-tuned by stock transformers beside the same models from random weights."""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common import KEEP_FREED_MEMORY, history, maskwork, print_table
from benchmarks.stock import Pairs, classify, probe, translate
from maskwork.data_pipeline.readers import ReadOptions, read_lines, read_records

LABELLED = 2000
SEEDS = range(3)
STARTS = ("Random", "Pretrained")
SHAPE = ("model.width=128", "model.layers=2", "model.ffn=512", "data.seq_len=32", "batch.global_size=32")
ENCODER = ("model.init_std=0.06", "optimizer.lr=2e-3", "optimizer.warmup=300")
CLOZE = (*ENCODER, "objective.mask_rate=0.3")
PRETRAINING = {
    "t5": [("train.steps=6000", "objective.noise_density=0.3")],
    # Started on longer rows, a UniLM this small learns word frequencies and nothing else.
    "unilm": [
        (*CLOZE, "train.steps=5000", "data.seq_len=16", "batch.global_size=64"),
        (*CLOZE, "train.steps=1000", "data.seq_len=48", "optimizer.lr=1e-3", "optimizer.warmup=50"),
    ],
    "xlnet": [(*ENCODER, "train.steps=6000", "objective.num_predict=8", "model.memory=0")],
}
"""The runs of each family. A later one goes on from the weights of the one before."""
TITLES = {"t5": "T5, Multi30k BLEU", "xlnet": "XLNet, SST-2 accuracy", "unilm": "UniLM, SST-2 accuracy"}


def lines(path: Path) -> list[str]:
    return [line.values for line in read_lines(path)]


def task_data(data: Path, family: str) -> tuple[list[str], Pairs, Pairs]:
    """Text for pretraining, then the task's training and test pairs."""
    if family == "t5":
        train, test = (
            list(zip(*(lines(data / f"translation/multi30k/{part}.{side}.gz") for side in ("en", "de")), strict=True))
            for part in ("train", "test_2016_flickr")
        )
        # One side after the other, each shuffled, so that no row holds a sentence and its translation.
        text = [line for side in zip(*train, strict=True) for line in random.Random(side[0]).sample(side, len(side))]
        return text, train, test
    train, test = (
        [
            (row.text("sentence").strip(), row.text("label"))
            for row in read_records(data / "classification/sst2" / name, ReadOptions())
        ]
        for name in ("train.tsv.gz", "dev.tsv")
    )
    return [text for text, _ in train], train, test


def pretrain(folder: Path, family: str, text: Iterable[str]) -> tuple[Path, list[dict[str, Any]]]:
    """The export, and the metrics of every step."""
    corpus, export = folder / "corpus", folder / "export"
    if not corpus.exists():
        (folder / "text.jsonl").write_text("".join(json.dumps({"text": f" {line}"}) + "\n" for line in text))
        maskwork(
            "data", "prepare", folder / "text.jsonl", "--out", corpus, "--vocab-size", 4096, "--valid-fraction", 0.02
        )
    runs = [folder / ("run" + "-next" * index) for index in range(len(PRETRAINING[family]))]
    if not export.exists():
        common = (f"data.train={corpus}", *SHAPE, "train.valid_every=500", "checkpoint.every=500", "monitoring.port=0")
        for before, run, settings in zip([None, *runs], runs, PRETRAINING[family], strict=False):
            maskwork("train", f"{family}-tiny", f"out={run}", f"model.init_from={before or 'null'}", *common, *settings)
        maskwork("export", runs[-1], "--out", export)
    return export, [line for run in runs for line in history(run)]


def study(data: Path, root: Path, family: str) -> dict[str, Any]:
    """Each result is kept in a file, so that a stopped study goes on."""
    (folder := root / family).mkdir(parents=True, exist_ok=True)
    text, train, test = task_data(data, family)
    export, steps = pretrain(folder, family, text)
    results = {start: [] for start in STARTS}
    for seed in SEEDS:
        labelled = random.Random(seed).sample(train, LABELLED)
        for start in STARTS:
            if not (kept := folder / f"{start}-{seed}.json").exists():
                fine_tune = translate if family == "t5" else classify
                kept.write_text(json.dumps(fine_tune(export, start == "Pretrained", labelled, test, seed)))
            results[start].append(json.loads(kept.read_text()))
    if family != "t5":
        print(f"Probes of {family}:", probe(export, random.Random(0).sample(train, LABELLED), test), flush=True)
    return results | {"pretraining": steps}


def plot(results: dict[str, dict[str, Any]], out: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.6 * len(results), 5.4), layout="constrained")
    for (above, below), (family, result) in zip(
        figure.subplots(2, len(results), squeeze=False).T, results.items(), strict=True
    ):
        checked = {
            step: line["valid_text_loss"] for step, line in enumerate(result["pretraining"], 1) if "valid_loss" in line
        }
        above.plot(list(checked), list(checked.values()), "k.-")
        above.set(title=TITLES[family].partition(",")[0], xlabel="pretraining step", ylabel="held-out loss")
        for colour, start in zip(("C1", "C0"), STARTS, strict=True):
            for seed, run in enumerate(result[start]):
                epochs = range(1, len(run["test_loss"]) + 1)
                below.plot(epochs, run["test_loss"], colour, label=None if seed else f"{start}, test")
                below.plot(epochs, run["train_loss"], f"{colour}:", label=None if seed else f"{start}, training")
        below.set(xlabel="fine-tuning epoch", ylabel="loss")
    below.legend(frameon=False, fontsize="small")
    figure.savefig(out, dpi=90)


def summary(runs: list[dict[str, Any]]) -> str:
    scores = [run["score"] for run in runs]
    return f"{statistics.fmean(scores):.1f} ({', '.join(f'{score:.1f}' for score in scores)})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="laid out as docs/contributing.md says")
    parser.add_argument("families", nargs="*", default=list(PRETRAINING))
    parser.add_argument("--plot", type=Path, default=Path("study.png"))
    parser.add_argument("--keep", type=Path, help="a folder to leave the files in; a second run goes on from them")
    options = parser.parse_args()
    started = time.perf_counter()
    # Models this small run faster side by side than on several threads.
    os.environ.update(KEEP_FREED_MEMORY, OMP_NUM_THREADS="1")
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool,
    ):
        work = partial(study, options.data, options.keep or Path(scratch))
        results = dict(zip(options.families, pool.map(work, options.families), strict=True))
    plot(results, options.plot)
    print_table(
        [
            {"Model and score": TITLES[family]} | {start: summary(result[start]) for start in STARTS}
            for family, result in results.items()
        ]
    )
    print(f"\n{(time.perf_counter() - started) / 60:.0f} minutes")


if __name__ == "__main__":
    main()
