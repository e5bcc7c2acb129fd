"""What a user has not set comes from the model that a run starts from, and a stored run keeps what it began with."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard

import maskwork
from maskwork.config.phases import phases_of
from maskwork.planning.facts import Facts, StoredRun
from maskwork.planning.resolve import resolve
from maskwork.runs import models
from maskwork.runs.models import open_model
from maskwork.training.facts import facts_of
from maskwork.training.written import read_command
from tests.checkpoint.published import LLAMA_3
from tests.journeys.support import json_lines, language_model, sentences
from tests.ranks import history, launch

MASKED_LLAMA = ("objective.name=masked_next_token", "objective.mask_rate=0.3", "model.dropout=0.2")


def resolved(*overrides, source=None, resumed=None):
    command = read_command(source or {}, ["data.train=x", "out=y", *overrides])
    start = command.values["model"].get("init_from")
    stored = StoredRun(Path("y"), *resumed, amend=True) if resumed else None
    recipe = resolve(command, Facts(initial_model=start and facts_of(open_model(start)), stored=stored))
    return recipe.settings


@pytest.mark.parametrize(
    ("architecture", "options", "dropout", "seq_len"),
    [
        ("Bert", {"hidden_dropout_prob": 0.3, "attention_probs_dropout_prob": 0.2}, 0.2, 512),
        ("DistilBert", {"dropout": 0.0, "max_position_embeddings": 40}, 0.0, 40),
        ("GPT2", {}, 0.1, 128),
        ("T5", {"dropout_rate": 0.05}, 0.05, 512),
        ("XLNet", {"dropout": 0.25}, 0.25, 512),
        ("ModernBert", {"attention_dropout": 0.15, "max_position_embeddings": 96}, 0.15, 96),
        ("Qwen3", {"max_position_embeddings": 40960}, 0.0, 2048),
    ],
)
def test_an_import_brings_its_dropout_and_length(architecture, options, dropout, seq_len, tmp_path):
    start = f"model.init_from={language_model(tmp_path, architecture, **options)}"
    settings = resolved(start)
    assert (settings.model.dropout, settings.data.seq_len) == (dropout, seq_len)
    settings = resolved(start, "model.dropout=0.1", "data.seq_len=32", "optimizer.lr=1e-3", "optimizer.warmup=7")
    assert (settings.model.dropout, settings.data.seq_len) == (0.1, 32)
    assert (settings.optimizer.lr, settings.optimizer.warmup) == (1e-3, 7)


def test_a_preset_s_rates_are_not_for_trained_weights(tmp_path):
    start = f"model.init_from={language_model(tmp_path, 'Bert', hidden_size=768, hidden_dropout_prob=0.0)}"
    small = resolved(start, "train.steps=200", source="bert-tiny")
    assert (small.model.dropout, small.optimizer.lr, small.optimizer.warmup) == (0, pytest.approx(1.25e-5, 0.05), 20)
    large = resolved(start, source="bert-base")
    assert (large.optimizer.lr, large.optimizer.warmup, large.optimizer.schedule) == (1e-4, 1000, "linear")
    unilm = resolved(start, source="unilm-base")  # Its authors started from BERT.
    assert (unilm.optimizer.lr, unilm.optimizer.warmup) == (3e-5, 40000)


def test_a_stored_run_keeps_the_defaults_that_it_began_with(tmp_path):
    start = f"model.init_from={language_model(tmp_path, 'Llama')}"
    earlier = ("model.dropout=0.1", "optimizer.lr=1e-3", "optimizer.warmup=100", "data.seq_len=512")
    stored = resolved(start, *earlier, "model.rope_scaling={factor: 2, original_length: 8192}")
    again = resolved(start, "model.rope_scaling.factor=2", resumed=(phases_of(stored), 5))
    assert again.model_dump() == stored.model_dump()


def test_a_short_run_from_random_weights_ends_its_warm_up():
    short = resolved("model.family=gpt", "train.steps=50")
    assert (short.optimizer.warmup, resolved("model.family=gpt").optimizer.warmup) == (5, 100)
    assert resolved("model.family=gpt", resumed=(phases_of(short), 50)).optimizer.warmup == 5


def test_scaling_starts_from_the_length_that_was_trained(tmp_path):
    def lengths(settings):
        return [(scaling := p.config.model.rope_scaling) and scaling.original_length for p in phases_of(settings)]

    phases = [
        {"after_step": step, "data.seq_len": 64 * factor, "model.rope_scaling.factor": factor}
        for step, factor in ((2, 4), (4, 8))
    ]
    assert lengths(resolved(f"phases={json.dumps(phases)}", source="llama-tiny")) == [None, 64, 64]
    longer = ("data.seq_len=256", "model.rope_scaling.factor=8")
    past = (phases_of(resolved(source="llama-tiny")), 5)
    assert lengths(resolved(*longer, source="llama-tiny", resumed=past)) == [None, 64]
    plain = language_model(tmp_path / "plain", "Llama", max_position_embeddings=48)
    assert lengths(resolved(f"model.init_from={plain}", *longer)) == [48]
    scaled = language_model(tmp_path / "scaled", "Llama", rope_scaling=LLAMA_3 | {"high_freq_factor": 3.0})
    scaling = resolved(f"model.init_from={scaled}", *longer).model.rope_scaling
    assert (scaling.factor, scaling.high_freq_factor, scaling.original_length) == (8, 3, 64)


@pytest.mark.parametrize(
    ("family", "overrides"), [("llama", MASKED_LLAMA), ("xlnet", ("model.memory=5",)), ("elmo", ())]
)
def test_a_run_and_its_export_hand_on_the_same(family, overrides, trained, cli, tmp_path):
    maskwork.load(run := trained(family, *overrides)).export(export := tmp_path / "export")
    began = yaml.safe_load((run / "config.yaml").read_text())
    pairs = json_lines(tmp_path / "pairs.jsonl", [{"good": "The class is a name.", "bad": "The is class a name."}])
    scored = []
    for start in (run, export):
        settings = resolved(f"model.init_from={start}").model_dump(mode="json")
        assert (settings["objective"], settings["data"]["seq_len"]) == (began["objective"], 21)
        for key in ("dropout", "memory", "negatives"):
            assert settings["model"].get(key) == began["model"].get(key)
        out = tmp_path / f"{start.name}.jsonl"
        assert cli("evaluate", "pairs", start, "--data", pairs, "--predictions", out).status == 0
        scored.append(json.loads(out.read_text())["log_p_good"])
    assert scored[0] == pytest.approx(scored[1], rel=1e-5)


def test_a_continued_run_resumes_and_says_when_it_is_worse(corpus, trained, tmp_path):
    start = trained("gpt", "train.steps=40", "train.valid_every=0")
    (recipe := tmp_path / "run.yaml").write_text(f"model: {{init_from: {start}}}\ndata: {{train: {corpus}}}")
    command = ("train", recipe, "batch.global_size=12", "train.valid_batches=2", "monitoring.port=0")
    gentle = (*command, f"out={tmp_path / 'gentle'}")
    launch(*gentle, "train.steps=20", "train.stop_at=3").ok()
    ended = launch(*gentle, "train.steps=30").ok()  # Its warm-up stays a tenth of the first length.
    lines = history(tmp_path / "gentle")
    assert lines[-1]["valid_loss"] < lines[0]["first_valid_loss"] and "worse" not in ended.err
    wrecked = launch(*command, f"out={tmp_path / 'wrecked'}", "train.steps=3", "optimizer.lr=1").ok()
    assert "far worse than the one that the run started from" in wrecked.err


def serve_as_the_hub(rank):
    locate = models.locate
    models.locate = lambda name, weights: locate("hub" if name == "someone/tiny" else name, weights=weights)


def test_the_hub_s_name_is_handed_down_to_the_card(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    language_model(tmp_path / "hub", "Llama", max_position_embeddings=96)
    texts = sentences(60, words=12)
    json_lines(tmp_path / "a.jsonl", [{"text": text, "label": n % 2} for n, text in enumerate(texts)])
    short = ("data.seq_len=16", "batch.global_size=2", "train.steps=1", "train.valid_every=0", "monitoring.port=0")
    first = ("train", "llama-tiny", "model.init_from=someone/tiny", "data.train=a.jsonl", "out=continued")
    launch(*first, *short, before=serve_as_the_hub).ok()
    shutil.rmtree("hub")
    maskwork.load("continued").export("first")
    launch("finetune", "classify", "first", "--train", "a.jsonl", "--valid", "a.jsonl", "--out", "tuned", *short).ok()
    maskwork.load("tuned").export("second")
    for export in (tmp_path / "first", tmp_path / "second"):
        assert ModelCard.load(export / "README.md").data.base_model == "someone/tiny"
        assert json.loads((export / "config.json").read_text())["max_position_embeddings"] == 96


def test_a_preset_s_rates_by_kind_are_not_for_trained_weights(tmp_path):
    start = f"model.init_from={language_model(tmp_path, 'Llama')}"
    assert resolved(source="speedrun-decoder").optimizer.lr_scale.embedding == 15
    assert resolved(start, source="speedrun-decoder").optimizer.lr_scale.embedding == 1
