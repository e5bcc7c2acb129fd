"""`logits` and `embed` give what transformers gives."""

import json
import logging
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import transformers

import maskwork
from maskwork.monitoring.progress import ProgressDisplay
from tests.checkpoint.published import publish

TEXTS = ["the ship sails slowly north", "a river", "the crew sails"]
STORED = Path(__file__).parents[1] / "stored" / "0.1.0"


def both(tmp_path, kind):
    folder = publish(tmp_path / "model", *kind.split())
    theirs = getattr(transformers, kind.replace(" ", "")).from_pretrained(folder).eval().requires_grad_(False)
    return maskwork.load(folder), theirs, transformers.AutoTokenizer.from_pretrained(folder)


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize(
    "kind", ["Bert ForMaskedLM", "Llama ForCausalLM", "Bert ForSequenceClassification", "Bert ForQuestionAnswering"]
)
def test_logits_of_texts_and_pairs(kind, tmp_path):
    ours, theirs, tokenizer = both(tmp_path, kind)
    inputs = [*TEXTS, ("a ship", "the crew")]
    for texts, got in zip(inputs, ours.logits(inputs, rows=3), strict=True):
        texts = [texts] if isinstance(texts, str) else texts
        row = tokenizer(*texts, return_tensors="pt")
        output = theirs(**row)
        assert_close(got, output.logits[0] if "logits" in output else torch.stack(output[:2], 2)[0])
        assert ours.tokenizer.encode(*texts).ids == row.input_ids[0].tolist()


def test_logits_of_a_decoder_and_of_a_query_stream(tmp_path):
    ours, theirs, tokenizer = both(tmp_path / "t5", "T5 ForConditionalGeneration")
    expected = theirs(**tokenizer(TEXTS[0], text_target=TEXTS[1], return_tensors="pt")).logits[0]
    assert_close(ours.logits([TEXTS[:2], TEXTS[0]]), [expected, expected[:1]])
    ours, theirs, tokenizer = both(tmp_path / "xlnet", "XLNet LMHeadModel")
    row = ours.tokenizer.encode(TEXTS[0])
    second = torch.eye(len(row))[None, [1]]
    inputs = {"input_ids": torch.tensor([row.ids]), "token_type_ids": torch.tensor([row.type_ids])}
    expected = theirs(**inputs, perm_mask=second.expand(1, len(row), -1), target_mapping=second).logits[0, 0]
    assert_close(ours.logits(TEXTS)[0][1], expected)


@pytest.mark.parametrize(("kind", "pool", "place"), [("Bert Model", "first", 0), ("Llama ForCausalLM", "last", -1)])
def test_pooled_vectors_in_python_and_in_files(kind, pool, place, cli, tmp_path):
    ours, theirs, tokenizer = both(tmp_path, kind)
    states = [theirs.base_model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    means = torch.stack([each.mean(0) for each in states])
    assert_close(ours.embed(TEXTS, rows=2), means)
    assert_close(ours.embed(TEXTS, pool=pool), torch.stack([each[place] for each in states]))
    assert_close([layers[-1] for layers in ours.embed(TEXTS, pool=None)], states)
    (tmp_path / "in.txt").write_text("\n".join(TEXTS))
    command = ("embed", tmp_path / "model", "--input", tmp_path / "in.txt", "--out")
    assert json.loads(cli(*command, tmp_path / "a.npy", "--pool", "mean", "--json").out)["sentences"] == 3
    assert_close(torch.from_numpy(np.load(tmp_path / "a.npy")), means)
    assert cli(*command, tmp_path / "a.hdf5", "--pool", "mean").status == 0
    with h5py.File(tmp_path / "a.hdf5") as file:
        assert_close(torch.from_numpy(np.stack([file[str(line)] for line in range(3)])), means)
    assert "Add --pool" in cli(*command, tmp_path / "b.npy").err


def test_mistakes_are_named(tmp_path):
    model = maskwork.load(publish(tmp_path, "GPT2", "LMHeadModel"))
    for call, message in (
        (lambda: model.embed(TEXTS, pool="man"), "Did you mean 'mean'"),
        (lambda: model.embed(TEXTS, pool="first"), "the first token sees no other"),
        (lambda: model.embed(["a", None]), r"`texts\[1\]` is None"),
        (lambda: model.logits(["a", "b" * 200]), r"texts\[1\]: it has 200 tokens"),
    ):
        with pytest.raises(maskwork.UserError, match=message):
            call()


def test_progress_shows_unless_the_caller_sets_a_level(capsys, monkeypatch):
    logger, model = logging.getLogger("maskwork"), maskwork.load(STORED / "xlnet")
    monkeypatch.setattr(ProgressDisplay.__init__, "__defaults__", (0, True))  # A line for each batch
    for name, value in {"handlers": [], "propagate": False, "level": logging.NOTSET}.items():
        monkeypatch.setattr(logger, name, value)
    model.embed(TEXTS, rows=2)
    assert capsys.readouterr().err.endswith("Embedding 67%\nEmbedding 100%\n")
    assert (logger.handlers, logger.level) == ([], logging.NOTSET)
    logger.setLevel(logging.WARNING)
    model.embed(TEXTS, rows=2)
    assert not capsys.readouterr().err
    logger.setLevel(logging.NOTSET)
