"""Runs whose rows hold copies of their text: on other layouts, under CUDA graphs, and with a user's own objective."""

import json
from dataclasses import replace

import numpy as np
import pytest
import transformers

import maskwork
from maskwork import Example, Tokens
from maskwork.ops import cpu
from tests.corpus import tiny
from tests.marks import exhaustive, slow
from tests.ranks import assert_same_run, history, launch
from tests.simulated_cuda import TRAINING_SECTIONS, SimulatedGpu

NAMES = ("block_diffusion", "pseudo_masked_lm", "masked_lm")
MIXED = {"name": "mixture", "parts": [{"name": name} for name in NAMES]}
# A step of each alone, and then micro-batches with both, with one or with neither.
PHASES = [
    {"after_step": 1, "objective": {"name": "pseudo_masked_lm"}},
    {"after_step": 2, "objective": MIXED, "data": {"seq_len": 26}},
]
SETTINGS = ("objective.name=block_diffusion", f"phases={json.dumps(PHASES)}", "model.dropout=0.1", "train.steps=5")
SETTINGS += ("train.valid_every=2", "train.valid_batches=1")


@pytest.mark.parametrize(
    ("family", "layout", "ranks"),
    [
        slow("modernbert", ("parallel.tensor=2", "parallel.sequence=true", "parallel.pipeline=2"), 8),
        exhaustive("llama", ("parallel.context=2", "parallel.recompute=true"), 2),
    ],
    ids=["three axes", "context"],
)
def test_they_match_one_process_and_resume_on_another_layout(family, layout, ranks, corpus, trained, tmp_path):
    command = tiny(family, corpus, tmp_path, *SETTINGS)
    launch(*command, *layout, "batch.micro_size=2", "train.stop_at=3", ranks=ranks).ok()
    launch(*command, "parallel.zero=2", ranks=2).ok()
    assert_same_run(tmp_path, trained(family, *SETTINGS))
    lines = history(tmp_path)
    assert set(lines[2]["objective_loss"]) == set(NAMES) and 12 * 19 < lines[0]["tokens"] <= 12 * 21


@pytest.mark.slow
def test_graphs_replay_them_and_a_gpu_writes_the_same_blocks(corpus, trained, tmp_path):
    phases = [{"after_step": 5, "objective": {"name": "block_diffusion"}}]
    settings = ("objective.name=pseudo_masked_lm", f"phases={json.dumps(phases)}", "train.steps=10", "model.layers=1")
    settings += ("model.dropout=0.1", "batch.global_size=4", "train.valid_every=0")
    run, gpu = tmp_path / "run", SimulatedGpu(bf16=False, sections=TRAINING_SECTIONS, reports=tmp_path / "reports")
    launch(*tiny("llama", corpus, run, *settings, "train.graphs=on"), gpu=gpu).ok()
    assert_same_run(run, trained("llama", *settings))
    replayed = [
        bool(step["launches"].get("graph")) and not step["products"] for step in gpu.report()["sections"]["step"]
    ]
    assert any(replayed[:5]) and any(replayed[5:]), replayed
    command = ("generate", run, "A class", "--max-new-tokens", 9, "--temperature", 1)
    assert launch(*command, gpu=SimulatedGpu(bf16=False)).ok().out == launch(*command).ok().out


@pytest.mark.slow
def test_a_users_text_is_previewed_planned_trained_aligned_and_exported(text_file, tmp_path, cli):
    settings = (f"data.train={text_file}", "phases=[]", "data.vocab_size=400")
    (shown,) = json.loads(cli("data", "preview", "unilm2-tiny", *settings, "--count=1", "--json").out)["examples"]
    assert shown["input"].count("⟦<mask>⟧") == shown["input"].count("⟦<pseudo>⟧") > 0
    assert cli("plan", "llama-1b", "objective.name=block_diffusion", "--devices=8", "--memory=80GB").status == 0
    run, export = tmp_path / "run", tmp_path / "export"
    launch("train", "unilm2-tiny", *settings, f"out={run}", "train.steps=2", "monitoring.port=0").ok()
    assert cli("align", run).status == cli("export", run, "--out", export).status == 0
    tokenizer, stock = (x.from_pretrained(export) for x in (transformers.AutoTokenizer, transformers.BertForMaskedLM))
    (ours,) = maskwork.load(run).logits(["A <pseudo> is"])
    inputs = tokenizer("A <pseudo> is", return_tensors="pt")
    assert tokenizer.convert_tokens_to_ids("<pseudo>") in inputs.input_ids
    assert (stock(**inputs).logits[0] - ours).abs().max() < 1e-4


def twice(window, rng, vocabulary):
    """Each token is asked for at a private mask, which sees the tokens before it."""
    text = window.tokens[: len(window) // 2]
    places, private = np.arange(len(text)), np.repeat([False, True], len(text))
    ids, rank = np.append(text, [vocabulary.named["mask"]] * len(text)), np.append(2 * places + 1, 2 * places)
    tokens = Tokens(ids, rank, position=np.tile(places, 2), private=private)
    return Example(tokens, len(text) + places, text, consumed=len(text), copies=len(text))


def blind_to_private_keys(rank):
    forward = cpu.CpuAttention.attention_forward

    def blind(self, q, k, v, scoring):
        return forward(self, q, k, v, replace(scoring, visibility=replace(scoring.visibility, key_private=None)))

    cpu.CpuAttention.attention_forward = blind


@pytest.mark.slow
def test_a_users_objective_may_have_private_tokens_and_their_kernels_are_checked(corpus, tmp_path):
    own = (f"objective={{name: '{__name__}:twice'}}", "train.steps=1", "train.valid_every=0", "data.seq_len=20")
    launch(*tiny("gpt", corpus, tmp_path / "run", *own)).ok()
    assert history(tmp_path / "run")[0]["tokens"] == 12 * 10
    refused = launch(*tiny("gpt", corpus, tmp_path / "blind", *own), before=blind_to_private_keys)
    assert refused.status == 2 and "SELF-CHECK FAILED: attention" in refused.err
    refused = launch(*tiny("xlnet", corpus, tmp_path / "xlnet", *own))
    assert refused.status == 2 and "cannot put two tokens at one position" in refused.err
