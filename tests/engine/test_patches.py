"""Each patch of DeepSpeed or torch is needed: without it, the run fails or does the work that the patch avoids."""

import contextlib
import functools
import pkgutil
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from maskwork.distributed.patches import patched
from maskwork.optim.norms import with_the_same_norm
from tests.corpus import tiny
from tests.ranks import assert_same_run, launch
from tests.simulated_cuda import TRAINING_SECTIONS, SimulatedGpu

ZERO = "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer"


def switch_off(patch, rank):
    from maskwork.engine import engine, patches

    owner = patches if hasattr(patches, patch) else engine
    assert hasattr(owner, patch)
    setattr(owner, patch, lambda *_: contextlib.nullcontext())


def train_and_count_calls(path, rank):
    """Print how often a function of a library is called while a run trains."""
    from maskwork.launcher.cli import main

    owner_path, _, name = path.rpartition(".")
    owner, calls = pkgutil.resolve_name(owner_path), []
    function = getattr(owner, name)

    def counted(*arguments, **options):
        calls.append(name)
        return {} if name == "_probe_compatible_ops" else function(*arguments, **options)

    setattr(owner, name, counted)
    with contextlib.suppress(SystemExit):
        main()
    print(len(calls))


@pytest.mark.parametrize(
    ("patch", "avoided", "layout"),
    [
        ("no_compiled_ops", "deepspeed.ops._probe_compatible_ops", ()),
        ("one_gradient_buffer", f"{ZERO}.get_all_grad_tensors", ("parallel.zero=2",)),
    ],
)
def test_a_patch_avoids_calls(patch, avoided, layout, corpus, tmp_path):
    def calls(name, before):
        command = tiny("gpt", corpus, tmp_path / name, "train.steps=1", "train.valid_every=0", *layout)
        ended = launch(*command, before=before, program=functools.partial(train_and_count_calls, avoided)).ok()
        return int(ended.out.splitlines()[-1])

    assert calls("with", None) < calls("without", functools.partial(switch_off, patch)) / 2
    assert_same_run(tmp_path / "with", tmp_path / "without", tolerance=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patch", "ranks", "layout"),
    [
        ("gather_at_once", 2, ("parallel.zero=3",)),
        ("scatter_at_once", 2, ("parallel.zero=3", "train.precision=bf16")),
        ("accumulate_at_once", 1, ("parallel.zero=3",)),
        ("norms_at_once", 1, ("parallel.zero=2",)),
        ("no_reduction", 1, ("train.precision=fp16", "parallel.deepspeed={fp16.initial_scale_power: 8}")),
    ],
)
def test_a_patch_saves_a_launch_for_each_parameter(patch, ranks, layout, corpus, tmp_path):
    def launches(name, before):
        gpu = SimulatedGpu(bf16=False, sections=TRAINING_SECTIONS, reports=tmp_path / "reports")
        settings = ("train.steps=2", "train.valid_batches=1", "batch.global_size=4", "batch.micro_size=2", *layout)
        launch(*tiny("gpt", corpus, tmp_path / name, *settings), ranks=ranks, before=before, gpu=gpu).ok()
        counts = gpu.report()["sections"]["step"][-1]
        return sum(counts["launches"].values()) + sum(counts["collectives"].values())

    parameters = 3 * 16  # In the blocks.
    assert launches("with", None) <= launches("without", functools.partial(switch_off, patch)) - 0.9 * parameters
    assert_same_run(tmp_path / "with", tmp_path / "without", tolerance=1e-6)


def train_and_refuse_made_up_gradients(rank):
    """Where ZeRO-3 reduces a gradient that is not there yet, it takes zeros for it, and crashes a little later."""
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Zero3

    from maskwork.launcher.cli import main

    reduce = Zero3.reduce_ready_partitions_and_remove_grads

    def checked(zero, parameter):
        assert parameter.grad is None or parameter.grad.any(), "A gradient is reduced before it is computed"
        reduce(zero, parameter)

    Zero3.reduce_ready_partitions_and_remove_grads = checked
    main()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("patch", "layout", "options", "error"),
    [
        (
            "reduce_leaves_by_parameter",
            ("parallel.zero=3",),
            {"program": train_and_refuse_made_up_gradients},
            "A gradient is reduced before it is computed",
        ),
        (
            "host_as_current_device",
            ("parallel.tensor=2", "parallel.sequence=true"),
            {"ranks": 2, "environment": {"CUDA_VISIBLE_DEVICES": ""}},
            "device=torch.cuda.current_device()",
        ),
        (
            "our_local_rank",
            (),
            {"environment": {"OMPI_COMM_WORLD_LOCAL_RANK": "3"}},
            "LOCAL_RANK (0) != OMPI_COMM_WORLD_LOCAL_RANK (3)",
        ),
    ],
)
def test_a_layout_goes_wrong_without_its_patch(patch, layout, options, error, corpus, tmp_path):
    def train(name, before):
        command = tiny("t5", corpus, tmp_path / name, "train.steps=1", "train.valid_every=0", *layout)
        return launch(*command, before=before, **options)

    train("with", None).ok()
    without = train("without", functools.partial(switch_off, patch))
    assert without.status == 1 and error in without.err


def train_twice_after_a_mistake(command, rank):
    import deepspeed
    import torch.distributed as dist

    import maskwork

    def targets():
        stage3 = deepspeed.runtime.zero.stage3
        return stage3.z3_leaf_parameter, deepspeed.ops._probe_compatible_ops, dist.Work.wait, torch.cuda.synchronize

    before = targets()
    with pytest.raises(maskwork.UserError):
        maskwork.train(*command, "batch.micro_size=5")
    for stop in (3, 6):
        maskwork.train(*command, f"train.stop_at={stop}")
        assert targets() == before


def test_patches_are_undone_and_the_process_can_train_again(corpus, trained, tmp_path):
    command = tiny("gpt", corpus, tmp_path, "parallel.zero=3")[1:]
    launch(program=functools.partial(train_twice_after_a_mistake, command)).ok()
    assert_same_run(tmp_path, trained("gpt"))


def test_a_patch_whose_target_has_gone_fails_loudly():
    with pytest.raises(AttributeError, match="renamed"), patched(SimpleNamespace(), "renamed", None):
        pass


@given(st.integers(1, 200), st.integers(1, 200), st.sampled_from([torch.float32, torch.bfloat16, torch.float16]))
def test_a_gradient_and_its_rows_norms_have_one_norm(rows, columns, dtype):
    gradient = (3000 * torch.randn(rows, columns, generator=torch.Generator().manual_seed(rows))).to(dtype)
    assert abs(with_the_same_norm(gradient).double().norm() / gradient.double().norm() - 1) < 1e-6
