"""FP8 products: the rounding, the `Matmul` against its reference, and runs beside bf16's."""

import pytest
import torch

from maskwork.errors import UserError
from maskwork.ops import OpShapes, fp8
from maskwork.ops.reference.fp8 import dequantized, fp8_linears, quantized
from tests.corpus import tiny
from tests.ops.test_triton import run
from tests.ranks import assert_same_run, history, launch

CPU = torch.device("cpu")


def test_a_block_is_scaled_by_the_least_power_of_two_that_fits_it():
    x = torch.zeros(4, 130)
    x[:, 0], x[0, 129] = torch.tensor([448, 449, -0.21875, 0]), 3
    values, scales = quantized(x, 1)
    assert values.shape == (128, 256)
    assert scales[:4].tolist() == [[1, 2**-7], [2, 2**-100], [2**-11, 2**-100], [2**-100, 2**-100]]
    assert dequantized(values, scales)[:4, 0].tolist() == [448, 448, -0.21875, 0]


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_is_not_rounded_away(bad):
    x = torch.ones(2, 8)
    x[0, 3] = bad
    (out,) = fp8_linears(x, [torch.ones(4, 8)], [None])
    assert not out[0].isfinite().any() and out[1].tolist() == [8] * 4


def test_rounding_hardly_depends_on_where_a_matrix_is_cut():
    x = torch.randn(128, 256, generator=torch.Generator().manual_seed(0))
    whole, cut = dequantized(*quantized(x, 1))[:, 40:168], dequantized(*quantized(x[:, 40:168], 1))
    assert (whole - x[:, 40:168]).abs().max() > 0.05 and (whole - cut).abs().max() < 2**-14


def test_the_three_products_are_close_to_torchs():
    generator = torch.Generator().manual_seed(0)
    x, weight, upstream = (torch.randn(shape, generator=generator) for shape in ((70, 200), (90, 200), (70, 90)))
    results = []
    for linear in (torch.nn.functional.linear, fp8.Fp8Matmul().linear):
        out = linear(x.requires_grad_(), weight.requires_grad_())
        results.append([out, *torch.autograd.grad(out, (x, weight), upstream)])
    for exact, rounded in zip(*results, strict=True):
        assert 0.02 < (rounded - exact).norm() / exact.norm() < 0.05


def test_factors_have_the_strides_that_cublas_asks_for():
    matmul, x = fp8.Fp8Matmul(), torch.ones(150, 700)
    by_token, by_channel = matmul.cast(x)
    assert (by_token.scales.shape, by_token.scales.stride()) == ((256, 6), (1, 256))
    assert (by_channel.scales.shape, by_channel.scales.stride()) == ((768, 2), (1, 768))
    weight = matmul.cast_weight(x, transposed=False)
    assert (weight.scales.shape, weight.scales.stride()) == ((2, 6), (8, 1))
    assert all(factor.values.is_contiguous() for factor in (by_token, by_channel, weight))


@pytest.mark.parametrize("is_weight", [False, True])
@pytest.mark.parametrize(("columns", "depth"), [(100, 100), (270, 300), (768, 768), (128, 512)])
def test_torch_accepts_the_factors_of_a_gpus_product(columns, depth, is_weight):
    """On the meta device it checks the scales as on CUDA."""
    like = torch.empty(0, device="meta")
    left, right = fp8.Factor.empty(like, 150, depth), fp8.Factor.empty(like, columns, depth, is_weight)
    out = fp8._product(left, right, (150, columns), torch.bfloat16)
    assert (out.shape, out.dtype) == ((150, columns), torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_passes_and_finds_scales_in_the_wrong_order(dtype, monkeypatch):
    fp8.checked_fp8_matmul(CPU, dtype, OpShapes(), triton=False)
    product = fp8._product
    monkeypatch.setattr(fp8, "_product", lambda a, b, *rest: product(a, b._replace(scales=b.scales.flip(1)), *rest))
    with pytest.raises(UserError, match=r"SELF-CHECK FAILED: FP8 products .* is off by .* train\.fp8=false"):
        fp8.checked_fp8_matmul(CPU, dtype, OpShapes(), triton=False)


@pytest.mark.slow
def test_the_triton_casts_match_in_the_interpreter():
    assert " passed" in run("pytest", "-q", "tests/ops/interpreted_fp8.py").stdout


def test_the_loss_curve_lies_beside_bf16s(corpus, tmp_path):
    settings = (
        "train.precision=bf16",
        "train.steps=60",
        "train.valid_every=0",
        "optimizer.lr=3e-3",
        "optimizer.clip=1",
    )
    curves = {}
    for is_on in ("false", "true"):
        launch(*tiny("llama", corpus, tmp_path / is_on, *settings, f"train.fp8={is_on}")).ok()
        curves[is_on] = [line["loss"] for line in history(tmp_path / is_on)]
    assert curves["true"][-1] < 0.85 * curves["true"][0]
    assert curves["true"] != curves["false"] and curves["true"] == pytest.approx(curves["false"], rel=0.01)


@pytest.mark.slow
def test_layouts_agree_to_within_the_rounding(corpus, tmp_path):
    layout = ("parallel.tensor=2", "parallel.pipeline=2", "batch.micro_size=4", "parallel.recompute=true")
    launch(*tiny("gpt", corpus, tmp_path / "one", "train.fp8=true")).ok()
    launch(*tiny("gpt", corpus, tmp_path / "four", "train.fp8=true", *layout), ranks=4).ok()
    assert_same_run(tmp_path / "four", tmp_path / "one", tolerance=5e-3)
