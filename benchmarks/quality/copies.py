"""Block diffusion and pseudo-masks beside their controls, each trained for the same CPU time on one thread.

A short trial gives the time of each objective's step, and so its number of steps. Both count the loader's time too.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import maskwork
from benchmarks.common import keep_freed_memory, print_table
from maskwork.config import train_settings
from maskwork.data_pipeline.corpus import Corpus
from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.readers import find_inputs
from maskwork.data_pipeline.split import split_of
from maskwork.data_pipeline.tokenizer.vocabulary import vocabulary_of
from maskwork.distributed.context import init_distributed
from maskwork.tasks.likelihood import evaluate_lm

_ONLY_MASKS = {"name": "masked_lm", "random_share": 0, "kept_share": 0}
WRITERS = [{"name": name} for name in ("block_diffusion", "masked_diffusion", "causal_lm")]
ENCODERS = [{"name": "pseudo_masked_lm", "mask_rate": 0.3}, _ONLY_MASKS | {"mask_rate": 0.3}]
_WARM_UP, _TRIAL = 10, 40


def train(preset: str, settings: dict[str, Any], steps: int, out: Path) -> tuple[list[float], int]:
    """The CPU time after each step, and the tokens read."""
    times, lines = list[float](), list[dict[str, Any]]()

    def on_step(line: dict[str, Any]) -> None:
        times.append(time.process_time())
        lines.append(line)

    own = {"out": str(out), "train.steps": steps, "optimizer.warmup": steps // 10, "checkpoint.every": steps}
    maskwork.train(preset, settings, own, on_step=on_step)
    return times, sum(line["tokens"] for line in lines)


def trained(preset: str, objective: dict[str, Any], corpus: Path, seconds: float, out: Path) -> dict[str, Any]:
    settings = {"data.train": str(corpus), "data.workers": 0, "objective": objective, "phases": []}
    settings |= {"train.valid_every": 0, "train.device": "cpu", "monitoring.port": 0}
    trial, _ = train(preset, settings, _WARM_UP + _TRIAL, out.with_suffix(".trial"))
    steps = round(seconds * _TRIAL / (trial[-1] - trial[_WARM_UP - 1]))
    times, tokens = train(preset, settings, steps, out)
    return {"objective": objective["name"], "steps": steps, "tokens": tokens, "seconds": round(times[-1] - times[0])}


def by_frequency(corpus: Corpus) -> dict[str, float]:
    """The held-out loss of a model that knows only how often each token occurs."""
    tokens = np.concatenate([corpus.block(number).tokens for number in range(len(corpus.block_bounds()))])
    held_out = np.concatenate([tokens[start:stop] for start, stop in split_of(corpus).held_out.bounds])
    spellings = vocabulary_of(corpus.read_tokenizer()).spellings
    counts = 1 + np.bincount(tokens, minlength=len(spellings)) - np.bincount(held_out, minlength=len(spellings))
    nats, size = -np.log(counts[held_out] / counts.sum()).sum(), sum(len(spellings[token]) for token in held_out)
    return {"loss by frequency": round(nats / len(held_out), 3), "bits per byte": round(nats / np.log(2) / size, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", help="files or folders of text")
    parser.add_argument("--seconds", type=float, default=110, help="of CPU time for each run")
    parser.add_argument("--writer", default="llama-tiny", help="the preset for diffusion and its controls")
    parser.add_argument("--encoder", default="modernbert-tiny", help="the preset for pseudo-masks and their control")
    parser.add_argument("--vocab-size", type=int, default=2048)
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus")
        Preparation(find_inputs(options.texts), corpus, vocab_size=options.vocab_size).run()
        print_table([by_frequency(Corpus(str(corpus)))])
        for preset, objectives in ((options.writer, WRITERS), (options.encoder, ENCODERS)):
            rows = []
            for objective in objectives:
                out = Path(folder, str(objective["name"]))
                row = trained(preset, objective, corpus, options.seconds, out)
                scoring = [f"objective={json.dumps(_ONLY_MASKS)}"] if objectives is ENCODERS else []
                with init_distributed(train_settings({})) as world:
                    score = evaluate_lm(str(out), str(corpus), scoring, world, draws=2)
                key = "loss" if scoring else "bits_per_byte"
                rows.append(row | {f"held-out {key}": round(score[key], 3)})
            print_table(rows)


if __name__ == "__main__":
    main()
