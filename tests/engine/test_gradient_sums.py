"""The fp32 sums of a bf16 run. Where layouts compute the same micro-batches, only fp32's rounding may differ."""

import json

import pytest

from tests.corpus import tiny
from tests.ranks import assert_same_run, history, launch
from tests.simulated_cuda import TRAINING_SECTIONS, SimulatedGpu
from tests.training.test_simulated_gpu import scaled_down

ONE_STEP = ("train.precision=bf16", "batch.micro_size=2", "train.steps=1", "train.valid_every=0")


@pytest.mark.parametrize(
    ("family", "ranks", "layout"),
    [
        ("bert", 3, ()),
        # A cut within the decoder would add the 16-bit gradients of the encoder's output in another order.
        pytest.param(
            "t5",
            4,
            ("parallel.pipeline=2", "parallel.split=[encoder.1]", "parallel.recompute=true"),
            marks=pytest.mark.slow,
        ),
        pytest.param("xlnet", 2, ("parallel.recompute=true",), marks=pytest.mark.slow),
    ],
)
def test_buckets_sum_every_gradient_once(family, ranks, layout, corpus, trained, tmp_path):
    launch(*tiny(family, corpus, tmp_path, *ONE_STEP, *layout), ranks=ranks, before=scaled_down).ok()
    # A tied table's two gradients meet in fp32 on any layout.
    assert_same_run(tmp_path, trained(family, *ONE_STEP), tolerance=1e-5)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (3, ("optimizer.name=adamw_scaled",)),
        pytest.param(4, ("parallel.pipeline=2", "optimizer.name=muon"), marks=pytest.mark.slow),
        pytest.param(4, ("parallel.tensor=2", "parallel.sequence=true"), marks=pytest.mark.slow),
    ],
)
def test_each_replica_updates_its_share_of_every_bucket(ranks, layout, corpus, trained, tmp_path):
    """Only GPUs reduce-scatter, after which the rest of a bucket holds no sum. Three replicas pad their buckets."""
    settings = ("train.steps=3", "train.valid_batches=1", *(each for each in layout if each.startswith("optimizer")))
    command = tiny("gpt", corpus, tmp_path, *settings, *layout, "batch.micro_size=2")
    launch(*command, ranks=ranks, before=scaled_down, gpu=SimulatedGpu(bf16=False)).ok()
    assert_same_run(tmp_path, trained("gpt", *settings))


def counted_step(family, corpus, tmp_path, *settings):
    gpu = SimulatedGpu(sections=TRAINING_SECTIONS, reports=tmp_path / "reports")
    command = tiny(family, corpus, tmp_path / "run", *ONE_STEP, "train.graphs=off", *settings)
    launch(*command, ranks=2, before=scaled_down, gpu=gpu).ok()
    return gpu.report()["sections"]


@pytest.mark.parametrize("wire", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_buckets_leave_during_the_last_backward_pass(wire, corpus, trained, tmp_path):
    sections = counted_step("gpt", corpus, tmp_path, f"parallel.reduce_in_fp32={wire == 'float32'}")
    *earlier, last = (counts["collectives"] for counts in sections["backward"])
    assert earlier == [{}, {}]
    assert list(last) == [f"reduce_scatter {wire}"] and last[f"reduce_scatter {wire}"] > 3
    assert sum(sections["step"][0]["host_waits"].values()) == 2
    assert_same_run(tmp_path / "run", trained("gpt", *ONE_STEP), tolerance=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize("wire", ["float32", "bfloat16"])
@pytest.mark.parametrize(("zero_stage", "collective"), [(2, "all_reduce"), (3, "reduce_scatter")])
def test_zero_2_and_3_sum_in_the_type_asked_for(zero_stage, collective, wire, corpus, trained, tmp_path):
    small = ("model.layers=1", "batch.global_size=4")
    layout = (f"parallel.zero={zero_stage}", f"parallel.reduce_in_fp32={wire == 'float32'}")
    (backward,) = counted_step("gpt", corpus, tmp_path, *small, *layout)["backward"]
    assert [key for key in backward["collectives"] if "reduce" in key] == [f"{collective} {wire}"]
    assert_same_run(tmp_path / "run", trained("gpt", *ONE_STEP, *small), tolerance=2e-3)


@pytest.mark.slow
def test_sequence_parallelism_sums_its_norms_gradients_once_a_step(corpus, tmp_path):
    sections = counted_step("t5", corpus, tmp_path, "parallel.tensor=2", "parallel.sequence=true", "batch.micro_size=6")
    assert [key for counts in sections["backward"] for key in counts["collectives"] if "float32" in key] == []
    of_the_loss = sum(counts["collectives"]["all_reduce float32"] for counts in sections["forward"])
    # The other one is of the gradients' norm.
    assert sections["step"][0]["collectives"]["all_reduce float32"] == of_the_loss + 2


def print_the_order_of_a_backward_pass(rank):
    import torch
    import torch.distributed as dist

    from maskwork.distributed.context import init_distributed
    from maskwork.model_parallel.linear import ColumnParallelLinear, project_into_tp_region
    from maskwork.model_parallel.param_store import ParamStore
    from maskwork.model_parallel.tensor_parallel import GradSum, TensorParallel
    from maskwork.ops.matmul import Matmul

    order = []

    def note(owner, name):
        function = getattr(owner, name)
        setattr(owner, name, lambda *arguments: order.append(name) or function(*arguments))

    for owner, name in ((GradSum, "start"), (GradSum, "finish"), (Matmul, "weight_backward")):
        note(owner, name)
    with init_distributed():
        params = ParamStore(2)
        layer = ColumnParallelLinear(params, 4, 6, 1.0)
        params.allocate(layer, torch.device("cpu"), torch.float32)
        layer.weight.data.fill_(rank + 1)
        x = torch.ones(5, 4, requires_grad=True)
        project_into_tp_region(x, 5, TensorParallel(rank, 2, dist.group.WORLD), layer)[0].sum().backward()
    if rank == 0:
        print(json.dumps([order, x.grad.unique().tolist()]))


def test_the_sum_of_an_inputs_gradient_runs_beside_the_weights_gradient():
    order, gradient = json.loads(launch(program=print_the_order_of_a_backward_pass, ranks=2).ok().out)
    assert order == ["start", "weight_backward", "finish"]
    assert gradient == [3 * 1 + 3 * 2]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["optimizer.name=adagrad", "optimizer.name=sgd", "optimizer.layer_decay=0.5"])
def test_the_multi_tensor_update_is_the_cpus(optimizer, corpus, trained, tmp_path):
    settings = (optimizer, "optimizer.lr=0.05", "train.steps=3", "train.valid_batches=1")
    gpu = SimulatedGpu(bf16=False, sections=TRAINING_SECTIONS, reports=tmp_path / "reports")
    launch(*tiny("gpt", corpus, tmp_path / "run", *settings), gpu=gpu).ok()
    assert_same_run(tmp_path / "run", trained("gpt", *settings))
    untrained = trained("gpt", *settings[1:], "optimizer.lr=1e-12")
    assert history(tmp_path / "run")[-1]["valid_loss"] < (1 - 2e-4) * history(untrained)[-1]["valid_loss"]
