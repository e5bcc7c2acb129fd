"""Exports open in stock transformers, and their models come in, with the same logits."""

import json
import os
import pickle

import h5py
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from maskwork.checkpoint import exporting
from maskwork.checkpoint.saved_model import open_model
from maskwork.checkpoint.weights import read_whole
from maskwork.data_pipeline.tokenizer.loading import load_tokenizer
from maskwork.models import ForwardContext
from maskwork.parity.hf_reference import HFReference
from maskwork.parity.samples import sample_batches
from maskwork.tasks.rows import lay_out
from tests.corpus import TRANSFORMERS, tiny
from tests.models.support import loaded, random_model
from tests.ranks import assert_same_run, launch

AUTO = {"xlnet": "CausalLM", "t5": "Seq2SeqLM", "unilm": "PreTraining", "bert": "MaskedLM", "gpt": "CausalLM"}


def weights_of(model):
    saved = open_model(model)
    return {name: read_whole(saved.weights, spec) for name, spec in saved.specs.items()}


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_an_export_opens_with_the_auto_classes(family, trained, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 100_000 if family == "t5" else 10**9)
    assert cli("export", trained(family), "--out", tmp_path).status == 0
    model, report = getattr(transformers, f"AutoModelFor{AUTO[family]}").from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values()) and model.get_input_embeddings().weight.shape == (601, 32)
    assert (tmp_path / "model.safetensors.index.json").exists() == (family == "t5")
    saved = open_model(trained(family))
    batch = next(sample_batches(saved))
    torch.testing.assert_close(
        loaded(saved).predict(ForwardContext(batch))[batch.labels >= 0],
        HFReference(tmp_path, saved.config).predict(batch)[0][batch.labels >= 0],
        atol=1e-5,
        rtol=1e-5,
    )
    torch.testing.assert_close(weights_of(tmp_path), weights_of(trained(family)), atol=0, rtol=0)
    assert cli("export", trained(family), "--out", tmp_path).status == 2

    pairs = [("A short one.", "Naïve 长江"), ("A much longer first text, to force padding.", "B")]
    ours = saved.bundle.tokenizer
    encoded = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        *map(list, zip(*pairs, strict=True)), padding=True, return_tensors="np"
    )
    for row, pair in enumerate(pairs):
        first, second = (np.array(ours.encode(text).ids) for text in pair)
        real = encoded["attention_mask"][row] == 1
        if family == "t5":
            assert encoded["input_ids"][row][real].tolist() == [*first, 1, *second, 1]
            continue
        tokens, _ = lay_out(saved.config, saved.bundle.vocabulary, first, second)
        assert encoded["input_ids"][row][real].tolist() == tokens.ids.tolist()
        assert family == "gpt" or encoded["token_type_ids"][row][real].tolist() == tokens.segment.tolist()
    assert encoded["attention_mask"][0][0 if family == "xlnet" else -1] == 0


@pytest.mark.parametrize(
    ("family", "settings"),
    [("xlnet", {}), ("t5", {}), ("t5", {"version": "1.1"}), ("bert", {}), ("bert", {"segments": 0}), ("gpt", {})],
)
def test_what_transformers_saves_comes_in(family, settings, corpus, tmp_path):
    saved = random_model(family, corpus, **settings)
    exporting.export_model(saved, tmp_path / "ours")
    HFReference(tmp_path / "ours", saved.config).model.save_pretrained(tmp_path / "theirs", max_shard_size="100KB")
    assert open_model(tmp_path / "theirs").config.changed(memory=None, next_sentence=None) == saved.config.changed(
        memory=None, next_sentence=None
    )
    torch.testing.assert_close(weights_of(tmp_path / "theirs"), weights_of(tmp_path / "ours"), atol=0, rtol=0)


def test_an_import_loads_straight_into_any_layout(corpus, tmp_path):
    exporting.export_model(random_model("gpt", corpus), tmp_path / "start")
    start = (f"model.init_from={tmp_path / 'start'}", "model.width=8")
    launch(*tiny("gpt", corpus, tmp_path / "one", *start)).ok()
    launch(*tiny("gpt", corpus, tmp_path / "many", *start, "parallel.tensor=2", "parallel.pipeline=2"), ranks=4).ok()
    assert_same_run(tmp_path / "many", tmp_path / "one")
    torch.testing.assert_close(weights_of(tmp_path / "many"), weights_of(tmp_path / "start"), atol=0.02, rtol=0)


def test_unilm_starts_from_bert(corpus, tmp_path):
    exporting.export_model(random_model("bert", corpus, positions=16, length=16), tmp_path / "bert")
    ended = launch(
        *tiny(
            "unilm", corpus, tmp_path / "run", f"model.init_from={tmp_path / 'bert'}", "optimizer.lr=0", "train.steps=1"
        )
    ).ok()
    assert "starting random: pooler.weight, pooler.bias, head.pair.weight, head.pair.bias." in ended.err
    before = weights_of(tmp_path / "bert")
    after = weights_of(tmp_path / "run")
    assert torch.equal(after["embedding.segments"], before["embedding.segments"][[0, 1, 0, 0, 0, 1]])
    assert torch.equal(after["embedding.positions"], before["embedding.positions"].repeat(2, 1)[:21])


def test_unilms_published_layout(corpus, tmp_path):
    """One fp16 file with BERT's older names, no configuration, and an output transform per objective."""
    exporting.export_model(random_model("unilm", corpus, width=128, heads=2, next_sentence=True), tmp_path / "export")
    state = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor.half()
        for name, tensor in load_file(tmp_path / "export" / "model.safetensors").items()
    }
    state |= {
        name: torch.cat([tensor * 0] * 3 + [tensor])
        for name, tensor in state.items()
        if "predictions.transform" in name
    }
    state["cls.predictions.decoder.weight"] = state["bert.embeddings.word_embeddings.weight"]
    torch.save(state, tmp_path / "unilm1.bin", _use_new_zipfile_serialization=False)
    config = open_model(tmp_path / "unilm1.bin").config
    assert (config.family, config.layers, config.heads, config.norm_eps, config.next_sentence) == (
        "unilm",
        3,
        2,
        1e-5,
        True,
    )
    torch.testing.assert_close(
        weights_of(tmp_path / "unilm1.bin"),
        {name: x.half().float() for name, x in weights_of(tmp_path / "export").items()},
        atol=0,
        rtol=0,
    )


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_weights(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "edited.safetensors")
    (folder / "edited.safetensors").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit_config(folder, model_type="llama"), "architecture 'llama'"),
        (lambda folder: edit_config(folder, n_inner=64), "configuration implies"),
        (lambda folder: edit_config(folder, n_layer=2), "has tensors that its architecture does not"),
        (lambda folder: edit_config(folder, scale_attn_weights=False), "only True is supported"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no weight file"),
        (lambda folder: os.truncate(folder / "model.safetensors", 90_000), "cut short"),
        (
            lambda folder: edit_weights(
                folder, lambda state: {k: v for k, v in state.items() if "h.1.ln_2.bias" not in k}
            ),
            "lacks 1 tensors: transformer.h.1.ln_2.bias",
        ),
        (
            lambda folder: (
                (folder / "model.safetensors").unlink(),
                (folder / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(), 2)),
            ),
            "holds more than tensors",
        ),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer"),
    ],
    ids=range(9),
)
def test_a_model_that_cannot_be_trusted_is_refused(spoil, message, corpus, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exporting.export_model(random_model("gpt", corpus), tmp_path / "model")
    spoil(tmp_path / "model")
    result = cli("export", tmp_path / "model", "--out", tmp_path / "out")
    assert result.status == 2 and message in result.err and [path.name for path in tmp_path.iterdir()] == ["model"]


def test_data_of_another_tokenizer_is_refused(text_file, trained, tmp_path, cli):
    cli("data", "prepare", text_file, "--out", tmp_path / "other", "--vocab-size", 500)
    ended = launch(*tiny("gpt", tmp_path / "other", tmp_path / "run", f"model.init_from={trained('gpt')}"))
    assert ended.status == 2 and "another tokenizer" in ended.err


def test_a_tokenizer_without_an_objectives_tokens_is_refused(hub, text_file, tmp_path):
    ended = launch(*tiny("t5", text_file, tmp_path, f"data.tokenizer={hub('google/bert_uncased_L-2_H-128_A-2')}"))
    assert ended.status == 2 and "needs a </s> or <|endoftext|> token" in ended.err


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


def test_elmo_reproduces_the_published_fixture(corpora, tmp_path, cli):
    fixture = corpora / "elmo_fixture"
    for lane, sentences in enumerate(json.loads((fixture / "sentences.json").read_text())):
        (tmp_path / "lane.txt").write_text("\n".join(sentences))
        assert (
            cli(
                "embed", fixture, "--input", tmp_path / "lane.txt", "--out", tmp_path / f"{lane}.hdf5", "--carry-state"
            ).status
            == 0
        )
        with h5py.File(tmp_path / f"{lane}.hdf5") as ours, h5py.File(fixture / f"lm_embeddings_{lane}.hdf5") as theirs:
            for name in theirs:
                np.testing.assert_allclose(ours[name][2], np.concatenate(theirs[name][...], 1), atol=1e-5, rtol=0)
    cli("export", fixture, "--out", tmp_path / "again")
    assert json.loads((tmp_path / "again" / "options.json").read_text()) == json.loads(
        (fixture / "options.json").read_text()
    )
    with h5py.File(tmp_path / "again" / "weights.hdf5") as ours, h5py.File(fixture / "lm_weights.hdf5") as theirs:
        theirs.visititems(
            lambda name, item: (
                np.testing.assert_array_equal(ours[name], item) if isinstance(item, h5py.Dataset) else None
            )
        )


def test_an_elmo_export_loads_back_and_gives_the_same_vectors_in_any_company(trained, tmp_path, cli):
    sentences = ["The cat sat .", "长江 " + "pneumono" * 9, "A much longer sentence , with words that pad the others ."]
    cli("export", trained("elmo"), "--out", tmp_path / "export")
    for name, model, lines in (("run", trained("elmo"), sentences), ("export", tmp_path / "export", sentences[1::-1])):
        (tmp_path / "lines.txt").write_text("\n".join(lines))
        assert cli("embed", model, "--input", tmp_path / "lines.txt", "--out", tmp_path / f"{name}.hdf5").status == 0
    with h5py.File(tmp_path / "run.hdf5") as first, h5py.File(tmp_path / "export.hdf5") as second:
        assert first["0"].shape == (3, 4, 64)
        np.testing.assert_allclose(
            np.concatenate((first["0"], first["1"]), 1), np.concatenate((second["1"], second["0"]), 1), atol=1e-5
        )


@pytest.mark.parametrize("family", TRANSFORMERS)
def test_embed_gives_the_hidden_states_of_transformers(family, corpus, tmp_path, cli):
    exporting.export_model(random_model(family, corpus), tmp_path / "model")
    (tmp_path / "lines.txt").write_text("Short.\nA longer line, which pads the first.\n")
    assert (
        cli("embed", tmp_path / "model", "--input", tmp_path / "lines.txt", "--out", tmp_path / "out.hdf5").status == 0
    )
    model = transformers.AutoModel.from_pretrained(tmp_path / "model")
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")("Short.", return_tensors="pt")
    states = (model.encoder if family == "t5" else model)(**inputs, output_hidden_states=True).hidden_states
    with h5py.File(tmp_path / "out.hdf5") as file:
        np.testing.assert_allclose(file["0"], torch.cat(states).detach(), atol=2e-4, rtol=1e-4)
