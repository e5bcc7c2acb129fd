"""Each preset follows the source that it cites, or says where it does not; and it starts on common clusters."""

import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from maskwork.config import dotted, preset_names, preset_text, read_settings, set_defaults
from maskwork.config.phases import in_force, phases_of, tokens_by
from maskwork.launcher.planner import make_plans
from maskwork.models import build_model
from maskwork.objectives.estimates import expected_targets
from maskwork.optim.lr_schedule import learning_rate
from maskwork.planning.amendment import changed_settings, stored_phases
from maskwork.planning.estimates.memory_model import Replica
from maskwork.planning.facts import Facts, StoredRun
from maskwork.planning.layout import check_layouts, stage_spans, unallocated_step
from maskwork.planning.recipe import Recipe
from maskwork.planning.resolve import resolve
from maskwork.runs.upgrade import upgraded_manifest
from maskwork.training.written import read_command
from tests.config.preset_sources import RECIPES, SHAPES
from tests.ranks import assert_same_run, launch
from tests.recipes import config_of

OUR_OWN = [name for name in preset_names() if re.search("-tiny$|-mini$|^quickstart|^speedrun", name)]
PUBLISHED = [name for name in preset_names() if name not in OUR_OWN]
RELEASED = json.loads((Path(__file__).parents[1] / "stored/0.1.0/release.json").read_text())["presets"]
CARD = 80 * 10**9
# What a first line must say, if the preset departs from its source in that key.
DEPARTURES = {
    "batch.global_size": r"320 rows for 330|no batch ramp",
    "data.seq_len": r"rows of 512 throughout \(bert-\w+-phased|one more: rows of 128",
    "model.activation": "exact GELU",
    "model.init_std": "initial weights",
    "model.rope_scaling": "without its rotary scaling",
    "optimizer.name": "AdamW for StableAdamW",
}


def resolved(name, *overrides):
    return config_of(read_settings(name, ["data.train=x", "out=y", *overrides]))


def first_line(name):
    line = preset_text(name).partition("\n")[0]
    inherits = re.match(r"# (\S+), with its departures", line)
    return line + first_line(inherits[1]) if inherits else line


def schedule(name):
    """By step: the optimizer's settings, its rate, and the billions of tokens so far."""
    config = resolved(name)
    phases = phases_of(config)

    def at(step):
        optimizer = in_force(phases, step).config.optimizer
        return optimizer, learning_rate(optimizer, step, config.train.steps), tokens_by(phases, step) / 1e9

    return config, phases, at


@pytest.mark.parametrize("name", [name for name in PUBLISHED if name != "elmo-original"])
def test_a_preset_has_the_shape_of_the_released_model(name):
    kind, shape = SHAPES[name.removesuffix("-phased")]
    with torch.device("meta"):
        theirs = kind(kind.config_class(**shape))
    expected = theirs.num_parameters()
    if name.startswith("t5-v1.1"):
        expected += theirs.shared.weight.numel()  # transformers ties the output layer of every new T5.
    model = resolved(name).model
    assert sum(spec.size for spec in build_model(model).params.specs.values()) == expected
    assert model.heads == theirs.config.num_attention_heads


def test_elmo_has_the_published_size():
    specs = build_model(resolved("elmo-original").model).params.specs
    size = sum(spec.size for key, spec in specs.items() if not key.startswith("head."))
    assert size / 1e6 == pytest.approx(93.6, abs=0.06)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_follows_its_source_or_names_the_departure(name):
    ours = dotted(resolved(name).model_dump(mode="json"))
    for key, theirs in RECIPES[name].items():
        if ours[key] != theirs:
            assert key in DEPARTURES and re.search(DEPARTURES[key], first_line(name)), f"{key} is {ours[key]}"


@pytest.mark.parametrize("name", ["bert-base-phased", "bert-large-phased"])
def test_bert_ends_with_a_tenth_of_long_rows(name):
    phases = phases_of(resolved(name))
    assert [(phase.start, phase.config.data.seq_len) for phase in phases] == [(0, 128), (900_000, 512)]


@pytest.mark.parametrize("name", [name for name in PUBLISHED if name.startswith("t5")])
def test_t5s_rate_is_the_papers_after_the_warm_up(name):
    _, _, at = schedule(name)
    steps = (10_000, 40_000, 1_000_000)
    assert [at(step)[1] for step in steps] == pytest.approx([step**-0.5 for step in steps])
    assert at(1)[1] < 0.01 and "a warm-up where their rate is flat" in first_line(name)


@pytest.mark.parametrize(
    ("name", "rows", "warm_up", "total", "rates", "decays"),
    [
        ("modernbert-base", 4608, 3, 1719, (8e-4, 8e-4), (1e-5, 1e-5)),
        ("modernbert-large", 4928, 2, 1719, (5e-4, 5e-5), (1e-5, 1e-6)),
        ("modernbert-base-phased", 4608, 3, 2019, (8e-4, 3e-4), (1e-5, 1e-5)),
    ],
)
def test_modernbert_has_the_papers_tokens_rates_and_decay(name, rows, warm_up, total, rates, decays):
    config, phases, at = schedule(name)
    assert in_force(phases, 100_000).config.batch.global_size == rows
    assert at(int(config.optimizer.warmup))[2] == pytest.approx(warm_up, rel=0.01)
    assert at(config.train.steps)[2] == pytest.approx(total, rel=0.001)
    early, late = at(100_000), at(config.train.steps - 20_000)
    assert (early[1], late[1]) == pytest.approx(rates)
    # Their weight decay is the share of a weight that a step takes away.
    assert [rate * optimizer.weight_decay for optimizer, rate, _ in (early, late)] == pytest.approx(decays, rel=0.01)


def test_modernbert_large_lowers_its_rate_after_900_billion_tokens():
    _, (_, later), at = schedule("modernbert-large")
    assert round(at(later.start)[2]) == 900


def test_modernberts_whole_recipe_ramps_its_batch_and_then_lengthens_its_rows():
    config, (*ramp, full, long_rows), at = schedule("modernbert-base-phased")
    steps = config.train.steps
    assert [phase.start for phase in (*ramp, full)] == pytest.approx([n * ramp[1].start for n in range(6)], rel=0.001)
    assert [round(at(step)[2], 1) for step in (full.start, long_rows.start, steps - 10596)] == [50, 1719, 1969]
    assert (long_rows.tokens_per_step, long_rows.config.model.rope_base) == (576 * 8192, 160000)
    assert at(steps - 10595)[1] == pytest.approx(3e-4)
    assert at(steps - 10595 + 2649)[1] == pytest.approx(3e-4 * (0.001 + 0.999 * (1 - math.sqrt(0.25))))


@pytest.mark.parametrize("name", [name for name in OUR_OWN if name.startswith("modernbert")])
def test_a_small_modernbert_validates_as_the_published_ones_do(name):
    assert resolved(name).objective.model_dump()["valid_mask_rate"] == 0.15


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_preset_starts_on_cards_of_80_gb(name):
    config = resolved(name)
    assert (config.parallel.tensor, config.parallel.pipeline) == (1, 1)
    step = unallocated_step(config)
    in_bf16 = (phase.config.changed(train={"precision": "bf16"}) for phase in phases_of(config))  # As `auto` is.
    replicas = [Replica.of(each, step, stage_spans(step.model, each)) for each in in_bf16]

    def fits(cards):
        check_layouts(Recipe(phases_of(config)), cards)
        sizes = ((each, each.micro_size(cards, CARD)) for each in replicas)
        return all(each.peak_bytes(cards, size) <= 0.9 * CARD for each, size in sizes)

    stated = re.search(r"Needs (\d+) GPUs of 80 GB", first_line(name))
    assert next(cards for cards in (1, 2, 4, 8) if fits(cards)) == (int(stated[1]) if stated else 1)
    assert fits(8) and fits(16) and fits(64)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_crash_on_eight_cards_loses_at_most_three_hours(name):
    config = resolved(name)
    layout = config.parallel.model_dump(exclude={"split", "sequence", "reduce_in_fp32", "deepspeed"})
    (plan,) = make_plans(name, [f"parallel.{key}={value}" for key, value in layout.items()], 8, "80GB", 8)
    assert config.checkpoint.every * max(phase.seconds for phase in plan.phases) <= 3 * 3600


def test_unilm_keeps_the_papers_rate_when_it_starts_from_a_bert(trained):
    optimizer = resolved("unilm-base", f"model.init_from={trained('bert')}").optimizer
    assert (optimizer.lr, optimizer.warmup) == (3e-5, 40_000)


@pytest.mark.parametrize("name", OUR_OWN)
def test_a_small_preset_divides_among_eight_ranks(name):
    assert all(phase.config.batch.global_size % 8 == 0 for phase in phases_of(resolved(name)))


def test_a_presets_layout_gives_way_to_the_users():
    parallel = resolved("t5-11b", "parallel.pipeline=8").parallel
    assert (parallel.pipeline, parallel.zero, parallel.recompute) == (8, 1, False)
    assert resolved("llama-8b", "parallel.recompute=true").parallel.zero == 3


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_builds_at_another_length(name):
    config = resolved(name, "data.seq_len=48")
    assert build_model(config.model).head
    assert 0 < expected_targets(config) <= 48


@pytest.mark.parametrize("name", RELEASED)
def test_a_run_of_a_released_preset_keeps_its_values(name):
    own = {"data.train": "x", "out": "y"}
    values = config_of(set_defaults({}, RELEASED[name] | own)).model_dump(mode="json")
    run = StoredRun(Path("y"), stored_phases(values, values["model"]["family"], Path("y")), step=1, amend=False)
    manifest = {"config": run.first.model_dump(mode="json"), "format_version": 3}
    run = replace(run, digests=upgraded_manifest(manifest)["digests"])
    changes = changed_settings(run.first, resolve(read_command(name, [own]), Facts(stored=run)).at(2))
    assert [key for key in changes if not key.startswith(("parallel.", "checkpoint."))] == []


@pytest.mark.parametrize("family", ["bert", "unilm"])
@pytest.mark.parametrize("recorded", [False, True])
def test_a_run_of_a_tiny_phased_preset_resumes_under_the_plain_name(family, recorded):
    command = read_command(f"{family}-tiny", ["data.train=x", "out=y"])
    began = resolve(command, Facts())
    manifest = {"config": began.settings.model_dump(mode="json"), "format_version": 3}
    manifest["digests"] = {"preset": f"{family}-tiny-phased"} if recorded else {}
    run = StoredRun(
        Path("y"), began.phases, began.phases[1].start + 1, False, digests=upgraded_manifest(manifest)["digests"]
    )
    assert resolve(command, Facts(stored=run)).settings.model_dump() == began.settings.model_dump()


def test_the_same_command_resumes_a_run_whose_preset_has_changed(corpus, tmp_path):
    small = ["model.layers=1", "model.width=16", "model.heads=2", "model.ffn=16", "data.seq_len=24", "train.steps=4"]
    command = ["train", "t5-small", f"data.train={corpus}", *small, "batch.global_size=4", "optimizer.warmup=2"]
    command += ["train.precision=fp32", "train.valid_batches=1", "monitoring.port=0"]
    earlier = ["optimizer.name=adamw_scaled", "optimizer.clip=1"]
    launch(*command, *earlier, f"out={tmp_path}/whole").ok()
    launch(*command, *earlier, f"out={tmp_path}/run", "train.stop_at=2").ok()
    refused = launch(*command, f"out={tmp_path}/run", "optimizer.name=adafactor")
    assert refused.status == 2 and "optimizer.name was" in refused.err
    assert "keeps its own optimizer.name, optimizer.clip" in launch(*command, f"out={tmp_path}/run").ok().err
    assert_same_run(tmp_path / "run", tmp_path / "whole")
