"""The calls into rotary.cpp: one for the queries and one for the keys. The values are not touched."""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from maskwork.ops.cpu.library import Arguments, Kernels, typed_fields
from maskwork.ops.fused.rotary import Turning
from maskwork.ops.main_grad import VectorGradients


class _Call(ctypes.Structure):
    """`Rotary` of rotary.cpp."""

    _fields_ = (
        *typed_fields(ctypes.c_int64, "tokens heads half"),
        *typed_fields(ctypes.c_void_p, "cos sin weight"),
        ("eps", ctypes.c_double),
    )


def _describe(held: Arguments, like: Tensor, turning: Turning, side: int) -> _Call:
    """`side` is 0 for the queries and 1 for the keys."""
    rows, length, heads, size = like.shape
    tables = (*turning.rotations[side].cos_sin, turning.weights[side])
    return _Call(rows * length, heads, size // 2, *map(held.pointer, tables), turning.eps)


class CpuRotary(Kernels):
    """The `RotaryKernels` of this back end."""

    def rotary_forward(self, q: Tensor, k: Tensor, v: Tensor, turning: Turning) -> Sequence[Tensor]:
        held, outputs = Arguments(), []
        for side, x in enumerate((q, k)):
            outputs.append(x.new_empty(x.shape))
            self.library("rotary_forward", _describe(held, x, turning, side), held.values(x), held.output(outputs[-1]))
        held.write_back()
        return *outputs, v

    def rotary_backward(
        self, grads: Sequence[Tensor], inputs: Sequence[Tensor | None], turning: Turning, weights: VectorGradients
    ) -> Sequence[Tensor | None]:
        held, of_inputs, of_weights = Arguments(), [], []
        for side, (grad, x) in enumerate(zip(grads[:2], inputs, strict=True)):
            of_inputs.append(grad.new_empty(grad.shape))
            of_weights.append(None if x is None else grad.new_empty(grad.shape[3], dtype=torch.float32))
            tensors = (held.values(grad), held.values(x), held.output(of_inputs[-1]), of_weights[-1])
            self.library("rotary_backward", _describe(held, grad, turning, side), *tensors)
        held.write_back()
        return *of_inputs, grads[2], *weights.deposit(of_weights)
