"""Gemma 3, EuroBERT, mmBERT and Ettin, and the scalings of rotary positions: in, trained, and out again."""

import logging

import pytest
import torch
import transformers

import maskwork
from maskwork.checkpoint.exporting import export_model
from maskwork.errors import UserError
from maskwork.models.layers.positions import Frequencies
from maskwork.models.settings import RopeScaling
from maskwork.parity.checks import align
from maskwork.runs.models import open_model
from tests.checkpoint.published import SIZES, make_tokenizer, publish
from tests.checkpoint.support import edit_config
from tests.corpus import tiny
from tests.ranks import assert_same_run, launch

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 8.0}
SLOW = {"rope_theta": 50.0, "head_dim": 16}
"""So that a head has frequencies on both sides of YaRN's ramp, and on it."""
IDS = torch.arange(5, 45)[None] % 17 + 3


def by_kind(full, sliding):
    return {"full_attention": {"rope_theta": 50.0, **full}, "sliding_attention": {"rope_theta": 20.0, **sliding}}


def outputs(folder, kind):
    model = getattr(transformers, kind).from_pretrained(folder, attn_implementation="eager")
    return model(IDS)[0].detach()


MODELS = {
    "gemma": ("Gemma3", "ForCausalLM", {}),
    "gemma-linear": ("Gemma3", "ForCausalLM", {"rope_scaling": LINEAR, "tie_word_embeddings": False}),
    "gemma-both-ways": ("Gemma3", "ForCausalLM", {"use_bidirectional_attention": True, "sliding_window": 9}),
    "gemma-scaled-apart": ("Gemma3", "ForCausalLM", {"rope_parameters": by_kind(YARN, LINEAR)}),
    "gemma-classify": ("Gemma3", "TextForSequenceClassification", {"pad_token_id": 0}),
    "eurobert": ("EuroBert", "ForMaskedLM", {"rope_scaling": YARN, **SLOW}),
    **{
        f"eurobert-{pooling}": ("EuroBert", "ForSequenceClassification", {"classifier_pooling": pooling})
        for pooling in ("late", "mean", "bos")
    },
    "llama-linear": ("Llama", "ForCausalLM", {"rope_scaling": LINEAR}),
    "qwen3-yarn": ("Qwen3", "ForCausalLM", {"rope_scaling": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}, **SLOW}),
    "llama-yarn": ("Llama", "ForCausalLM", {"rope_scaling": YARN | {"beta_fast": 6, "truncate": False}, **SLOW}),
    "modernbert-yarn": ("ModernBert", "ForMaskedLM", {"rope_scaling": YARN | {"attention_factor": 1.3}}),
    "modernbert-scaled-apart": ("ModernBert", "ForMaskedLM", {"rope_parameters": by_kind(YARN, {})}),
    "mmbert": ("ModernBert", "ForMaskedLM", {"local_rope_theta": 160_000.0, "mask_token_id": 4}),
    "ettin": ("ModernBert", "ForMaskedLM", {"is_causal": False, "causal_mask": False}),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_equals_transformers_and_leaves_as_it_came(name, tmp_path):
    architecture, kind, options = MODELS[name]
    saved = open_model(source := publish(tmp_path / "source", architecture, kind, **options))
    checks = list(align(saved, steps=2))
    assert len(checks) == 7 and [check for check in checks if not check.passed] == []
    assert next(check for check in checks if check.name == "gradients").difference < 1e-4
    export_model(saved, tmp_path / "export")
    torch.testing.assert_close(outputs(tmp_path / "export", architecture + kind), outputs(source, architecture + kind))


def test_yarns_frequencies_are_the_papers():
    plain, scaled = (
        Frequencies(16, 10_000),
        Frequencies(16, 10_000, RopeScaling(type="yarn", factor=4, original_length=2048)),
    )
    assert (scaled.values() / plain.values()).tolist() == pytest.approx([1, 1, 1, 0.8125, 0.625, 0.4375, 0.25, 0.25])
    assert scaled.magnitude == pytest.approx(1.138629)


def test_the_language_model_of_a_gemma_with_images_is_taken(tmp_path, caplog):
    tokenizer = make_tokenizer("Gemma3")
    text = SIZES["Gemma3"] | {"vocab_size": len(tokenizer), "rope_scaling": LINEAR}
    vision = SIZES["Bert"] | {"image_size": 8, "patch_size": 4}
    torch.manual_seed(0)
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "source")
    tokenizer.save_pretrained(tmp_path / "source")
    export_model(open_model(tmp_path / "source"), tmp_path / "export")
    assert "image encoder is left out" in caplog.text
    expected = outputs(tmp_path / "source", "Gemma3ForConditionalGeneration")
    torch.testing.assert_close(outputs(tmp_path / "export", "Gemma3ForCausalLM"), expected)


@pytest.mark.parametrize(
    ("architecture", "kind", "harmless"),
    [
        ("Bert", "ForMaskedLM", {"directionality2": "bidi", "is_causal": False, "sliding_window": None, "owner": {}}),
        ("Llama", "ForCausalLM", {"unsloth_fixed": True, "rope_parameters": {"rope_type": "default", "twist": 1}}),
        ("T5", "ForConditionalGeneration", {"rotary": True}),
    ],
)
def test_options_that_transformers_does_not_read_are_named_and_passed_over(
    architecture, kind, harmless, tmp_path, caplog
):
    plain = open_model(publish(tmp_path, architecture, kind)).config
    edit_config(tmp_path, **harmless)
    with caplog.at_level(logging.WARNING):
        assert open_model(tmp_path).config == plain
    assert next(iter(harmless)) in caplog.text


@pytest.mark.parametrize(
    ("architecture", "kind", "option"),
    [
        ("ModernBert", "ForMaskedLM", {"causal_mask": True}),
        ("ModernBert", "ForMaskedLM", {"is_causal": True}),
        ("Gemma3", "ForCausalLM", {"final_logit_softcapping": 30.0}),
        ("Gemma3", "ForCausalLM", {"is_causal": False}),
    ],
)
def test_options_that_change_the_model_are_refused(architecture, kind, option, tmp_path):
    edit_config(publish(tmp_path, architecture, kind), **option)
    with pytest.raises(UserError, match=next(iter(option))):
        open_model(tmp_path)


@pytest.mark.parametrize(("architecture", "kind"), [("Gemma3", "ForCausalLM"), ("EuroBert", "ForMaskedLM")])
def test_a_phase_lengthens_a_published_models_context(architecture, kind, text_file, tmp_path):
    source = publish(tmp_path / "source", architecture, kind, max_position_embeddings=32, **SLOW)
    longer = {"after_step": 2, "data": {"seq_len": 64}, "model": {"rope_scaling": {"type": "yarn", "factor": 2}}}
    settings = {"model.init_from": source, "data.train": text_file, "out": tmp_path / "run", "phases": [longer]}
    maskwork.train(settings, "train.steps=4", "batch.global_size=2", "monitoring.port=0")
    model, text = maskwork.load(tmp_path / "run"), "The ship sails north, and the crew rows slowly up the river."
    model.export(tmp_path / "export")
    theirs = getattr(transformers, architecture + kind).from_pretrained(tmp_path / "export")
    rope = theirs.config.rope_parameters.get("full_attention", theirs.config.rope_parameters)
    assert (rope["rope_type"], rope["original_max_position_embeddings"]) == ("yarn", 32)
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")(text, return_tensors="pt").input_ids
    torch.testing.assert_close(model.logits([text])[0], theirs(ids).logits[0], atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "own"), [("gemma", "model.window=6"), ("eurobert", "model.kv_heads=1")])
def test_it_trains_the_same_on_two_tensor_by_two_pipeline_ranks(family, own, corpus, trained, tmp_path):
    scaling = {"gemma": "{type: linear, factor: 8}", "eurobert": "{type: yarn, factor: 4}"}[family]
    shape = (own, "model.dropout=0.1", f"model.rope_scaling={scaling}")
    layout = ("parallel.tensor=2", "parallel.pipeline=2", "parallel.sequence=true", "parallel.recompute=true")
    launch(*tiny(family, corpus, tmp_path, *shape, *layout, "batch.micro_size=6"), ranks=4).ok()
    assert_same_run(tmp_path, trained(family, *shape))
