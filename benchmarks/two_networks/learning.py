"""For equal CPU time on novels: a student beside the same model alone, and replaced tokens beside masked ones on SST-2.

A short trial measures each run's step, and so decides its length. The teacher's own training is not counted.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.common import history, maskwork, print_table
from maskwork import train
from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.readers import find_inputs

QUIET = ("monitoring.port=0", "data.workers=0", "train.device=cpu")
STUDENT = ("llama-tiny", "model.layers=2", "model.width=64", "model.ffn=176")
TEACHER = ("llama-tiny", "model.layers=3", "model.width=128", "model.ffn=352")
_TRIAL = 25

Row = dict[str, Any]


class Runs:
    def __init__(self, folder: Path, novels: Path, books: int) -> None:
        self.folder, self.corpus = folder, folder / "corpus"
        Preparation(find_inputs(sorted(novels.iterdir())[:books]), self.corpus, vocab_size=2048).run()

    def train(self, steps: int, *settings: str) -> tuple[Path, list[float]]:
        """The run, and the CPU time at the end of each step."""
        out, ends = Path(tempfile.mkdtemp(dir=self.folder)), []
        run = (f"data.train={self.corpus}", f"out={out}", "train.valid_batches=16", f"train.valid_every={steps}")
        length = [f"train.steps={steps}", f"optimizer.warmup={steps // 10}"]
        if settings[0] == "electra-tiny":
            length.append(
                f"phases=[{{after_step: {steps * 4 // 5}, data: {{seq_len: 64}}, batch: {{global_size: 16}}}}]"
            )
        train(*settings, *run, *length, *QUIET, on_step=lambda _: ends.append(time.process_time()))
        return out, ends

    def timed(self, name: str, seconds: float, *settings: str, steps: int = 0) -> tuple[Path, Row]:
        if not steps:
            _, ends = self.train(_TRIAL, *settings)
            steps = round(seconds * (_TRIAL - 6) / (ends[-2] - ends[4]))
        out, ends = self.train(steps, *settings)
        return out, {"Run": name, "Steps": steps, "CPU seconds": round(ends[-2] - ends[0])}


def distillation(runs: Runs, seconds: float) -> Iterator[Row]:
    teacher = runs.timed("The teacher", 3 * seconds, *TEACHER)
    taught = runs.timed("With the teacher", seconds, *STUDENT, f"teacher.model={teacher[0]}")
    alone = runs.timed("Alone, for the same time", seconds, *STUDENT)
    as_many = runs.timed("Alone, for as many steps", seconds, *STUDENT, steps=taught[1]["Steps"])
    for out, row in (teacher, taught, alone, as_many):
        yield row | {"Held-out loss": f"{history(out)[-1]['valid_loss']:.3f}"}


def detection(runs: Runs, seconds: float, sst2: Path, steps: int, seeds: int) -> Iterator[Row]:
    masked = ("electra-tiny", "objective={name: masked_lm, mask_rate: 0.3}", "optimizer.lr=2e-3")  # bert-tiny's rate
    for out, row in (
        runs.timed("Replaced tokens", seconds, "electra-tiny"),
        runs.timed("Masked tokens", seconds, *masked),
        runs.timed("Hardly pretrained", seconds, *masked, steps=5),
    ):
        scores = []
        for seed in range(seeds):
            files = ("--train", sst2 / "train.tsv.gz", "--valid", sst2 / "dev.tsv", "--out", f"{out}-{seed}")
            length = (f"train.steps={steps}", f"train.valid_every={steps}", "batch.global_size=32", "optimizer.lr=1e-3")
            scores.append(maskwork("finetune", "classify", out, *files, *length, f"seed={seed}", *QUIET)["last_scores"])
        last = history(out)[-50:]
        terms = {
            name: statistics.fmean(line["loss_terms"][name] for line in last) for name in last[0].get("loss_terms", ())
        }
        losses = ", ".join(f"{name} {loss:.3f}" for name, loss in (terms or {"target": last[-1]["loss"]}).items())
        yield row | {"Last losses": losses, "SST-2 accuracy": ", ".join(f"{each['accuracy']:.1f}" for each in scores)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.two_networks.learning", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds novels/ and classification/sst2/")
    parser.add_argument(
        "--seconds", type=float, default=30, help="of a student; the teacher and the encoders get thrice"
    )
    parser.add_argument("--books", type=int, default=10)
    parser.add_argument("--finetuning-steps", type=int, default=600)
    parser.add_argument("--seeds", type=int, default=1, help="of fine-tuning")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runs, sst2 = Runs(Path(scratch), options.data / "novels", options.books), options.data / "classification/sst2"
        print_table(list(distillation(runs, options.seconds)))
        print_table(list(detection(runs, 3 * options.seconds, sst2, options.finetuning_steps, options.seeds)))


if __name__ == "__main__":
    main()
