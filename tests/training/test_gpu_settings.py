"""What only a GPU would be given, forced on CPU ranks: fp16, overlapped reduce-scatter, a pipeline in lock step."""

import pytest

from tests.corpus import TRANSFORMERS, tiny
from tests.ranks import assert_same_run, history, launch
from tests.training.test_layouts import LAYOUTS


def as_on_a_gpu(rank, first_scale_power=8):
    from maskwork.training.deepspeed import config as settings
    from maskwork.training.deepspeed import engine as adapter
    from maskwork.training.deepspeed import patches

    def gpu_settings(config, micro_size, data_ranks, device_type):
        values = settings.deepspeed_settings(config, micro_size, data_ranks, "cuda")
        values["fp16"]["initial_scale_power"] = first_scale_power
        values["zero_optimization"].get("offload_optimizer", {})["pin_memory"] = False
        return values

    settings.BUCKET["cuda"] = 5000
    adapter.deepspeed_settings = gpu_settings
    patches.load_deepspeed().get_accelerator().is_fp16_supported = lambda: True


def with_too_large_a_scale(rank):
    as_on_a_gpu(rank, first_scale_power=23)


@pytest.mark.parametrize(
    ("family", "layout", "precision"),
    [
        ("xlnet", "dp2", "fp16"),
        ("t5", "zero2", "fp32"),
        ("t5", "pp3", "fp32"),
        *(pytest.param(family, "3d", "fp16", marks=pytest.mark.slow) for family in TRANSFORMERS[:2]),
        *(
            pytest.param("gpt", layout, precision, marks=pytest.mark.slow)
            for layout in ("dp2", "zero2", "zero3", "offload", "pp2")
            for precision in ("bf16", "fp16")
        ),
    ],
)
def test_the_run_is_the_same(family, layout, precision, corpus, trained, tmp_path):
    ranks, *overrides = LAYOUTS[layout]
    arguments = tiny(family, corpus, tmp_path, *overrides, f"train.precision={precision}")
    launch(*arguments, ranks=ranks, before=as_on_a_gpu).ok()
    assert_same_run(tmp_path, trained(family), tolerance={"fp32": 1e-4, "fp16": 5e-3, "bf16": 2e-2}[precision])


@pytest.mark.parametrize(
    "layout", ["dp2", *(pytest.param(name, marks=pytest.mark.slow) for name in ("zero3", "pp2", "tp2"))]
)
def test_the_loss_scale_falls_until_steps_apply_and_survives_a_resume(layout, corpus, tmp_path):
    ranks, *overrides = LAYOUTS[layout]
    arguments = tiny("gpt", corpus, tmp_path, *overrides, "train.precision=fp16", "train.steps=12")
    for stop in (2, 12):
        launch(*arguments, f"train.stop_at={stop}", ranks=ranks, before=with_too_large_a_scale).ok()
    lines, scale = history(tmp_path), 2**23
    for line in lines:
        scale /= 2 if line.get("skipped") else 1
        assert line["loss_scale"] == scale
    assert lines[2].get("skipped") and not lines[-1].get("skipped")
    assert lines[-1]["valid_loss"] < lines[2]["valid_loss"]
