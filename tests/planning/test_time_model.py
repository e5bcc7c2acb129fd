"""`maskwork plan` beside steps that were timed on one H100 80GB HBM3, at commit a6bc3cc."""

import json
import shlex

import pytest
from deepspeed.launcher import runner

from maskwork.config import read_settings
from maskwork.errors import UserError
from maskwork.launcher.planner import make_plans
from maskwork.planning.layout import check_layouts
from tests.recipes import recipe_of

PLAIN = [f"parallel.{each}" for each in ("zero=1", "recompute=false", "offload=false")] + ["train.graphs=off"]
NO_DROPOUT = "model.dropout=0"
# Settings, rows, rows in a micro-batch, milliseconds, and the peak in GiB. The rates were fitted to these steps.
MEASURED = [
    ("xlnet-base", 128, 128, 248.4, 29.0),
    ("t5-base optimizer.name=adamw_scaled", 256, 256, 336.2, 55.6),
    ("bert-base", 256, 256, 200.9, 37.0),
    (f"modernbert-base {NO_DROPOUT}", 128, 128, 319.0, 54.4),
    ("smollm2-135m", 64, 32, 399.3, 34.3),
    (f"gpt-small {NO_DROPOUT}", 64, 64, 140.8, 21.2),
    ("llama-1b data.seq_len=4096", 16, 8, 936.1, 59.8),
    (f"modernbert-base {NO_DROPOUT}", 128, 64, 328, 29),
    (f"modernbert-base {NO_DROPOUT} parallel.zero=3", 128, 64, 398, None),
    (f"modernbert-base {NO_DROPOUT} parallel.recompute=true", 128, 64, 427, None),
    ("gpt-small train.precision=fp32", 64, 64, 64 * 1024 / 50, None),  # 50,000 tokens a second
]


def on_one_card(settings, rows, micro_size):
    preset, *overrides = settings.split()
    batch = [f"batch.global_size={rows}", f"batch.micro_size={micro_size}"]
    (plan,) = make_plans(preset, [*PLAIN, *batch, *overrides], 1, "80GiB", 8)
    return plan


def best(cli, *arguments):
    return json.loads(cli("plan", *arguments, "--memory=80GiB", "--json").out)["layouts"][0]


@pytest.mark.parametrize(("settings", "rows", "micro_size", "milliseconds", "gib"), MEASURED)
def test_the_estimates_are_near_the_measured_steps(settings, rows, micro_size, milliseconds, gib):
    plan = on_one_card(settings, rows, micro_size)
    assert 1000 * plan.nominal_seconds == pytest.approx(milliseconds, rel=0.15)
    assert gib is None or plan.total_memory_bytes / 2**30 == pytest.approx(gib, rel=0.1)


@pytest.mark.parametrize(
    ("preset", "rows", "fast", "slow"), [("bert-base", 32, 47, 69), ("modernbert-base", 8, 71, 91)]
)
def test_a_small_batch_is_as_slow_as_some_host_made_it(preset, rows, fast, slow):
    assert fast <= 1000 * on_one_card(preset, rows, rows).nominal_seconds <= slow


@pytest.mark.parametrize(("preset", "rows", "milliseconds"), [("bert-base", 32, 28), ("modernbert-base", 8, 24)])
def test_a_small_batch_is_near_a_measured_replay_of_its_graph(preset, rows, milliseconds):
    """No rate was fitted to these two."""
    plan = on_one_card(f"{preset} train.graphs=auto", rows, rows)
    assert 1000 * plan.nominal_seconds == pytest.approx(milliseconds, rel=0.15)
    assert plan.memory_bytes["graphs"] > 0 == on_one_card(preset, rows, rows).memory_bytes["graphs"]


def test_light_recomputation_lies_between_none_and_all():
    none, light, full = (
        on_one_card(f"llama-1b parallel.recompute={each}", 8, 2) for each in ("false", "light", "true")
    )
    assert none.nominal_seconds < light.nominal_seconds < full.nominal_seconds
    assert none.total_memory_bytes > light.total_memory_bytes > full.total_memory_bytes


def test_the_search_takes_light_recomputation_where_that_is_enough():
    fixed = ["batch.global_size=8", "batch.micro_size=8", "data.seq_len=4096", "parallel.offload=false"]
    chosen = [make_plans("llama-1b", fixed, 1, f"{gib}GiB", 8)[0].recompute for gib in (80, 60, 40)]
    assert chosen == [False, "light", True]


def test_fp8_gains_less_than_its_products_do():
    plain, fp8 = (on_one_card(f"llama-1b data.seq_len=4096 train.fp8={on}", 16, 8) for on in ("false", "true"))
    assert 1.1 < plain.nominal_seconds / fp8.nominal_seconds < 1.4


def test_forced_graphs_leave_only_the_layouts_that_can_have_them():
    plans = make_plans("gpt-mini", ["train.graphs=on"], 4, "80GiB", 8)
    assert [(plan.tensor, plan.pipeline, plan.zero, plan.offload) for plan in plans] == [(1, 1, 1, False)]
    with pytest.raises(UserError, match=r"train\.graphs=on needs ZeRO-1"):
        make_plans("gpt-mini", ["train.graphs=on", "train.precision=fp16"], 1, "80GiB", 8)


def test_forced_graphs_are_refused_with_the_layout_before_any_device_is_known():
    def check(*settings):
        check_layouts(recipe_of(read_settings("moe-tiny", ["data.train=x", "train.graphs=on", *settings])), 2)

    check()  # Its experts need bf16, which `auto` may come to.
    with pytest.raises(UserError, match=r"train\.graphs=on needs a layout without tensor"):
        check("parallel.tensor=2")
    with pytest.raises(UserError, match=r"after step 5: train\.graphs=on needs bf16"):
        check("phases=[{after_step: 5, train.precision: fp32}]")


def test_a_layout_that_is_given_as_a_section_is_kept():
    assert {plan.tensor for plan in make_plans("gpt-tiny", ["parallel={tensor: 2}"], 2, "80GiB", 8)} == {2}


def test_a_phase_with_another_precision_is_timed_in_that():
    (plan,) = make_plans("gpt-small", ["phases=[{after_step: 5, train.precision: fp32}]"], 1, "80GiB", 8)
    assert plan.phases[1].seconds > 3 * plan.phases[0].seconds


def test_the_days_of_a_run_count_every_phase_at_its_own_length(cli):
    layout = ["--devices=8", *PLAIN, "parallel.tensor=1", "parallel.pipeline=1", "batch.global_size=1024"]
    short, long = (best(cli, "bert-large", f"data.seq_len={length}", *layout) for length in (128, 512))
    phased = best(cli, "bert-large-phased", *layout)
    assert long["nominal_seconds"] > 3 * short["nominal_seconds"]
    seconds = 900_000 * short["nominal_seconds"] + 100_000 * long["nominal_seconds"]
    assert phased["run_days"] == pytest.approx(seconds / 86400, rel=0.01)
    assert [(phase["steps"], phase["seq_len"]) for phase in phased["phases"]] == [(900_000, 128), (100_000, 512)]
    text = cli("plan", "bert-large-phased", *layout, "--memory=80GiB").out
    assert f"{phased['nominal_seconds']:.3g} seconds on average" in text
    assert f"{phased['run_days']:.3g} days for 1,000,000 steps" in text


def test_a_plan_made_without_a_gpu_is_for_bf16(cli):
    auto, bf16, fp32 = (best(cli, "gpt-mini", "--devices=1", f"train.precision={x}") for x in ("auto", "bf16", "fp32"))
    assert auto["nominal_seconds"] == bf16["nominal_seconds"] < fp32["nominal_seconds"]


@pytest.mark.parametrize(("devices", "tensor"), [(12, 1), (12, 4), (13, 1), (16, 2), (20, 2)])
def test_deepspeeds_launcher_starts_as_many_ranks_as_were_planned(cli, devices, tensor):
    plan = best(cli, "gpt-tiny", f"--devices={devices}", f"batch.global_size={devices}", f"parallel.tensor={tensor}")
    asked = runner.parse_args(shlex.split(plan["command"])[1:])
    hosts = runner.parse_inclusion_exclusion({f"HOST{n}": 8 for n in range(1, 5)}, asked.include, asked.exclude)
    slots = [len(each) for each in hosts.values()] if asked.include else [asked.num_gpus] * asked.num_nodes
    assert sum(slots) == devices and all(count <= 8 and count % tensor == 0 for count in slots)
