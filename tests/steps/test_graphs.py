"""CUDA graphs on the simulated GPU, whose replays keep the numbers and addresses of their capture."""

import functools
import json

import pytest

from maskwork.config import read_settings
from maskwork.errors import UserError
from maskwork.planning.facts import Devices
from maskwork.planning.run_plan import plan_run
from maskwork.training.facts import with_expected_vocabulary
from tests.corpus import tiny
from tests.marks import slow
from tests.ranks import assert_same_run, history, launch
from tests.recipes import recipe_of
from tests.simulated_cuda import TRAINING_SECTIONS, SimulatedGpu
from tests.tasks.support import finetune, labelled, questions
from tests.training.test_simulated_gpu import scaled_down

SMALL = ("model.layers=2", "model.dropout=0.1", "batch.global_size=4", "train.valid_every=7", "train.valid_batches=1")
SHORT = (*SMALL, "model.layers=1", "train.steps=6")
SECOND_PHASE = [{"after_step": 10, "data": {"seq_len": 27}, "model": {"dropout": 0.2}, "optimizer": {"z_loss": 0.01}}]


def simulated(folder, **options):
    return SimulatedGpu(**{"bf16": False} | options, sections=TRAINING_SECTIONS, reports=folder / "reports")


def replays(gpu, rank=0):
    """For each step."""
    return [step["launches"].get("graph", 0) for step in gpu.report(rank)["sections"]["step"]]


@pytest.mark.parametrize("family", ["xlnet", *map(slow, ("t5", "unilm", "bert", "modernbert", "gpt", "llama"))])
def test_twenty_steps_with_graphs_equal_twenty_without(family, corpus, tmp_path):
    settings = (*SMALL, "batch.micro_size=2", "train.steps=20", f"phases={json.dumps(SECOND_PHASE)}")
    gpu = simulated(tmp_path)
    launch(*tiny(family, corpus, tmp_path / "off", *settings, "train.graphs=off"), gpu=gpu).ok()
    assert not any(replays(gpu))
    launch(*tiny(family, corpus, tmp_path / "on", *settings, "train.graphs=on"), gpu=gpu).ok()
    assert_same_run(tmp_path / "on", tmp_path / "off", tolerance=2e-5)
    # A step in which both micro-batches are replayed, and nothing is compared, launches no product of its own.
    steps = gpu.report()["sections"]["step"]
    replayed = [step["launches"].get("graph") == 2 and not step["products"] for step in steps]
    assert sum(replayed[:10]) >= 2 and sum(replayed[10:]) >= 2, replays(gpu)


@pytest.mark.slow
def test_elmos_graphs_draw_new_negatives_and_carry_its_state(corpus, trained, tmp_path):
    settings = (*SHORT, "data.seq_len=4", "model.negatives=40", "train.steps=7", "train.valid_every=0")
    gpu = simulated(tmp_path)
    launch(*tiny("elmo", corpus, tmp_path / "run", *settings), gpu=gpu).ok()
    assert_same_run(tmp_path / "run", trained("elmo", *settings))
    assert replays(gpu).count(1) >= 2, replays(gpu)  # Steps that are a replay alone, with no comparison.


def test_replicas_sum_their_buckets_between_the_graphs_of_the_last_pass_and_resume(corpus, trained, tmp_path):
    gpu = simulated(tmp_path)
    command = tiny("gpt", corpus, tmp_path / "run", *SHORT, "train.steps=8", "batch.micro_size=1", "train.graphs=on")
    for stop in (4, 8):
        launch(*command, f"train.stop_at={stop}", ranks=2, before=scaled_down, gpu=gpu).ok()
    assert_same_run(tmp_path / "run", trained("gpt", *SHORT, "train.steps=8"))
    first, *_, last = gpu.report(1)["sections"]["step"]
    assert last["launches"]["graph"] > 4 and last["collectives"] == first["collectives"] and not last["products"]


def test_a_pass_before_the_step_is_replayed_and_its_results_reach_the_main_graph(corpus, trained, tmp_path):
    settings = (*SHORT, "step.name=tests.steps.imitating:Imitating")
    gpu = simulated(tmp_path)
    launch(*tiny("gpt", corpus, tmp_path / "run", *settings, "batch.micro_size=2", "train.graphs=on"), gpu=gpu).ok()
    assert_same_run(tmp_path / "run", trained("gpt", *settings))
    assert any(step["launches"].get("graph") == 4 and not step["products"] for step in gpu.report()["sections"]["step"])


def with_a_nan_in_step(step, rank):
    """Through a step value, which a graph reads too."""
    from maskwork.models.step_values import StepValues

    refill = StepValues.refill

    def spoiled(values, seed, number, divisors):
        refill(values, seed, number, dict.fromkeys(divisors, float("nan")) if number == step else divisors)

    StepValues.refill = spoiled


@pytest.mark.parametrize("step", [4, slow(3)])
def test_a_skipped_step_leaves_nothing_behind(step, corpus, tmp_path):
    """Step 3 is the first in which a graph would be compared."""
    gpu, spoil = simulated(tmp_path), functools.partial(with_a_nan_in_step, step)
    launch(*tiny("gpt", corpus, tmp_path / "cpu", *SHORT), before=spoil).ok()
    launch(*tiny("gpt", corpus, tmp_path / "gpu", *SHORT, "train.graphs=on"), before=spoil, gpu=gpu).ok()
    lines, expected = history(tmp_path / "gpu"), history(tmp_path / "cpu")
    assert [line["step"] for line in lines if line.get("skipped")] == [step]
    assert replays(gpu)[step - 1] and replays(gpu)[-1]
    assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in expected], rel=1e-4)


def with_a_number_in_the_graph(rank):
    """On the last rank, the loss is multiplied by the step as a Python number, and divided by it on the device."""
    import numpy as np

    from maskwork.models import ForwardContext

    def step_of(values):
        return np.array([values.step], np.float32)

    if rank == 1:
        weights = ForwardContext.loss_weights
        ForwardContext.loss_weights = lambda ctx, term: weights(ctx, term) * ctx.values.step / ctx.step_value(step_of)


def with_a_failing_capture(rank):
    import torch

    from maskwork.models import Model

    forward = Model.forward

    def refusing(*arguments):
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("operation not permitted when stream is capturing")
        return forward(*arguments)

    Model.forward = refusing


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(with_a_number_in_the_graph, "a replay differs"), slow(with_a_failing_capture, "operation not permitted")],
)
def test_graphs_that_fail_give_way_to_the_plain_passes_unless_forced(fault, reason, corpus, trained, tmp_path):
    settings = (*SHORT, "objective.name=masked_diffusion")
    options = {"ranks": 2, "before": fault, "gpu": simulated(tmp_path)}
    log = launch(*tiny("bert", corpus, tmp_path / "auto", *settings), **options).ok().err
    assert log.count(reason) == 1 and reason in launch("status", tmp_path / "auto").ok().out
    assert_same_run(tmp_path / "auto", trained("bert", *settings))
    forced = launch(*tiny("bert", corpus, tmp_path / "on", *settings, "train.graphs=on"), **options)
    assert forced.status == 2 and reason in forced.err and "train.graphs=auto" in forced.err


@pytest.mark.slow
@pytest.mark.parametrize(("task", "family"), [("classify", "bert"), ("qa", "xlnet")])
def test_fine_tuning_replays_them_too(task, family, trained, tmp_path):
    settings = ("train.steps=12", "batch.global_size=4", "optimizer.eps=1e-4", "train.backend=reference")
    settings += ("model.dropout=0.1", "data.seq_len=64")
    examples = labelled(tmp_path / "examples.csv", 16) if task == "classify" else questions(tmp_path / "qa.json", 8)
    model, gpu = trained(family, *SHORT), simulated(tmp_path)
    finetune(task, model, examples, examples, tmp_path / "cpu", *settings)
    finetune(task, model, examples, examples, tmp_path / "gpu", *settings, "train.graphs=on", gpu=gpu)
    assert_same_run(tmp_path / "gpu", tmp_path / "cpu", tolerance=1e-3)
    assert sum(map(bool, replays(gpu))) >= 6


@pytest.mark.slow
def test_the_triton_kernels_are_captured(corpus, trained, tmp_path):
    settings = (*SHORT, "model.heads=2", "batch.global_size=2", "data.seq_len=12", "train.steps=3")
    settings += ("train.valid_every=0",)
    gpu = simulated(tmp_path, triton=True)
    launch(*tiny("llama", corpus, tmp_path / "run", *settings, "train.graphs=on"), gpu=gpu).ok()
    assert_same_run(tmp_path / "run", trained("llama", *settings))
    assert any(name.startswith("triton ") for name in gpu.report()["sections"]["step"][-1]["replayed"])


def planned(preset, *settings, ranks=8, device="cuda", **gpu):
    values = read_settings(preset, ["data.train=x", "out=y", "train.precision=bf16", *settings])
    devices = Devices(ranks=ranks, type=device, free_gpu_memory=78 * 2**30, **gpu)
    return plan_run(with_expected_vocabulary(recipe_of(values)), devices).phases[0].graphs


def test_auto_takes_graphs_where_an_h100_was_seen_to_wait_for_its_host():
    assert planned("bert-base") and planned("modernbert-base", "batch.global_size=64", "data.seq_len=1024")
    assert not planned("bert-base", ranks=1) and not planned("llama-1b")


@pytest.mark.parametrize(
    ("setting", "device", "need"),
    [
        ("seed=1", "cpu", "a GPU"),
        ("parallel.tensor=2", "cuda", "without tensor"),
        ("parallel.zero=3", "cuda", "ZeRO-1"),
    ],
)
def test_graphs_that_cannot_be_had_are_left_out_or_refused(setting, device, need):
    assert not planned("bert-base", setting, device=device)
    with pytest.raises(UserError, match=f"train.graphs=on needs .*{need}"):
        planned("bert-base", setting, "train.graphs=on", device=device)


def test_experts_have_graphs_only_where_their_products_make_the_host_wait_for_nothing():
    assert planned("moe-tiny") and not planned("moe-tiny", has_grouped_kernel=False)
    with pytest.raises(UserError, match="compute capability 9 or 10"):
        planned("moe-tiny", "train.graphs=on", has_grouped_kernel=False)


@pytest.mark.slow
def test_fp8_products_and_recomputation_are_captured(corpus, tmp_path):
    settings = (*SHORT, "train.fp8=true", "parallel.recompute=true", "train.steps=4", "train.valid_every=0")
    gpu = simulated(tmp_path, bf16=True)
    for graphs in ("off", "on"):
        launch(*tiny("bert", corpus, tmp_path / graphs, *settings, f"train.graphs={graphs}"), gpu=gpu).ok()
    assert_same_run(tmp_path / "on", tmp_path / "off", tolerance=2e-2)
    assert gpu.report()["total"]["replayed"]["_scaled_mm_v2"]
