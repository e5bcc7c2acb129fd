"""Several pipeline stages on each rank, against one process."""

import pytest

from tests.corpus import tiny
from tests.marks import exhaustive, slow
from tests.ranks import assert_same_run, launch
from tests.simulated_cuda import TRAINING_SECTIONS, SimulatedGpu
from tests.training.test_simulated_gpu import scaled_down

DEEP = ("model.layers=6", "train.steps=10")
TWO_BY_TWO = ("parallel.pipeline=2", "parallel.interleave=2")
LAYOUTS = {
    "2x2": (2, *TWO_BY_TWO, "batch.micro_size=3"),
    "2x3, an odd number of micro-batches": (2, "parallel.pipeline=2", "parallel.interleave=3", "batch.micro_size=4"),
    "3x2, too few micro-batches": (3, "parallel.pipeline=3", "parallel.interleave=2", "batch.micro_size=6"),
    "2x2, offload": (4, *TWO_BY_TWO, "parallel.offload=true", "parallel.recompute=true"),
    "2x2, tensor, data": (8, *TWO_BY_TWO, "parallel.tensor=2", "parallel.sequence=true", "batch.micro_size=2"),
}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("t5", "2x2"),
        slow("xlnet", "2x3, an odd number of micro-batches"),
        slow("t5", "3x2, too few micro-batches"),
        exhaustive("bert", "2x2, offload"),
        exhaustive("t5", "2x2, tensor, data"),
        exhaustive("xlnet", "2x2, tensor, data"),
        exhaustive("llama", "3x2, too few micro-batches"),
    ],
)
def test_interleaved_stages_match_one_process(family, layout, corpus, trained, tmp_path):
    ranks, *overrides = LAYOUTS[layout]
    launch(*tiny(family, corpus, tmp_path, *DEEP, *overrides), ranks=ranks).ok()
    assert_same_run(tmp_path, trained(family, *DEEP))


@pytest.mark.parametrize(
    "settings",
    [
        slow(("step.name=tests.steps.penalised:Penalised", "train.only=[matrices]")),
        exhaustive(("step.name=tests.steps.imitating:Imitating", "optimizer.name=muon")),
    ],
)
def test_steps_and_frozen_stages_are_interleaved_and_resume_on_another_layout(settings, corpus, trained, tmp_path):
    command = tiny("gpt", corpus, tmp_path, *DEEP, *settings)
    split = "parallel.split=[blocks.0, blocks.2.feed_forward, blocks.4]"
    launch(*command, *TWO_BY_TWO, split, "train.stop_at=4", ranks=2).ok()
    launch(*command).ok()
    assert_same_run(tmp_path, trained("gpt", *DEEP, *settings))


@pytest.mark.parametrize("pipeline", [slow(2), exhaustive(3)])
def test_interleaving_keeps_nccls_rules(pipeline, corpus, trained, tmp_path):
    """With two ranks, both neighbours are one rank. The replicas sum a stage's gradients while the others run."""
    settings = ("model.layers=6", "train.steps=2", "train.valid_batches=1", "batch.micro_size=2")
    gpu = SimulatedGpu(bf16=False, sections=TRAINING_SECTIONS, reports=tmp_path / "reports")
    layout = (f"parallel.pipeline={pipeline}", "parallel.interleave=2")
    command = tiny("gpt", corpus, tmp_path / "run", *settings, *layout)
    launch(*command, ranks=2 * pipeline, gpu=gpu, before=scaled_down).ok()
    assert_same_run(tmp_path / "run", trained("gpt", *settings))
