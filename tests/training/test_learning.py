"""Each family learns what can be learned, and nothing else."""

import json
import math
import random

import pytest

from tests.corpus import tiny
from tests.marks import exhaustive
from tests.ranks import history, launch

LETTERS = "的一是不了在人有"
QUICK = (
    "model.layers=2",
    "model.dropout=0",
    "data.seq_len=12",
    "batch.global_size=32",
    "optimizer.clip=1",
    "optimizer.warmup=20",
    "optimizer.eps=1e-8",
    "train.steps=300",
    "train.valid_every=300",
    "train.valid_batches=30",
)


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    """Eight tokens, equally frequent: at random, or in long runs of one."""
    folder = tmp_path_factory.mktemp("texts")
    rng = random.Random(0)
    for name, run in (("random", 1), ("runs", 30)):
        (folder / f"{name}.txt").write_text("".join(rng.choice(LETTERS) * run for _ in range(300_000 // run)))
        launch(
            "data",
            "prepare",
            folder / f"{name}.txt",
            "--out",
            folder / name,
            "--vocab-size",
            500,
            "--valid-fraction",
            0.1,
        ).ok()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("family", ["xlnet", "bert", *map(exhaustive, ["t5", "unilm", "gpt", "elmo"])])
def test_hidden_random_tokens_cannot_be_guessed_but_text_can(family, texts, tmp_path):
    losses = {}
    for name in ("random", "runs"):
        launch(*tiny(family, texts / name, tmp_path / name, *QUICK)).ok()
        losses[name] = history(tmp_path / name)[-1]["valid_text_loss"]
    chance = math.log(len(LETTERS))
    assert chance - 0.01 < losses["random"] < chance + 0.5 and losses["runs"] < chance - 0.5, losses


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt", "elmo"])
def test_chinese_is_learned_without_unknown_tokens(family, corpora, tmp_path):
    """The novel is one document. An ELMo that never starts afresh in training goes astray in some held-out lanes."""
    from benchmarks.learning import unigram_loss

    prepared = launch(
        "data",
        "prepare",
        corpora / "chinese" / "sanguoyanyi.gbk.txt.gz",
        "--out",
        tmp_path / "corpus",
        "--vocab-size",
        3000,
        "--json",
    ).ok()
    assert json.loads(prepared.out)["unknown_tokens"] == 0
    settings = ("model.layers=2", "data.seq_len=32", "train.steps=400", "train.valid_every=400", "monitoring.port=0")
    launch("train", f"{family}-tiny", f"data.train={tmp_path / 'corpus'}", f"out={tmp_path / 'run'}", *settings).ok()
    assert (
        history(tmp_path / "run")[-1]["valid_text_loss"]
        < unigram_loss(tmp_path / "run", tmp_path / "corpus", 300_000) - 0.2
    )
