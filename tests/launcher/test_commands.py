import json
import shlex
import sys

import pytest

from maskwork.config import read_settings
from maskwork.errors import UserError
from tests.corpus import FAMILIES, tiny
from tests.ranks import history, launch
from tests.recipes import recipe_of, settings_of


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 5000, "nested more than"),
        (
            "a: &a [1, 1, 1, 1, 1, 1, 1, 1]\n"
            + "".join(f"{b}: &{b} [{', '.join(['*' + a] * 9)}]\n" for a, b in zip("abcdefg", "bcdefgh", strict=True)),
            "expands to more",
        ),
        ("seed: 1\nseed: 2", "appears twice"),
        ("seed: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("#" * 2**21, "too large"),
        ("model: {family: bert, memory: 4}", "applies to xlnet"),
    ],
    ids=range(6),
)
def test_a_bad_configuration_is_refused_quickly(text, message, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        settings_of(read_settings(tmp_path / "run.yaml", ["data.train=x", "out=y"]))


@pytest.mark.parametrize("family", FAMILIES)
def test_preview_shows_examples_and_writes_nothing(family, corpus, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = json.loads(cli("data", "preview", f"{family}-tiny", f"data.train={corpus}", "--json").out)["examples"]
    assert len(examples) == 3 and all(example["predicts"] for example in examples)
    if mark := {"xlnet": "<cls>", "t5": "<extra_id_0>", "bert": "⟦<mask>⟧", "unilm": "⟦"}.get(family):
        assert all(mark in example["input"] for example in examples)
    else:
        assert not any("<mask>" in example["input"] for example in examples)
    assert not list(tmp_path.iterdir())


def test_settings_alone_are_a_recipe(corpus, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=1.yaml").write_text("model: {family: gpt}")
    for command in (["data", "preview"], ["plan", "--devices", 8, "--memory", "80GiB"]):
        alone, with_file = (cli(*command, first, f"data.train={corpus}") for first in ("model.family=gpt", "lr=1.yaml"))
        assert alone.status == 0 and alone.out == with_file.out.replace("lr=1.yaml", "model.family=gpt")


def test_preview_shows_any_phase(corpus, cli, tmp_path):
    (tmp_path / "later.txt").write_text("""It's "so".\n""" * 500)
    later = f"{{after_step: 2, data: {{train: {tmp_path}/later.txt}}, objective: {{name: fill_in_the_middle}}}}"
    command = ("data", "preview", "llama-tiny", f"data.train={corpus}", f"phases=[{later}]", "--json")
    first, second = cli(*command), cli(*command, "--phase", 2)
    assert "phase 1 of 2" in first.err and json.loads(first.out)["examples"][0]["objective"] == "causal_lm"
    for example in json.loads(second.out)["examples"]:
        assert (example["objective"], example["source"]) == ("fill_in_the_middle", f"{tmp_path}/later.txt")
        assert """It's "so".\\n""" in example["input"]
    assert "There is no phase 3" in cli(*command, "--phase", 3).err


def test_the_planner_lists_the_layouts_that_fit_and_no_others(cli):
    """With Adam in bf16, a parameter takes 2 bytes, its gradient 4, and its master weight and moments 12."""

    def listed(preset, devices, memory):
        options = ("--devices", devices, "--memory", memory, "--top", 99, "--json", "parallel.offload=false")
        plans = json.loads(cli("plan", preset, *options).out)["layouts"]
        return [(plan["tensor"] * plan["pipeline"], plan["zero"]) for plan in plans]

    # Llama 8B has 48 GB of weights and gradients, and 96 GB of the optimizer's, which 8 ranks share in any layout.
    on_40_gb = listed("llama-8b", 8, "40GB")
    assert {(1, 3), (8, 1)} <= set(on_40_gb)  # 18 GB and the activations.
    assert not {(1, 1), (2, 1)} & set(on_40_gb)  # 60 GB, and 36 GB and the activations.
    # Llama 1B takes 9 GB under plain ZeRO-1, which sends least and so comes first.
    assert listed("llama-1b", 8, "80GB")[0] == (1, 1)
    refusal = cli("plan", "t5-11b", "--devices", 1, "--memory", "1GiB")
    assert refusal.status == 2 and "smallest needs an estimated" in refusal.err


@pytest.mark.parametrize("devices", [8, 64])
def test_the_planner_splits_no_model_that_fits_a_device(cli, devices):
    (best,) = json.loads(cli("plan", "llama-1b", "--devices", devices, "--memory=80GiB", "--top=1", "--json").out)[
        "layouts"
    ]
    assert (best["tensor"], best["pipeline"], best["recompute"]) == (1, 1, False)


def test_the_planners_command_runs(corpus, cli, tmp_path):
    result = cli("plan", *tiny("t5", corpus, tmp_path)[1:], "parallel.pipeline=2", "--devices", 2, "--memory", "1GiB")
    assert "estimate" in result.out
    launch(*shlex.split(result.out.splitlines()[-1].replace("--ranks 2", ""))[1:], ranks=2).ok()
    assert len(history(tmp_path)) == 6


def build_one_rank_of_512(rank):
    import resource

    import torch
    import torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from maskwork.checkpoint.weights import InitialWeights
    from maskwork.distributed.context import DistContext
    from maskwork.distributed.section_clock import SectionClock
    from maskwork.engine.engine import Engine
    from maskwork.planning.facts import Devices
    from maskwork.planning.run_plan import plan_run
    from maskwork.steps import Step

    dist.init_process_group("fake", rank=200, world_size=512, store=FakeStore())
    layout = ["parallel.tensor=8", "parallel.pipeline=8", "data.train=x", "out=y", "model.vocab_size=32128"]
    recipe = recipe_of(read_settings("t5-11b", [*layout, "batch.micro_size=1", "train.precision=fp32"]))
    plan, world = plan_run(recipe, Devices(ranks=512, type="cpu")), DistContext(200, 512, 0, torch.device("cpu"), None)
    engine = Engine(Step(plan.model).networks, plan, world, SectionClock())
    weights = InitialWeights(engine.whole_model.params.specs, 0)
    for name, box, values in engine.partitions[0].pieces("weights"):
        values.copy_(weights.read(name, box))
    held = sum(parameter.numel() for parameter in engine.model.parameters())
    print(
        json.dumps(
            [held, engine.partitions[0].master.numel(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024]
        ),
        flush=True,
    )
    sys.exit(0)


@pytest.mark.slow
def test_one_rank_of_t5_11b_builds_only_its_share():
    held, mastered, peak = json.loads(launch(before=build_one_rank_of_512).ok().out)
    assert 50e6 < held < 11.3e9 / 20 and mastered == pytest.approx(held / 8, rel=1e-3) and peak < 11.3e9 / 2


def test_doctor_names_each_ops_back_end(cli):
    findings = json.loads(cli("doctor", "--json").out)
    assert findings["ops"]["attention"].startswith("cpu (") and findings["versions"]["deepspeed"] == "0.20.3"
