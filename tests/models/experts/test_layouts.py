"""With experts too, neither the layout nor a resume changes the run: ten steps with dropout, against one process."""

import json

import pytest

from maskwork.ops import backends
from maskwork.ops.fused.grouped import GroupedMatmul
from maskwork.ops.matmul import Matmul
from tests.corpus import tiny
from tests.engine.test_layouts import LAYOUTS
from tests.marks import exhaustive, slow
from tests.ranks import assert_same_run, history, launch
from tests.simulated_cuda import TRAINING_SECTIONS, SimulatedGpu
from tests.tasks.support import finetune, labelled
from tests.training.test_simulated_gpu import scaled_down

COMMON = ("model.dropout=0.1", "model.balance_loss=0.3", "model.router_z_loss=0.01", "train.steps=10")
MODELS = {
    "olmoe": ("moe", *COMMON, "model.qk_norm=across_heads", "model.rescale_routing=false", "model.kv_heads=1"),
    "modernbert": ("modernbert", *COMMON, "model.experts=5", "model.expert_ffn=20", "model.dense_layers=[1]"),
}
SHORT = ("train.steps=3", "train.valid_every=0", "batch.micro_size=6", "model.layers=2")
LIGHT = (2, "parallel.tensor=2", "parallel.sequence=true", "parallel.recompute=light", "batch.micro_size=4")


def assert_same_routing(run, reference):
    assert_same_run(run, reference)
    for got, expected in zip(history(run), history(reference), strict=True):
        assert got["loss_terms"] == pytest.approx(expected["loss_terms"], rel=1e-4)
        assert got["expert_load_max"] == expected["expert_load_max"] != {}


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("modernbert", "recompute"),
        slow("olmoe", "light"),
        slow("olmoe", "zero3"),
        slow("modernbert", "pp3"),
        *(exhaustive("olmoe", layout) for layout in ("zero2", "tp2-zero3", "3d")),
        *(exhaustive("modernbert", layout) for layout in ("dp2", "tp2", "zero3-offload-recompute")),
    ],
)
def test_a_layout_matches_one_process(model, layout, corpus, trained, tmp_path):
    (family, *settings), (ranks, *overrides) = MODELS[model], (LAYOUTS | {"light": LIGHT})[layout]
    launch(*tiny(family, corpus, tmp_path, *settings, *overrides), ranks=ranks).ok()
    assert_same_routing(tmp_path, trained(family, *settings))


@pytest.mark.slow
def test_a_run_resumes_on_another_layout(corpus, trained, tmp_path):
    family, *settings = MODELS["olmoe"]
    launch(*tiny(family, corpus, tmp_path, *settings, "parallel.tensor=2", "train.stop_at=4"), ranks=2).ok()
    launch(*tiny(family, corpus, tmp_path, *settings, "parallel.tensor=1", "batch.micro_size=2"), ranks=2).ok()
    assert_same_routing(tmp_path, trained(family, *settings))


def with_grouped_products(rank):
    """The one fast op that needs no Triton, whose interpreter is slow."""
    scaled_down(rank)
    backends._offered = lambda backend: {"grouped_linears": GroupedMatmul(Matmul()).grouped_linears}


def on_a_gpu(corpus, out, *settings, ranks=1):
    """The log, and what the last step did."""
    gpu = SimulatedGpu(sections=TRAINING_SECTIONS, reports=out.with_suffix(".reports"))
    ended = launch(*tiny("moe", corpus, out, *SHORT, *settings), ranks=ranks, before=with_grouped_products, gpu=gpu)
    assert "SELF-CHECK FAILED" not in ended.ok().err
    return ended.err, gpu.report()["sections"]["step"][-1]


@pytest.mark.slow
def test_on_a_gpu_the_host_waits_as_for_a_dense_model_and_graphs_count_once(corpus, trained, tmp_path):
    log, step = on_a_gpu(corpus, run := tmp_path / "run", "train.graphs=on")
    _, dense = on_a_gpu(corpus, tmp_path / "dense", "train.graphs=on", "model.experts=0")
    assert "CUDA graphs agree" in log and step["host_waits"] == dense["host_waits"]
    assert step["replayed"]["_grouped_mm"] == 9 * 2 * 2, "three products and their gradients, by layer and micro-batch"
    assert_same_run(run, trained("moe", *SHORT), tolerance=2e-2)
    progress = json.loads(next(run.glob("checkpoints/*/manifest.json")).read_text())["progress"]
    assert list(map(sum, progress["tallies"].values())) == [2 * history(run)[-1]["tokens"]] * 2


@pytest.mark.parametrize(
    "layout",
    [
        exhaustive(("parallel.zero=3", "parallel.recompute=true")),
        exhaustive(("parallel.tensor=2", "parallel.sequence=true", "train.precision=fp16")),
    ],
)
def test_layouts_keep_nccls_rules(layout, corpus, trained, tmp_path):
    _, step = on_a_gpu(corpus, tmp_path / "run", *layout, ranks=2)
    assert step["launches"]["_grouped_mm"]
    assert_same_run(tmp_path / "run", trained("moe", *SHORT), tolerance=2e-2)


@pytest.mark.parametrize("model", [slow("modernbert"), exhaustive("olmoe")])
def test_fine_tuning_balances_rows_of_any_length_alike_in_any_micro_batch(model, trained, tmp_path):
    examples, parent = labelled(tmp_path / "examples.csv", 10), trained(*MODELS[model])
    for size in (1, 4):
        settings = ("train.steps=4", "batch.global_size=4", "optimizer.eps=1e-4", f"batch.micro_size={size}")
        finetune("classify", parent, examples, examples, tmp_path / str(size), *settings)
    assert_same_routing(tmp_path / "1", tmp_path / "4")
