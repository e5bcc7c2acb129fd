"""The planner on context, expert and interleaved parallelism, and the refusal of layouts that cannot work."""

import json
import re

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from maskwork.config import read_settings
from maskwork.errors import UserError
from maskwork.launcher.planner import make_plans
from maskwork.planning.layout import check_layout
from tests.recipes import config_of

PLAIN = [f"parallel.{each}" for each in ("zero=1", "recompute=false", "offload=false", "tensor=1", "sequence=false")]
PLAIN += ["batch.micro_size=1", "train.graphs=off"]


def planned(preset, devices, *overrides, context=1, pipeline=1, interleave=1, expert=1):
    sizes = {"context": context, "pipeline": pipeline, "interleave": interleave, "expert": expert}
    (plan,) = make_plans(
        preset, [*PLAIN, *(f"parallel.{k}={v}" for k, v in sizes.items()), *overrides], devices, "9TB", 8
    )
    return plan


def configured(preset, *overrides):
    return config_of(read_settings(preset, ["data.train=x", "out=y", *overrides]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "overrides", "axis"), [("llama-8b", ["data.seq_len=131072"], "context"), ("olmoe-1b-7b", [], "expert")]
)
def test_long_rows_and_experts_fit_64_cards_and_the_printed_commands_are_accepted(cli, preset, overrides, axis):
    layouts = json.loads(cli("plan", preset, *overrides, "--devices=64", "--memory=80GB", "--json").out)["layouts"]
    assert any(layout[axis] > 1 for layout in layouts)
    for layout in layouts:
        assert layout["total_memory_bytes"] < 80e9
        assert layout["tensor"] * layout["context"] * layout["pipeline"] * layout["data"] == 64
        config = configured(preset, *layout["command"].partition(f" {preset} ")[2].split())
        check_layout(config, 64)
        assert all(getattr(config.parallel, key) == layout[key] for key in ("context", "expert", "interleave"))


def test_context_ranks_share_the_activations_the_arithmetic_and_the_optimizer():
    one, four = (
        planned("llama-1b", size, "data.seq_len=32768", "batch.global_size=4", context=size) for size in (1, 4)
    )
    assert 0.25 < four.memory_bytes["activations"] / one.memory_bytes["activations"] < 0.28
    assert four.memory_bytes["optimizer"] == pytest.approx(one.memory_bytes["optimizer"] / 4)
    assert 0.25 < four.nominal_seconds / one.nominal_seconds < 0.3
    # Queries, keys, values and outputs of 16 layers, both ways, in 2 bytes. Three quarters of a rank's leave it.
    assert four.traffic_bytes["context"] == 16 * (32 + 8 + 8 + 32) * 64 * 2 * 2 * (4 * 32768 / 4) * 3 / 4


def test_expert_ranks_share_the_experts_weights_as_transformers_counts_them():
    with torch.device("meta"):
        model = transformers.OlmoeForCausalLM(transformers.OlmoeConfig(intermediate_size=1024))
    experts = sum(each.numel() for name, each in model.named_parameters() if ".experts." in name)
    one, eight = (planned("olmoe-1b-7b", 8, expert=size) for size in (1, 8))
    assert eight.memory_bytes["weights"] == 2 * (model.num_parameters() - experts * 7 / 8)
    assert eight.memory_bytes["optimizer"] == pytest.approx(one.memory_bytes["optimizer"])
    assert eight.traffic_bytes["data"] < one.traffic_bytes["data"] / 10 and not one.traffic_bytes["expert"]
    # Each token goes to 8 experts and comes back, in both passes of 16 layers.
    assert eight.traffic_bytes["expert"] == 1024 / 8 * 4096 * 8 * 2048 * 2 * 4 * 16 * 7 / 8


def test_light_recomputation_keeps_the_tokens_that_came_to_a_ranks_experts():
    one, eight = (planned("olmoe-1b-7b", 8, "parallel.recompute=light", expert=size) for size in (1, 8))
    assert eight.memory_bytes["activations"] - one.memory_bytes["activations"] == 4096 * 8 * 2048 * 2 * 16


def test_interleaving_trades_the_bubble_for_messages_and_activations():
    one, two = (planned("llama-1b", 4, "batch.global_size=8", pipeline=4, interleave=each) for each in (1, 2))
    assert (one.bubble / (1 - one.bubble), two.bubble / (1 - two.bubble)) == pytest.approx((3 / 8, 3 / 16))
    assert two.traffic_bytes["pipeline"] == 2 * one.traffic_bytes["pipeline"]
    assert two.memory_bytes["activations"] > one.memory_bytes["activations"]


def test_a_frozen_network_costs_its_weights_and_a_forward_pass():
    alone, beside = (planned("gpt-xl", 1, *each) for each in ((), ("step.name=tests.steps.imitating:Imitating",)))
    assert beside.memory_bytes["weights"] == 2 * alone.memory_bytes["weights"]
    assert beside.memory_bytes["optimizer"] == alone.memory_bytes["optimizer"]
    assert beside.nominal_seconds / alone.nominal_seconds == pytest.approx(4 / 3, rel=0.02)


@pytest.mark.parametrize(
    ("preset", "ranks", "overrides", "cause", "advice"),
    [
        ("llama-tiny", 3, "parallel.context=3", "context=3 must divide both the 4 heads", "parallel.context=2 on 2"),
        ("llama-tiny", 8, "parallel.tensor=2 parallel.context=4", "2 heads of a tensor rank", "parallel.tensor=1 on 8"),
        ("elmo-tiny", 2, "parallel.context=2", "data parallelism and ZeRO only", "parallel.context=1 on 2"),
        ("llama-tiny", 2, "parallel.expert=2", "this model has none", "parallel.expert=1 on 2"),
        ("olmoe-1b-7b", 6, "parallel.expert=6", "must divide the 64 experts", "parallel.expert=4 on 4"),
        ("olmoe-1b-7b", 4, "parallel.expert=8", "Expert 8 needs a multiple of 8 ranks, not 4", "on 8 ranks"),
        ("olmoe-1b-7b", 8, "parallel.expert=8 parallel.zero=2", "ZeRO-1 only", "parallel.zero=1 on 8"),
        ("olmoe-1b-7b", 2, "parallel.expert=2 train.precision=fp16", "in bf16 or fp32", "parallel.expert=1 on 2"),
        ("gpt-small", 2, "parallel.interleave=2", "needs parallel.pipeline above 1", "on 2 ranks"),
        (
            "gpt-small",
            4,
            "parallel.pipeline=4 parallel.interleave=4",
            "model's 12 layers",
            "parallel.interleave=3 on 4",
        ),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_nearest_that_can(preset, ranks, overrides, cause, advice):
    with pytest.raises(UserError, match=f"{cause}.*nearest.*{advice}"):
        check_layout(configured(preset, *overrides.split()), ranks)


def test_a_split_must_fit_the_stages_and_so_gives_way_with_them():
    split = ("parallel.pipeline=2", "parallel.split=[blocks.1]")
    with pytest.raises(UserError, match=r"parallel\.split must name 3 layers"):
        check_layout(configured("gpt-small", *split, "parallel.interleave=2"), 2)
    with pytest.raises(UserError, match=r"works: parallel\.interleave=1 parallel\.split=null on 2 ranks"):
        check_layout(configured("llama-tiny", *split, "model.layers=3", "parallel.interleave=2"), 2)


SIZES = st.fixed_dictionaries(
    dict.fromkeys(("tensor", "context", "expert", "pipeline", "interleave"), st.integers(1, 4))
)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(SIZES, st.integers(1, 3), st.integers(1, 40))
def test_the_advice_works(sizes, zero, ranks):
    overrides = [f"parallel.{key}={value}" for key, value in (sizes | {"zero": zero}).items()]
    try:
        check_layout(configured("moe-tiny", *overrides), ranks)
    except UserError as error:
        advice, count = re.search(r"that works: (.*) on (\d+) rank", str(error)).groups()
        check_layout(configured("moe-tiny", *overrides, *re.findall(r"\S+=\S+", advice)), int(count))
