"""Other programs' models come in as they are, or are refused."""

import os
import pickle

import pytest
import torch
from safetensors.torch import load_file

from maskwork.checkpoint import exporting
from maskwork.parity.hf_reference import HFReference
from maskwork.runs.models import open_model
from tests.checkpoint.support import edit_config, edit_weights, weights_of
from tests.models.support import random_model


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("xlnet", {}),
        ("t5", {}),
        ("t5", {"version": "1.1"}),
        ("bert", {}),
        ("bert", {"segments": 0}),
        ("gpt", {}),
        ("t5", {"version": "1.1", "multilingual": True}),
        ("bert", {"padding_id": 2, "multilingual": True}),
        ("modernbert", {"window": 6, "rope_base": 50, "local_rope_base": 20, "pooling": "first"}),
        ("llama", {"kv_heads": 2, "tied": False, "rope_scaling": {"factor": 2, "original_length": 16}}),
        ("llama", {"qk_norm": True, "causal": False, "window": 6, "global_layers": (1,)}),
    ],
)
def test_what_transformers_saves_comes_in(family, settings, corpus, tmp_path):
    saved = random_model(family, corpus, **settings)
    exporting.export_model(saved, tmp_path / "ours")
    HFReference(tmp_path / "ours", saved.config).model.save_pretrained(tmp_path / "theirs", max_shard_size="100KB")
    imported, unstated = open_model(tmp_path / "theirs").config, {"memory", "next_sentence"}
    assert imported.model_dump(exclude=unstated) == saved.config.model_dump(exclude=unstated)
    torch.testing.assert_close(weights_of(tmp_path / "theirs"), weights_of(tmp_path / "ours"), atol=0, rtol=0)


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


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: edit_config(folder, model_type="mamba"), "architecture 'mamba'"),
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
