"""An export's README.md tells how the model was trained, and nothing of the machine that trained it."""

import json
import shutil
from dataclasses import replace

from huggingface_hub import ModelCard

import maskwork
from maskwork.checkpoint.model_card import model_card
from maskwork.runs.models import open_model
from tests.checkpoint.published import publish


def test_a_run_s_card_has_its_recipe_and_losses(trained, corpus, tmp_path):
    maskwork.load(run := trained("gpt")).export(tmp_path / "out")
    card = ModelCard.load(tmp_path / "out" / "README.md")
    assert card.data.to_dict() == {"library_name": "transformers", "tags": ["maskwork"]}
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert f"| 6 | {last['loss']:.4f} | {last['valid_loss']:.4f} |" in card.text
    for part in ("GPT2LMHeadModel", "`name=causal_lm`", "`clip=0.05`", "12 rows of up to 21", f"`path={corpus.name}`"):
        assert part in card.text
    assert str(corpus.parent) not in card.text


def test_only_the_phases_and_losses_up_to_the_checkpoint_are_told(trained, tmp_path):
    saved = open_model(shutil.copytree(trained("gpt"), tmp_path / "run"))
    source = {"path": "https://reader:secret@example.org/corpora/news?signature=secret", "weight": 2}
    saved.checkpoint.manifest.config["phases"] = [
        {"after_step": 2, "data": {"train": [source]}, "model": {"rope_scaling": None}},
        {"after_step": 6, "optimizer": {"lr": 0.125}},
    ]
    lines = [{"step": step, "step_seconds": 1, "loss": step, "valid_loss_by_set": {"a|b": step / 8}} for step in (6, 7)]
    (saved.folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    card = model_card(saved)
    assert "| After step 2 | `data.train.0.path=news`, `data.train.0.weight=2`, `model.rope_scaling=null` |" in card
    assert card.endswith("| Loss on a\\|b |\n| --- | --- | --- |\n| 6 | 6.0000 | 0.7500 |\n")
    assert "secret" not in card and "0.125" not in card
    assert "history was not beside" in model_card(replace(saved, history=list))


def test_an_import_s_card_claims_no_training(tmp_path):
    card = model_card(open_model(publish(tmp_path / "source", "Qwen3", "ForCausalLM", is_causal=False)))
    assert "converted from `source`" in card and "both sides" in card and "Recipe" not in card
