"""With the same weights and batch, the loss and every gradient are those of transformers."""

from dataclasses import replace
from itertools import islice

import pytest
import torch

from maskwork.checkpoint.exporting import export_model
from maskwork.checkpoint.hf import bert
from maskwork.collation import collate
from maskwork.config import load_config
from maskwork.data_pipeline.loader.build import SourceCatalog
from maskwork.models.families.t5 import buckets_of
from maskwork.models.memory import RecurrentMemory
from maskwork.parity.checks import Comparison, align
from maskwork.parity.hf_reference import HFReference
from maskwork.runs.models import open_model
from tests.checkpoint.published import LLAMA_3, publish
from tests.models.support import loaded, random_model

MODELS = {
    "xlnet": ("xlnet", {}),
    "xlnet-tanh-clamped": ("xlnet", {"activation": "gelu_tanh", "clamp_distance": 9}),
    "t5": ("t5", {"head_size": 12, "decoder_layers": 2, "max_distance": 20}),
    "t5-v1.1": ("t5", {"version": "1.1"}),
    "t5-v1.1-erf": ("t5", {"version": "1.1", "activation": "gelu"}),
    "bert": ("bert", {}),
    "bert-pairs": ("bert", {"next_sentence": True}),
    "distilbert": ("bert", {"segments": 0}),
    "roberta": ("bert", {"padding_id": 3, "activation": "relu"}),
    "xlm-r-classify": ("bert", {"padding_id": 0, "multilingual": True, "head": "classify", "labels": ("a", "b")}),
    "unilm": ("unilm", {"next_sentence": True}),
    "gpt": ("gpt", {}),
    **{
        f"{family}-classify": (family, {"head": "classify", "labels": ("a", "b", "c")})
        for family in ("xlnet", "bert", "gpt")
    },
    "distilbert-classify": ("bert", {"segments": 0, "head": "classify", "labels": ("a", "b")}),
    "modernbert-mean": ("modernbert", {"window": 8, "head": "classify", "labels": ("a", "b")}),
    "modernbert-qa": ("modernbert", {"window": 7, "global_layers": (1,), "head": "qa"}),
    "llama-bidirectional-window": ("llama", {"causal": False, "window": 5, "kv_heads": 2}),
    **{f"{family}-qa": (family, {"head": "qa"}) for family in ("xlnet", "unilm")},
}


@pytest.mark.parametrize("name", MODELS)
def test_every_check_of_align_passes(name, corpus):
    family, settings = MODELS[name]
    checks = list(align(random_model(family, corpus, **settings), steps=4))
    assert len(checks) == 7 and [check for check in checks if not check.passed] == []


@pytest.mark.parametrize(
    ("architecture", "kind", "options"),
    [
        ("ModernBert", "ForMaskedLM", {}),
        ("Llama", "ForCausalLM", {"rope_scaling": LLAMA_3, "head_dim": 8, "tie_word_embeddings": True}),
        ("Qwen2", "ForCausalLM", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("Qwen3", "ForCausalLM", {"head_dim": 12}),
        ("MT5", "ForConditionalGeneration", {}),
    ],
)
def test_a_model_that_transformers_made_aligns(architecture, kind, options, tmp_path):
    checks = list(align(open_model(publish(tmp_path, architecture, kind, **options)), steps=4))
    assert len(checks) == 7 and [check for check in checks if not check.passed] == []


@pytest.mark.parametrize(("architecture", "kind"), [("ModernBert", "ForMaskedLM"), ("Mistral", "ForCausalLM")])
def test_a_window_that_is_one_place_too_wide_fails(architecture, kind, tmp_path):
    options = {"local_attention": 81} if architecture == "ModernBert" else {"sliding_window": 40}
    saved = open_model(publish(tmp_path, architecture, kind, **options))
    wider = replace(saved, config=saved.config.changed(window=saved.config.window + 1))
    assert next(check for check in align(wider) if not check.passed).name == "forward pass"


def test_xlnet_with_memory_and_both_directions(corpus, tmp_path):
    saved = random_model("xlnet", corpus, length=16)
    export_model(saved, tmp_path)
    comparison = Comparison(loaded(saved), HFReference(tmp_path, saved.config, bi_data=True, mem_len=12, reuse_len=8))
    config = load_config(
        "xlnet-tiny", [f"data.train={corpus}", "out=.", "data.seq_len=16", "batch.global_size=4"]
    ).changed(model=saved.config)
    memory = RecurrentMemory(comparison.model.memory_shapes, range(4), torch.device("cpu"), torch.float32)
    for step, rows in enumerate(
        islice(SourceCatalog(saved.tokenizer, {str(corpus): str(corpus)}).mixture(config).batches(range(4)), 4)
    ):
        batch = collate(rows.examples, 0)
        assert batch.directions == (False, True) * 2 and batch.history.tolist() == [8 * step] * 4
        assert [check for check in comparison.loss_and_gradients(rows.examples, memory) if not check.passed] == []
        memory.commit()
        comparison.reference.memory = comparison.reference.next_memory
    assert len(comparison.reference.memory[0]) == 12


def test_the_published_buckets():
    offsets = torch.tensor([-200, -64, -16, -8, -1, 0, 1, 8, 16, 64, 200])
    assert buckets_of(offsets, 32, 128, True).tolist() == [15, 14, 10, 8, 1, 0, 17, 24, 26, 30, 31]
    assert buckets_of(offsets, 32, 128, False).tolist() == [31, 26, 16, 8, 1, 0, 0, 0, 0, 0, 0]


def test_a_broken_adapter_fails_at_its_layer(cli, trained, monkeypatch):
    assert cli("align", trained("unilm"), "--steps", 3).status == 0
    names = list(bert.BertAdapter.block)
    names[2], names[3] = names[3], names[2]
    monkeypatch.setattr(bert.BertAdapter, "block", tuple(names))
    result = cli("align", trained("unilm"), "--steps", 3)
    assert result.status == 1 and "first at blocks.0" in result.out


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["google/bert_uncased_L-2_H-128_A-2", "google-t5/t5-small", "google/flan-t5-small", "distilbert/distilgpt2"]
)
def test_published_models_align(name, hub, cli):
    hub(name)
    result = cli("align", name, "--steps", 100 if "bert_" in name else 5)
    assert result.status == 0, result.out
