"""Objectives on backbones that were not made for them, and the tokens that they add."""

import json
import math
import random

import pytest
import torch
import transformers

import maskwork
from maskwork.config import read_settings
from maskwork.planning.limits import warn_of_unused_settings
from maskwork.runs.models import open_model
from tests.checkpoint.published import make_tokenizer, publish
from tests.checkpoint.support import weights_of
from tests.corpus import tiny
from tests.ranks import assert_same_run, history, launch
from tests.recipes import recipe_of
from tests.simulated_cuda import TRAINING_SECTIONS, SimulatedGpu
from tests.training.test_learning import LETTERS, QUICK

NEW = ("masked_diffusion", "masked_next_token", "fill_in_the_middle")


def mixed(*names):
    return "objective.name=mixture", f"objective.parts={json.dumps([{'name': name} for name in names])}"


@pytest.mark.parametrize(
    ("family", "ranks"), [("llama", 2), pytest.param("modernbert", 8, marks=pytest.mark.slow)], ids=str
)
def test_the_new_objectives_match_one_process_and_resume_on_another_layout(family, ranks, corpus, trained, tmp_path):
    settings = (*mixed(*NEW, "masked_lm"), "train.steps=4", "train.valid_every=2", "train.valid_batches=1")
    layout = ("parallel.tensor=2", "parallel.sequence=true", f"parallel.pipeline={min(2, ranks // 2)}")
    launch(
        *tiny(family, corpus, tmp_path, *settings, *layout, "batch.micro_size=3", "train.stop_at=2"), ranks=ranks
    ).ok()
    launch(*tiny(family, corpus, tmp_path, *settings, "parallel.zero=2"), ranks=2).ok()
    assert_same_run(tmp_path, trained(family, *settings))
    assert {name for line in history(tmp_path) for name in line["objective_loss"]} == {*NEW, "masked_lm"}


@pytest.mark.slow
def test_on_a_gpu_they_take_no_more_launches_or_waits_than_their_kin(corpus, trained, tmp_path):
    for names in (("causal_lm", "fill_in_the_middle"), ("masked_lm", "masked_next_token", "masked_diffusion")):
        # Two steps of each, of which the second is counted.
        phases = [{"after_step": 2 * index, "objective": {"name": name}} for index, name in enumerate(names)]
        settings = (f"objective.name={names[0]}", f"phases={json.dumps(phases[1:])}", f"train.steps={2 * len(names)}")
        settings += ("model.layers=1", "train.valid_every=0", "batch.global_size=4", "train.graphs=off")
        run, gpu = (
            tmp_path / names[-1],
            SimulatedGpu(bf16=False, sections=TRAINING_SECTIONS, reports=tmp_path / names[0]),
        )
        launch(*tiny("llama", corpus, run, *settings), gpu=gpu).ok()
        assert_same_run(run, trained("llama", *settings))
        steps = gpu.report()["sections"]["step"][1::2]
        counts = torch.tensor([[sum(step[kind].values()) for kind in ("launches", "host_waits")] for step in steps])
        assert len(counts) == len(names) and (counts <= counts[0]).all() and counts[0, 0] > 50
    command = ("generate", run, "A class", "--max-new-tokens", 3, "--temperature", 1)
    assert launch(*command, gpu=SimulatedGpu(bf16=False)).ok().out == launch(*command).ok().out


@pytest.mark.slow
def test_no_new_objective_guesses_random_tokens_but_each_learns_text(tmp_path, cli):
    rng, losses = random.Random(0), {}
    for text, run in (("random", 1), ("runs", 30)):
        file, corpus, out = tmp_path / f"{text}.txt", tmp_path / text, tmp_path / f"{text}-run"
        file.write_text("".join(rng.choice(LETTERS) * run for _ in range(200_000 // run)))
        cli("data", "prepare", file, "--out", corpus, "--vocab-size", 500, "--valid-fraction", 0.1)
        launch(*tiny("llama", corpus, out, *QUICK, *mixed(*NEW), "train.steps=150", "train.valid_every=0")).ok()
        for name in NEW:
            options = (f"objective.name={name}", "--draws=1", "--limit=800", "--json")
            scored = cli("evaluate", "lm", out, "--data", corpus, *options)
            losses[text, name] = json.loads(scored.out)["text_loss"]
    chance = math.log(len(LETTERS))
    for name in NEW:
        assert chance - 0.01 < losses["random", name] < chance + 0.5 and losses["runs", name] < chance - 0.5, losses


def test_an_import_gains_the_mask_and_stops_being_causal(text_file, tmp_path, cli):
    start, run, corpus = publish(tmp_path / "start", "GPT2", "LMHeadModel"), tmp_path / "run", tmp_path / "corpus"
    cli("data", "prepare", text_file, "--out", corpus, "--tokenizer", start)
    settings = (f"model.init_from={start}", f"data.train={corpus}", f"out={run}", "objective.name=masked_diffusion")
    settings += ("data.seq_len=16", "batch.global_size=4", "optimizer.lr=0", "train.steps=2", "train.valid_every=0")
    (tmp_path / "run.yaml").write_text("monitoring: {port: 0}")
    first = launch("train", tmp_path / "run.yaml", *settings, "train.stop_at=1", "parallel.tensor=2", ranks=2).ok()
    assert first.err.count("Added to it and to the embedding: <mask> as id 257") == 1
    assert "Added" not in launch("train", tmp_path / "run.yaml", *settings).ok().err

    before, after = (weights_of(model)["embedding.tokens"] for model in (start, run))
    torch.testing.assert_close(after, torch.cat((before, before.mean(0, keepdim=True))))
    assert open_model(start).config.causal and not open_model(run).config.causal
    model = maskwork.load(run)
    assert model.generate("A", max_new_tokens=5) == model.generate("A", max_new_tokens=5, diffusion_steps=5)
    model.export(tmp_path / "export")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "export").mask_token_id == 257
    refused = cli("evaluate", "lm", start, "--data", corpus, "objective.name=masked_lm")
    assert refused.status == 2 and "A new run of `maskwork train` adds" in refused.err


@pytest.mark.slow
def test_tokens_are_added_for_every_phase_at_the_start_and_never_later(text_file, tmp_path):
    start, run = publish(tmp_path / "start", "GPT2", "LMHeadModel"), tmp_path / "run"
    both = {"name": "mixture", "parts": [{"name": "causal_lm"}, {"name": "masked_lm"}]}
    recipe = {
        "model": {"init_from": str(start)},
        "data": {"train": str(text_file), "seq_len": 16},
        "batch": {"global_size": 4},
        "train": {"steps": 3, "valid_every": 0},
        "checkpoint": {"every": 1, "keep": 3},
        "monitoring": {"port": 0},
        "phases": [{"after_step": 1, "objective": {"name": "masked_lm"}}, {"after_step": 2, "objective": both}],
    }
    (tmp_path / "run.yaml").write_text(json.dumps(recipe))
    assert "<mask> as id 257" in launch("train", tmp_path / "run.yaml", f"out={run}").ok().err
    saved = sorted((run / "checkpoints").glob("step-*"))
    assert [open_model(each).config.causal for each in saved] == [True, False, False]
    launch("train", run / "config.yaml", f"out={tmp_path / 'again'}").ok()
    assert_same_run(tmp_path / "again", run)

    branch = (f"train.branch_from={saved[0]}", "objective.name=fill_in_the_middle", "phases=[]")
    refused = launch("train", tmp_path / "run.yaml", f"out={tmp_path / 'branch'}", *branch)
    assert refused.status == 2 and "needs <fim_prefix>" in refused.err and f"model.init_from={run}" in refused.err
    refused = launch("train", tmp_path / "run.yaml", f"out={tmp_path / 'wide'}", "model.vocab_size=259")
    assert refused.status == 2 and "leave out model.vocab_size" in refused.err


def test_a_llama_takes_the_start_token_of_its_tokenizer_and_each_source_adds_its_tokens(text_file, tmp_path, cli):
    make_tokenizer("GPT2", add_bos_token=True).save_pretrained(tmp_path)
    sources = [{"path": str(text_file), "objective": {"name": name}} for name in ("masked_lm", "fill_in_the_middle")]
    settings = (f"data.tokenizer={tmp_path}", f"data.train={json.dumps(sources)}", "data.seq_len=16")
    shown = cli("data", "preview", "llama-tiny", *settings, "--count", 8, "--json")
    assert "<mask> as id 257, <fim_prefix> as id 258" in shown.err
    assert all(example["input"].startswith("<|endoftext|>") for example in json.loads(shown.out)["examples"])


def test_an_encoder_trained_causally_writes_and_gives_a_likelihood(trained, text_file, cli):
    run = trained("bert", "objective.name=causal_lm", "train.steps=1", "train.valid_every=0")
    model = maskwork.load(run)
    assert model.generate(["A class", ""], max_new_tokens=4) == model.generate(
        ["A class", ""], max_new_tokens=4, cache=False
    )
    result = json.loads(cli("evaluate", "lm", run, "--data", text_file, "--limit", 8, "--json").out)
    assert result["likelihood"] == "exact" and 1 < result["text_loss"] / math.log(2) / result["bits_per_byte"] < 4


@pytest.mark.parametrize(
    ("settings", "idle"),
    [
        (("objective.name=masked_lm", "optimizer.name=muon", "optimizer.muon_momentum=0.9"), ""),
        (("model.causal=false", *mixed("causal_lm", "masked_lm")), ""),
        (("model.causal=false",), "model.causal"),
        (("optimizer.muon_momentum=0.9",), "optimizer.muon_momentum"),
        (("optimizer.name=adafactor",), "optimizer.betas"),
    ],
)
def test_a_setting_that_the_objective_or_the_optimizer_overrules_is_named(settings, idle, caplog):
    recipe = recipe_of(read_settings("llama-tiny", ["data.train=x", "out=y", *settings]))
    warn_of_unused_settings(recipe)
    assert [message.rpartition(": ")[2] for message in caplog.messages] == [f"{idle}."] * bool(idle)
