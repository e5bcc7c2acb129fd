"""Matrix products by our own kernel, which reads transposes in place and accumulates in place."""

import functools
from pathlib import Path

import torch
from torch import Tensor

from maskwork.ops.cpu.library import Library
from maskwork.ops.products import Products


@functools.cache
def torch_matmul_is_slow() -> bool:
    """MKL takes a slow path on AMD. Asking the processor, not a stopwatch, gives every rank one answer."""
    description = Path("/proc/cpuinfo")
    return torch.backends.mkl.is_available() and description.exists() and "AuthenticAMD" in description.read_text()


class CpuProducts(Products):
    """fp32 only: torch already sends bf16 to the processor's own instructions."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.dtype != torch.float32:
            return super().output(x, weight, bias)
        out = x.new_empty(*x.shape[:-1], len(weight))
        rows = x.reshape(-1, x.shape[-1])
        self._multiply(rows, weight.T, out.view(len(rows), len(weight)), bias if bias is None else bias.contiguous())
        return out

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        if grad.dtype != torch.float32:
            return super().input_gradient(grad, weight)
        return self._multiply(grad, weight, grad.new_empty(len(grad), weight.shape[1]))

    def weight_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        return self.input_gradient(grad.T, x)

    def accumulate_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor, *, first: bool) -> None:
        if grad.dtype != torch.float32:
            super().accumulate_weight_gradient(total, grad, x, first=first)
        else:
            self._multiply(grad.T, x, total, accumulate=not first)

    def _multiply(
        self, a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, accumulate: bool = False
    ) -> Tensor:
        if b.dtype != a.dtype or (bias is not None and bias.dtype != a.dtype) or a.shape[1] != b.shape[0]:
            raise ValueError(f"Cannot multiply {a.dtype} {list(a.shape)} by {b.dtype} {list(b.shape)}.")
        self.library(
            "matmul", *out.shape, a.shape[1], a, *a.stride(), b, *b.stride(), out, out.stride(0), bias, accumulate
        )
        return out
