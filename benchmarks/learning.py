"""Does each family learn? Its held-out loss on hidden text, beside a unigram model's on the same targets."""

import argparse
import tempfile
import time
from itertools import islice
from pathlib import Path

import numpy as np

from benchmarks.common import history, maskwork, print_table
from maskwork.config import read_settings
from maskwork.data_pipeline.loader.build import SourceCatalog
from maskwork.data_pipeline.loader.held_out import HeldOutSets
from maskwork.data_pipeline.loader.mixture import Mixture
from maskwork.data_pipeline.tokenizer.model_tokenizer import ModelTokenizer
from maskwork.distributed.collective import Collective
from maskwork.training.validation import most_batches
from tests.recipes import config_of

SHAPE = ("model.width=128", "model.layers=2", "model.ffn=512")
START = (*SHAPE, "model.init_std=0.06", "optimizer.lr=2e-3")
# At length 64 a small BERT stays near the unigram loss for thousands of steps.
SHORT = ("data.seq_len=16", "batch.global_size=64", "objective.mask_rate=0.3", "optimizer.warmup=300")
GATED = ("model.width=128", "model.layers=2", "model.ffn=336", "model.init_std=0.05", "optimizer.lr=2e-3")
DECAY = ("optimizer.schedule=wsd", "optimizer.decay=0.3")
RUNS = {
    "xlnet": (*START, "train.steps=1500"),
    "t5": (*SHAPE, "train.steps=2000"),
    "bert": (*START, *SHORT, "train.steps=1400"),
    "unilm": (*START, *SHORT, "train.steps=4000"),
    "gpt": (*START, "train.steps=400"),
    "elmo": ("train.steps=700",),
    "modernbert": (*GATED, *DECAY, "batch.global_size=32", "train.steps=1000"),
    "llama": (*GATED, "train.steps=400"),
}
RUNS |= {f"{family}+muon": (*RUNS[family], "optimizer.name=muon") for family in ("modernbert", "llama")}


def hidden_labels(mixture: Mixture, rows: int, batches: int) -> np.ndarray:
    examples = (example for batch in islice(mixture.batches(range(rows)), batches) for example in batch.examples)
    return np.concatenate([example.labels[(example.labels >= 0) & example.hidden] for example in examples])


def unigram_loss(run: Path, corpus: Path, tokens: int = 1_000_000) -> float:
    """Frequencies are counted on the training text's targets, with add-a-half smoothing."""
    tokenizer = ModelTokenizer.load(run)
    config = config_of(read_settings(run / "config.yaml"))
    catalog = SourceCatalog(tokenizer, {config.data.train[0].path: str(corpus)})
    (valid,) = HeldOutSets(catalog, config, config.data.train, Collective()).of(config)
    rows = config.batch.global_size
    seen = hidden_labels(catalog.mixture(config), rows, tokens // (rows * config.data.seq_len))
    counts = np.bincount(seen, minlength=config.model.vocab_size) + 0.5
    held_out = hidden_labels(valid, rows, most_batches(config))
    return float(-np.log(counts[held_out] / counts.sum()).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="files to train on")
    parser.add_argument("families", nargs="*", default=list(RUNS), help="with --presets, presets too")
    parser.add_argument("--presets", action="store_true", help="run the tiny presets as they are")
    parser.add_argument("--keep", type=Path, help="a folder to leave the runs in")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        corpus = folder / "corpus"
        maskwork(
            "data",
            "prepare",
            options.text,
            "--out",
            corpus,
            "--vocab-size",
            2048 if options.presets else 4096,
            "--valid-fraction",
            0.03,
        )
        for family in options.families:
            run = folder / family
            started = time.perf_counter()
            settings = () if options.presets else RUNS[family]
            maskwork(
                "train",
                f"{family.partition('+')[0]}-tiny" if family in RUNS else family,
                f"data.train={corpus}",
                f"out={run}",
                *settings,
                "train.valid_every=500",
                "train.valid_batches=32",
                "monitoring.port=0",
            )
            seconds = time.perf_counter() - started
            last = history(run)[-1]
            baseline = unigram_loss(run, corpus, 2_000_000)
            loss = last["valid_text_loss"]
            rows.append(
                {
                    "Family": family,
                    "Steps": last["step"],
                    "Seconds": f"{seconds:.0f}",
                    "Unigram": f"{baseline:.2f}",
                    "Model": f"{loss:.2f}",
                    "Gain, nats": f"{baseline - loss:.2f}",
                }
            )
    print_table(rows)


if __name__ == "__main__":
    main()
