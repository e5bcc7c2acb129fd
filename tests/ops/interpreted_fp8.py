"""The FP8 casts in Triton's interpreter. `test_fp8.py` runs this file, since Triton reads its mode at import."""

import pytest
import torch

from maskwork.ops import OpShapes
from maskwork.ops.fp8 import Fp8Matmul, checked_fp8_matmul
from maskwork.ops.triton.fp8 import TritonFp8Matmul


def assert_same(got, expected):
    assert torch.equal(got.scales, expected.scales)
    assert torch.equal(got.values.view(torch.uint8), expected.values.view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_casts_have_torchs_bits(dtype):
    """Over 2^24 of range, so that ties, subnormal values and zeros occur."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(150, 400, generator=generator) * 2.0 ** torch.randint(-20, 4, (150, 400), generator=generator)
    x = x.to(dtype)[:, 7:300]
    kernels, plain = TritonFp8Matmul(), Fp8Matmul()
    for got, expected in zip(kernels.cast(x), plain.cast(x), strict=True):
        assert_same(got, expected)
    for transposed in (False, True):
        assert_same(kernels.cast_weight(x, transposed), plain.cast_weight(x, transposed))


def test_an_overflow_stays_one():
    x = torch.tensor([[torch.inf, 1], [torch.nan, 1]])
    assert TritonFp8Matmul().cast(x).by_token.values.float()[:2, 0].isnan().all()


@pytest.mark.parametrize(
    "shapes", [OpShapes(inner_dropout=True), OpShapes(activation="silu", gated=True, feed_forward_bias=False)]
)
def test_the_self_check_passes(shapes):
    checked_fp8_matmul(torch.device("cpu"), torch.float32, shapes, triton=True)


def test_the_activation_spares_its_neighbours_their_casts(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    x, up, gate, down = (
        torch.randn(shape, generator=generator).requires_grad_()
        for shape in ((20, 16), (128, 16), (128, 16), (16, 128))
    )

    def results(matmul):
        inner, factor = matmul.linears(x, [up, gate], [None, None])
        out = matmul.linear(matmul.activation(inner, None, "relu", gate=factor), down)
        return out, *torch.autograd.grad(out.square().sum(), (x, up, gate, down))

    kernels, cast = TritonFp8Matmul(), []
    monkeypatch.setattr(kernels, "cast", lambda x: cast.append(x.shape) or TritonFp8Matmul.cast(kernels, x))
    torch.testing.assert_close(results(kernels), results(Fp8Matmul()))
    assert cast == [(20, 16), (20, 16)]
