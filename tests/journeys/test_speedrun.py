"""From a user's text, through the speedrun presets, to a held-out loss that transformers gives too."""

import json

import pytest
import torch
import transformers

import maskwork
from maskwork.config import read_settings
from tests.journeys.support import json_lines, sentences
from tests.journeys.test_likelihood import causal_nats
from tests.ranks import history


def trained(preset, folder, texts, *settings):
    """The run's summary, and its export."""
    (train := folder / "train.txt").write_text(sentences(1, 3000)[0])
    valid = json_lines(folder / "valid.jsonl", ({"text": text} for text in texts))
    own = (f"data.train={train}", f"data.valid={valid}", f"out={folder / 'run'}", "monitoring.port=0")
    summary = maskwork.train(preset, *own, "train.steps=6", "optimizer.warmup=2", "batch.global_size=4", *settings)
    maskwork.load(summary.out).export(folder / "export")
    return summary, folder / "export"


def test_the_decoder_exports_as_a_llama(tmp_path):
    summary, export = trained("speedrun-decoder", tmp_path, texts := sentences(1, 200, seed=1))
    nats, count = causal_nats(export, texts, 64)
    assert json.loads((export / "config.json").read_text())["model_type"] == "llama"
    assert summary.valid_loss == pytest.approx(nats / count, rel=1e-5)


def test_the_encoder_is_validated_on_masks_though_it_begins_causal(tmp_path):
    phases = [each | {"after_step": step} for step, each in enumerate(read_settings("speedrun")["phases"], 2)]
    # With every token masked, no chance is left.
    phases[0]["objective"] |= {"valid_mask_rate": 1, "random_share": 0, "kept_share": 0}
    texts = sentences(8, 5, seed=1)
    summary, export = trained("speedrun", tmp_path, texts, {"phases": phases}, "train.valid_every=1")
    model = transformers.AutoModelForMaskedLM.from_pretrained(export)
    tokenizer, nats, count = transformers.AutoTokenizer.from_pretrained(export), 0, 0
    for text in texts:
        ids = tokenizer(text, return_tensors="pt").input_ids
        masked, labels = ids.clone(), torch.full_like(ids, -100)
        masked[:, 1:-1], labels[:, 1:-1] = tokenizer.mask_token_id, ids[:, 1:-1]
        nats += model(masked, labels=labels).loss.item() * (ids.numel() - 2)
        count += ids.numel() - 2
    assert summary.valid_loss == pytest.approx(nats / count, rel=1e-5)
    assert "phase 1" in history(summary.out)[0]["valid_loss_by_set"]
