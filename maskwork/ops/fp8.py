"""FP8 products, as a `Matmul` that a run gives to some of its layers. `reference/fp8.py` defines the rounding."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maskwork import ops
from maskwork.errors import UserError
from maskwork.ops import reference
from maskwork.ops.cases import Case, Cases, failure
from maskwork.ops.matmul import Matmul, as_rows
from maskwork.ops.reference.fp8 import BLOCK, E4M3, dequantized, fp8_linears, quantized
from maskwork.ops.selfcheck import OpShapes

_BY_ROW, _BY_BLOCK = F.ScalingType.BlockWise1x128, F.ScalingType.BlockWise128x128


class Factor(NamedTuple):
    """One side of a product, [rows, depth], laid out as cuBLAS reads it. Both sizes are padded to multiples of 128."""

    values: Tensor
    scales: Tensor
    """fp32 [rows, depth / 128] with columns contiguous; or for a weight, [rows / 128, depth / 128] with rows so."""

    @classmethod
    def empty(cls, like: Tensor, rows: int, depth: int, is_weight: bool = False) -> "Factor":
        rows, blocks = math.ceil(rows / BLOCK) * BLOCK, math.ceil(depth / BLOCK)
        values = like.new_empty(rows, blocks * BLOCK, dtype=E4M3)
        if is_weight:  # A row of scales is padded to a multiple of four.
            return cls(values, like.new_empty(rows // BLOCK, blocks + -blocks % 4, dtype=torch.float32)[:, :blocks])
        return cls(values, like.new_empty(blocks, rows, dtype=torch.float32).T)


class Casts(NamedTuple):
    """An activation or a gradient, for its two products: with blocks along channels, and transposed along tokens."""

    by_token: Factor
    by_channel: Factor

    @classmethod
    def empty(cls, x: Tensor) -> "Casts":
        return cls(Factor.empty(x, *x.shape), Factor.empty(x, *x.shape[::-1]))


class Fp8Matmul(Matmul):
    """The products of `fp8_linears`, with casts by plain torch. For the backward pass it keeps its input in FP8."""

    def __init__(self) -> None:
        self.activation: Callable[..., Tensor] = ops.activation
        """The op for between two of its layers. A back end's may cast its results as it writes them."""
        self._latest: tuple[Tensor, Casts] | None = None

    def cast(self, x: Tensor) -> Casts:
        return Casts(_cast(x, is_weight=False), _cast(x.T, is_weight=False))

    def cast_weight(self, weight: Tensor, transposed: bool) -> Factor:
        return _cast(weight.T if transposed else weight, is_weight=True)

    def offer(self, x: Tensor, casts: Casts) -> None:
        """Note the casts of a matrix that the next product may take. It is held, so that no other takes its address."""
        self._latest = x, casts

    def keep(self, x: Tensor) -> tuple[Tensor, ...]:
        return self._casts(as_rows(x), last_use=False).by_channel

    def kept_rows(self, kept: Sequence[Tensor], shape: torch.Size) -> tuple[Factor, int]:
        return Factor(*kept), shape[-1]

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        rows = as_rows(x)
        factors = self._casts(rows, last_use=True).by_token, self.cast_weight(weight, transposed=False)
        out = _product(*factors, (len(rows), len(weight)), x.dtype).view(*x.shape[:-1], -1).detach()
        return out if bias is None else out.add_(bias)

    def input_gradient(self, grad: Tensor, weight: Tensor, total: Tensor | None = None) -> Tensor:
        factors = self._casts(grad, last_use=False).by_token, self.cast_weight(weight, transposed=True)
        out = _product(*factors, (len(grad), weight.shape[1]), grad.dtype)
        return out if total is None else total.add_(out)

    def weight_gradient(self, grad: Tensor, x: Any, total: Tensor | None = None) -> Tensor:
        kept, inputs = x
        out = _product(self._casts(grad, last_use=True).by_channel, kept, (grad.shape[1], inputs), grad.dtype)
        return out if total is None else total.add_(out)

    def _casts(self, x: Tensor, last_use: bool) -> Casts:
        latest = self._latest
        casts = latest[1] if latest and _place(latest[0]) == _place(x) else self.cast(x)
        self._latest = None if last_use else (x, casts)
        return casts


def _place(x: Tensor) -> tuple[object, ...]:
    return x.data_ptr(), x.shape, x.stride()


def _cast(x: Tensor, is_weight: bool) -> Factor:
    values, scales = quantized(x, BLOCK if is_weight else 1)
    return Factor(values, Factor.empty(x, len(x), x.shape[1], is_weight).scales.copy_(scales))


def _product(left: Factor, right: Factor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    """`left @ right.T`, without the padding."""
    if left.values.is_cpu:
        out = (dequantized(*left) @ dequantized(*right).T).to(dtype)
    else:
        scales, recipe = right.scales, _BY_ROW
        if len(scales) < len(right.values):  # torch takes a weight's scales transposed, and with their padding.
            scales, recipe = scales.as_strided((len(scales), scales.stride(0)), scales.stride()).T, _BY_BLOCK
        out = F.scaled_mm(left.values, right.values.T, left.scales, _BY_ROW, scales, recipe, output_dtype=dtype)
    return out[: shape[0], : shape[1]].contiguous()


def checked_fp8_matmul(device: torch.device, dtype: torch.dtype, shapes: OpShapes, triton: bool) -> Fp8Matmul:
    """The FP8 products of a device, once they have agreed with the reference there. `triton` asks for its casts."""
    if device.type == "cuda" and dtype == torch.float32:
        raise UserError("A GPU sums FP8 products with less than fp32's precision. Set train.precision=bf16.")
    if triton:
        from maskwork.ops.triton.fp8 import TritonFp8Matmul  # Triton is there only where its back end is.
    matmul = TritonFp8Matmul() if triton else Fp8Matmul()
    for case, function, oracle in _cases(matmul, Cases(device, dtype), shapes):
        if problem := failure(function, case, oracle):
            raise UserError(
                f"SELF-CHECK FAILED: FP8 products in {dtype} on {device}: {problem.rstrip('.')}. They need a GPU of "
                "the Hopper generation and CUDA 12.9 or later. Set train.fp8=false."
            )
    return matmul


def _cases(
    matmul: Fp8Matmul, cases: Cases, shapes: OpShapes
) -> Iterator[tuple[Case, Callable[..., Any], Callable[..., Any]]]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int, spread: int = 0) -> Tensor:
        """With `spread`, each 128 by 128 has a size of its own, so that a scale in the wrong place shows."""
        x = torch.randn(shape, generator=generator, device="cpu")
        if spread:
            rows, columns = (torch.arange(size, device="cpu") // BLOCK for size in shape)
            x *= 2.0 ** ((rows[:, None] + 2 * columns) % spread)
        return x.to(cases.device, cases.dtype).requires_grad_()

    # Sizes that need padding, and a depth whose blocks are no multiple of four.
    weights, biases = [random(size, 300, spread=3) for size in (130, 140)], [random(130), random(140)]
    layers = Case("linears", {"x": random(150, 300, spread=3), "weights": weights, "biases": biases})
    yield layers, matmul.linears, fp8_linears
    if cases.dtype == torch.bfloat16:
        yield layers.with_main_grads(), matmul.linears, fp8_linears
    if matmul.activation is not ops.activation:
        p = shapes.dropout if shapes.inner_dropout else 0
        case = cases.activation(
            channels=2 * BLOCK, kind=shapes.activation, p=p, bias=shapes.feed_forward_bias, gate=shapes.gated
        )
        yield case, _with_casts_checked(matmul), reference.activation


def _with_casts_checked(matmul: Fp8Matmul) -> Callable[..., Tensor]:
    """The activation between two layers, where the casts that it offers must be exactly those of its results."""

    def check(_: object = None) -> None:
        if matmul._latest:
            (x, offered), matmul._latest = matmul._latest, None
            for got, expected in zip(offered, Fp8Matmul().cast(x.detach()), strict=True):
                if not torch.equal(dequantized(*got), dequantized(*expected)):
                    raise ValueError("The activation's casts are not those of its results")

    def activation(x: Tensor, bias: Tensor | None, kind: str, gate: Tensor | None, **options: Any) -> Tensor:
        # As the two halves of one product.
        joined = torch.cat([x] if gate is None else [x, gate], 1)
        joined.register_hook(check)
        x, *gates = joined.split(x.shape[1], 1)
        out = matmul.activation(x, bias, kind, gate=gates[0] if gates else None, **options)
        check()
        return out

    return activation
