"""Runs that start from a saved model or from word vectors."""

import pytest
import torch

from maskwork.checkpoint import exporting
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer
from maskwork.runs.models import open_model
from tests.checkpoint.support import weights_of
from tests.corpus import tiny
from tests.models.support import random_model
from tests.ranks import assert_same_run, launch


def test_an_import_loads_straight_into_any_layout(corpus, tmp_path):
    exporting.export_model(random_model("gpt", corpus, ffn=48), tmp_path / "start")
    start = (f"model.init_from={tmp_path / 'start'}",)
    launch(*tiny("gpt", corpus, tmp_path / "one", *start)).ok()
    launch(*tiny("gpt", corpus, tmp_path / "many", *start, "parallel.tensor=2", "parallel.pipeline=2"), ranks=4).ok()
    assert_same_run(tmp_path / "many", tmp_path / "one")
    torch.testing.assert_close(weights_of(tmp_path / "many"), weights_of(tmp_path / "start"), atol=0.02, rtol=0)


def print_what_is_hashed(rank):
    from maskwork.checkpoint import format as checkpoint_format

    file_hash = checkpoint_format.file_hash
    checkpoint_format.file_hash = lambda path: print(f"{rank} hashes {path}\n", end="", flush=True) or file_hash(path)


def test_the_ranks_share_the_hashing_of_the_run_that_they_start_from(corpus, trained, tmp_path):
    source = trained("gpt")
    command = tiny("gpt", corpus, tmp_path, f"model.init_from={source}", "train.steps=1", "train.valid_every=0")
    lines = launch(*command, ranks=2, before=print_what_is_hashed).ok().out.splitlines()
    assert [line[0] for line in lines if f"hashes {source}/" in line] == ["0"]


def test_unilm_starts_from_bert(corpus, tmp_path):
    exporting.export_model(random_model("bert", corpus, ffn=48, positions=16, length=16), tmp_path / "bert")
    ended = launch(
        *tiny(
            "unilm",
            corpus,
            tmp_path / "run",
            f"model.init_from={tmp_path / 'bert'}",
            "optimizer.lr=0",
            "train.steps=1",
            "phases=[]",
        )
    ).ok()
    assert "starting random: pooler.weight, pooler.bias, head.pair.weight, head.pair.bias." in ended.err
    assert "has 16 positions, and this run 21" in ended.err
    before = weights_of(tmp_path / "bert")
    after = weights_of(tmp_path / "run")
    assert torch.equal(after["embedding.segments"], before["embedding.segments"][[0, 1, 0, 0, 0, 1]])
    assert torch.equal(after["embedding.positions"], before["embedding.positions"].repeat(2, 1)[:21])


def test_data_of_another_tokenizer_is_refused(text_file, trained, tmp_path, cli):
    cli("data", "prepare", text_file, "--out", tmp_path / "other", "--vocab-size", 500)
    ended = launch(*tiny("gpt", tmp_path / "other", tmp_path / "run", f"model.init_from={trained('gpt')}"))
    assert ended.status == 2 and "another tokenizer" in ended.err


def test_a_tokenizer_without_an_objectives_tokens_is_refused(hub, text_file, tmp_path):
    ended = launch(*tiny("t5", text_file, tmp_path, f"data.tokenizer={hub('google/bert_uncased_L-2_H-128_A-2')}"))
    assert ended.status == 2 and "<extra_id_" in ended.err


def test_word_vectors_seed_the_embedding(corpus, tmp_path):
    (tmp_path / "words.vec").write_text(f"2 32\nthe {' '.join(['1', '-1'] * 16)} \nnotatoken {' '.join(['5'] * 32)}\n")
    settings = (f"model.word_vectors={tmp_path / 'words.vec'}", "optimizer.lr=0", "train.steps=1")
    launch(*tiny("bert", corpus, tmp_path / "run", *settings, "parallel.tensor=2"), ranks=2).ok()
    saved = open_model(tmp_path / "run")
    table = weights_of(tmp_path / "run")["embedding.tokens"]
    (token,) = load_tokenizer(corpus).encode(" the").ids
    assert table[token].tolist() == pytest.approx([saved.config.init_std, -saved.config.init_std] * 16)
    ended = launch(*tiny("bert", corpus, tmp_path / "narrow", *settings, "model.width=16"))
    assert ended.status == 2 and "words.vec, line 2: its vector has 32 numbers" in ended.err
