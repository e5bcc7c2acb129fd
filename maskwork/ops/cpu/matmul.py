"""Matrix products on a CPU: gradients summed in place, and our own kernel, which reads transposes in place."""

import struct
from pathlib import Path

import torch
from torch import Tensor

from maskwork.ops.cpu.library import Library
from maskwork.ops.gather_rows import summed_grad
from maskwork.ops.matmul import Matmul, as_rows

_MOST_THREADS_BESIDE_MKL = 2

_MATMUL = struct.Struct("qqq Pqq Pqq P P q")
"""`Matmul` of matmul.cpp. Converting its fields singly shows in a small micro-batch's time."""

_Operand = tuple[Tensor, int, int, int, int]
"""A matrix with its rows, its columns and their strides. That is cheaper to transpose than a tensor."""


def own_matmul_is_faster(build: str) -> bool:
    """Whether our kernel beats MKL. Asking the CPU, not a stopwatch, gives every rank one answer.

    MKL takes a slow path on AMD. On Intel it trails where there are few rows, but may share work out better.
    """
    if build == "portable" or not torch.backends.mkl.is_available():
        return False
    description = Path("/proc/cpuinfo")
    amd = description.exists() and "AuthenticAMD" in description.read_text()
    return amd or (build == "avx512" and torch.get_num_threads() <= _MOST_THREADS_BESIDE_MKL)


def _plain(matrix: Tensor) -> _Operand:
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    return matrix, rows, columns, row_stride, column_stride


def _transposed(matrix: Tensor) -> _Operand:
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    return matrix, columns, rows, column_stride, row_stride


class InPlaceMatmul(Matmul):
    """torch's products, with weight gradients summed in place. Autograd still runs their hooks."""

    joins_layers = False  # A launch costs little here, and the kernels that follow read dense rows faster.

    def summed_grad(self, weight: Tensor) -> Tensor | None:
        return summed_grad(weight)


class CpuMatmul(InPlaceMatmul):
    """Our own products, in fp32 only: torch already sends bf16 to the CPU's own instructions."""

    def __init__(self, library: Library) -> None:
        self.library = library

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if x.dtype != torch.float32:
            return super().output(x, weight, bias)
        out = x.new_empty(*x.shape[:-1], weight.shape[0])
        return self._multiply(_plain(as_rows(x)), _transposed(weight), out, None if bias is None else bias.contiguous())

    def input_gradient(self, grad: Tensor, weight: Tensor, total: Tensor | None = None) -> Tensor:
        if grad.dtype != torch.float32:
            return super().input_gradient(grad, weight, total)
        out = grad.new_empty(grad.shape[0], weight.shape[1]) if total is None else total
        return self._multiply(_plain(grad), _plain(weight), out, accumulate=total is not None)

    def weight_gradient(self, grad: Tensor, x: Tensor, total: Tensor | None = None) -> Tensor:
        if grad.dtype != torch.float32 or (total is not None and not total.is_contiguous()):
            return super().weight_gradient(grad, x, total)
        out = grad.new_empty(grad.shape[1], x.shape[1]) if total is None else total
        return self._multiply(_transposed(grad), _plain(x), out, accumulate=total is not None)

    def _multiply(
        self, left: _Operand, right: _Operand, out: Tensor, bias: Tensor | None = None, accumulate: bool = False
    ) -> Tensor:
        """`left @ right + bias`, written or added to `out`, which is contiguous."""
        (a, rows, depth, a_down, a_across), (b, b_rows, columns, b_down, b_across) = left, right
        if b.dtype != a.dtype or (bias is not None and bias.dtype != a.dtype) or depth != b_rows:
            raise ValueError(f"Cannot multiply {a.dtype} {[rows, depth]} by {b.dtype} {[b_rows, columns]}.")
        operands = (a.data_ptr(), a_down, a_across, b.data_ptr(), b_down, b_across)
        bias_at = 0 if bias is None else bias.data_ptr()
        self.library("matmul", _MATMUL.pack(rows, columns, depth, *operands, bias_at, out.data_ptr(), accumulate))
        return out
