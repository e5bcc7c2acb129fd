"""What the models are good for: grammar, and tasks in stock transformers, each beside a start from random weights."""

import random
from functools import partial
from pathlib import Path
from typing import Any

import maskwork
from benchmarks.quality import stock
from benchmarks.quality.study import Study
from benchmarks.quality.texts import write_documents
from maskwork.data_pipeline.prepare.preparation import Preparation
from maskwork.data_pipeline.readers import ReadOptions, find_inputs, read_lines, read_records

STARTS = ("random", "pretrained")
_T5 = (
    *("model.width=128", "model.layers=2", "model.ffn=512", "data.seq_len=32", "batch.global_size=32"),
    *("objective.noise_density=0.3", "train.valid_every=500", "checkpoint.every=500", "monitoring.port=0"),
)


def sentiment(study: Study, name: str, folder: Path | str, start: str) -> dict[str, Any]:
    """SST-2's accuracy on dev for each seed, at the rate that does best on training examples that no seed draws."""
    sizes = study.sizes
    examples, test = (_sst2(study.data / "classification/sst2" / file) for file in ("train.tsv.gz", "dev.tsv"))
    random.Random(0).shuffle(examples)
    test = test[: sizes.tested]
    valid, examples = examples[: len(test)], examples[len(test) :]

    def run(rate: float, seed: int) -> dict[str, Any]:
        train = random.Random(seed).sample(examples, sizes.labelled)
        fit = partial(stock.classify, folder, start == "pretrained", train, test, seed, rate, sizes.epochs, valid)
        return study.kept(f"sst2/{name}-{start}-{rate:g}-{seed}", fit)

    rate = max(sizes.rates, key=lambda rate: run(rate, 0)["valid_score"])
    result = {"rate": rate, "scores": [run(rate, seed)["score"] for seed in range(sizes.seeds)]}
    if start == "pretrained":  # If fine-tuning shows no gain, this tells whether the model has learned anything of use.
        probe = partial(stock.probe, folder, examples[: sizes.labelled // 4], test)
        result["probe"] = study.kept(f"sst2/{name}-probe", probe)
    return result


def zero_shot(study: Study, model: str) -> dict[str, Any]:
    """BLiMP, and the loss under the model's own objective."""

    def score() -> dict[str, Any]:
        folder, length = study.folder / model, f"data.seq_len={study.sizes.scale.length}"
        blimp = maskwork.evaluate("pairs", folder, data=study.data / "zero_shot/blimp", limit=study.sizes.pairs)
        text = maskwork.evaluate("lm", folder, length, data=study.folder / "test.jsonl")
        return {"blimp": blimp["accuracy"], "text": text}

    return dict(study.kept(f"zero-shot/{model}", score))


def translation(study: Study) -> dict[str, list[float]]:
    """BLEU from English to German for each seed, with a T5 that is pretrained on Multi30k's two sides, unpaired."""
    sizes, folder = study.sizes, study.folder / "t5"
    train, test = (_multi30k(study.data / "translation/multi30k", part) for part in ("train", "test_2016_flickr"))

    def prepare() -> None:
        # One side after the other, each shuffled, so that no row holds a sentence and its translation.
        sides = (random.Random(side[0]).sample(side, len(side)) for side in zip(*train, strict=True))
        write_documents(folder / "text.jsonl", (f" {line}" for side in sides for line in side))
        inputs = find_inputs([folder / "text.jsonl"])
        Preparation(inputs, folder / "corpus", vocab_size=sizes.scale.vocabulary, valid_fraction=0.02).run()

    def pretrain() -> None:
        run = (f"data.train={folder / 'corpus'}", f"out={folder / 'run'}", f"train.steps={sizes.translation_steps}")
        maskwork.load(maskwork.train("t5-tiny", *_T5, *run).out).export(folder / "export")

    study.kept("t5/prepared", prepare)
    study.kept("t5/pretrained", pretrain)

    def bleu(start: str, seed: int) -> float:
        pairs = random.Random(seed).sample(train, sizes.translation_pairs)
        fit = partial(stock.translate, folder / "export", start == "pretrained", pairs, test[: sizes.tested], seed)
        return float(study.kept(f"t5/{start}-{seed}", fit)["score"])

    return {start: [bleu(start, seed) for seed in range(sizes.seeds)] for start in STARTS}


def _sst2(path: Path) -> list[tuple[str, str]]:
    return [(row.text("sentence").strip(), row.text("label")) for row in read_records(path, ReadOptions())]


def _multi30k(folder: Path, part: str) -> list[tuple[str, str]]:
    english, german = ([line.values for line in read_lines(folder / f"{part}.{side}.gz")] for side in ("en", "de"))
    return list(zip(english, german, strict=True))
