"""Exports open in stock transformers, with the same logits."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
import torch
import transformers

from maskwork.checkpoint import exporting
from maskwork.collation import collate
from maskwork.errors import UserError
from maskwork.models import ForwardContext, get_model_spec
from maskwork.parity.checks import align
from maskwork.parity.hf_reference import HFReference
from maskwork.parity.samples import sample_rows
from maskwork.rows import row_format
from maskwork.runs.models import open_model
from tests.checkpoint.support import weights_of
from tests.corpus import TRANSFORMERS
from tests.models.support import loaded, random_model

AUTO = {"xlnet": "CausalLM", "t5": "Seq2SeqLM", "unilm": "PreTraining", "bert": "MaskedLM", "gpt": "CausalLM"}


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
    batch = collate(next(sample_rows(saved)), 0)
    torch.testing.assert_close(
        loaded(saved).predict(ForwardContext(batch))[batch.labels >= 0],
        HFReference(tmp_path, saved.config).predict(batch)[0][batch.labels >= 0],
        atol=1e-5,
        rtol=1e-5,
    )
    torch.testing.assert_close(weights_of(tmp_path), weights_of(trained(family)), atol=0, rtol=0)
    assert cli("export", trained(family), "--out", tmp_path).status == 2

    pairs = [("A short one.", "Naïve 长江"), ("A much longer first text, to force padding.", "B")]
    ours = saved.tokenizer.backend
    encoded = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        *map(list, zip(*pairs, strict=True)), padding=True, return_tensors="np"
    )
    for row, pair in enumerate(pairs):
        first, second = (np.array(ours.encode(text).ids) for text in pair)
        real = encoded["attention_mask"][row] == 1
        if family == "t5":
            assert encoded["input_ids"][row][real].tolist() == [*first, 1, *second, 1]
            continue
        tokens = row_format(saved.config, saved.tokenizer.vocabulary).lay_out(first, second).tokens
        assert encoded["input_ids"][row][real].tolist() == tokens.ids.tolist()
        assert family == "gpt" or encoded["token_type_ids"][row][real].tolist() == tokens.segment.tolist()
    assert encoded["attention_mask"][0][0 if family == "xlnet" else -1] == 0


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


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("bert", {"segments": 0, "norm_eps": 1e-3}, r"fixed model\.norm_eps"),
        ("bert", {"padding_id": 0, "next_sentence": True}, "no next-sentence head"),
        ("modernbert", {"kv_heads": 2}, r"model\.kv_heads"),
        ("llama", {"qk_norm": True, "qkv_bias": True}, "not both"),
        ("llama", {"window": 4, "global_layers": (0,)}, r"model\.global_layers"),
        ("llama", {"heads": 3, "head_size": 8}, "must divide its width"),
    ],
)
def test_a_setting_that_transformers_has_no_option_for_is_refused(family, settings, message, corpus, tmp_path):
    with pytest.raises(UserError, match=message):
        exporting.export_model(random_model(family, corpus, **settings), tmp_path)


def test_a_tokenizer_that_transformers_would_replace_is_warned_of(corpus, tmp_path, caplog):
    exporting.export_model(saved := random_model("llama", corpus, qkv_bias=True), tmp_path)
    text, loaded_as_told = "In 1984, it's so.", transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert "with PreTrainedTokenizerFast" in caplog.text
    assert loaded_as_told.encode(text) == saved.tokenizer.backend.encode(text).ids


GPT_WITHOUT_ADAPTER = replace(get_model_spec("gpt"), adapter=None)


def test_a_family_without_an_adapter_is_neither_exported_nor_aligned(corpus, tmp_path):
    saved = random_model(f"{__name__}:GPT_WITHOUT_ADAPTER", corpus)
    with pytest.raises(UserError, match="has no state-dict adapter"):
        exporting.export_model(saved, tmp_path / "out")
    with pytest.raises(UserError, match="has no state-dict adapter"):
        next(align(saved))
    assert not list(tmp_path.iterdir())
