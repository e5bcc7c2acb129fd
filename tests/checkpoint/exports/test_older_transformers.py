"""Each architecture's export gives the same ids and logits in the last transformers 4, or names a later version."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from maskwork.checkpoint.exporting import export_model
from maskwork.checkpoint.hf import ADAPTERS
from maskwork.runs.models import open_model
from tests.checkpoint.exports import opened
from tests.checkpoint.published import LLAMA_3, WITH_EXPERTS, make_tokenizer, publish
from tests.corpus import TRANSFORMERS
from tests.models.support import random_model

OLDER = Path(os.environ.get("MASKWORK_TEST_TRANSFORMERS_4") or Path(__file__).parents[3] / ".tools/transformers-4")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (OLDER / "transformers").is_dir(), reason="`make test-slow` installs transformers 4"),
]

FULL, SLIDING = "full_attention", "sliding_attention"
PLAIN = {"rope_type": "default", "rope_theta": 50.0}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 4.0}
YARN = LINEAR | {"rope_type": "yarn", "original_max_position_embeddings": 64}
PUBLISHED = {
    **{
        name: (name, "ForMaskedLM", {})
        for name in ("Bert", "DistilBert", "Roberta", "XLMRoberta", "ModernBert", "EuroBert")
    },
    **{name: (name, "LMHeadModel", {}) for name in ("GPT2", "XLNet")},
    **{name: (name, "ForConditionalGeneration", {}) for name in ("T5", "MT5")},
    **{name: (name, "ForCausalLM", {}) for name in ("Llama", "Qwen2", "Qwen3", "Gemma3", *WITH_EXPERTS)},
    "Mistral": ("Mistral", "ForCausalLM", {"sliding_window": 4}),
    "Llama-3": ("Llama", "ForCausalLM", {"rope_parameters": LLAMA_3}),
    "yarn-Llama": ("Llama", "ForCausalLM", {"rope_parameters": YARN}),
    "linear-Qwen3": ("Qwen3", "ForCausalLM", {"rope_parameters": LINEAR}),
    "linear-Gemma3": ("Gemma3", "ForCausalLM", {"rope_parameters": {FULL: LINEAR, SLIDING: PLAIN}}),
    "all-scaled-Gemma3": ("Gemma3", "ForCausalLM", {"rope_parameters": {FULL: LINEAR, SLIDING: LINEAR}}),
    "bidirectional-Gemma3": ("Gemma3", "ForCausalLM", {"use_bidirectional_attention": True}),
    "yarn-ModernBert": ("ModernBert", "ForMaskedLM", {"rope_parameters": {FULL: YARN, SLIDING: PLAIN}}),
    "all-scaled-ModernBert": ("ModernBert", "ForMaskedLM", {"rope_parameters": {FULL: LINEAR, SLIDING: LINEAR}}),
    "T5-1.1": ("T5", "ForConditionalGeneration", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    "generator": ("Electra", "ForMaskedLM", {}),
    "discriminator": ("Electra", "ForPreTraining", {}),
    "classifier": ("Bert", "ForSequenceClassification", {}),
    "bidirectional-Llama": ("Llama", "ForCausalLM", {"is_causal": False}),
    "aperiodic-ModernBert": ("ModernBert", "ForMaskedLM", {"layer_types": [SLIDING, FULL]}),
}
TOO_NEW = {
    "EuroBert",
    "all-scaled-Gemma3",
    "yarn-ModernBert",
    "bidirectional-GPT",
    "bidirectional-Llama",
    "aperiodic-ModernBert",
}
OURS = {family: (family, {}) for family in (*TRANSFORMERS, "llama", "modernbert")}
OURS["bidirectional-GPT"] = ("gpt", {"causal": False})


@pytest.fixture(scope="module")
def exports(tmp_path_factory, corpus):
    """The folder that has each model's export and perhaps its source, and what transformers 4 made of each export."""
    folder = tmp_path_factory.mktemp("exports")
    for name, (architecture, kind, options) in PUBLISHED.items():
        own_roles = {"extra_special_tokens": {"image_token": "<image>"}} if architecture == "Gemma3" else {}
        tokenizer = make_tokenizer(architecture, **own_roles)
        tokenizer.add_special_tokens({"extra_special_tokens": ["<hl>"]}, replace_extra_special_tokens=False)
        export_model(
            open_model(publish(folder / f"{name}-source", architecture, kind, tokenizer, **options)), folder / name
        )
    for name, (family, settings) in OURS.items():
        export_model(random_model(family, corpus, **settings), folder / name)
    command = [sys.executable, "-P", opened.__file__, "results.pt", *PUBLISHED, *OURS]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(OLDER)}, check=True)
    results = torch.load(folder / "results.pt")
    assert results["version"].startswith("4.")
    return folder, results


@pytest.mark.parametrize("name", [*PUBLISHED, *OURS])
def test_an_export_gives_the_same_in_transformers_4(name, exports):
    folder, results = exports
    expected, got = opened.opened(folder / (f"{name}-source" if name in PUBLISHED else name)), results[name]
    assert ("needs transformers 5" in (folder / name / "README.md").read_text()) == (name in TOO_NEW)
    if name in TOO_NEW:
        assert isinstance(got, str) or not torch.allclose(got["logits"], expected["logits"], atol=1e-3)
        return
    assert not isinstance(got, str), got
    assert (got["ids"], got["special"]) == (expected["ids"], expected["special"])
    torch.testing.assert_close(got["logits"], expected["logits"], atol=1e-4, rtol=1e-4)


def test_every_architecture_is_among_them(exports):
    covered = {json.loads(file.read_text())["model_type"] for file in exports[0].glob("*/config.json")}
    assert covered == {name for name, adapter in ADAPTERS.items() if adapter.file_format == "transformers"}
