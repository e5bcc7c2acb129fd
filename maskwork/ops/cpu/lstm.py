"""ELMo's LSTM with the loop over time in C++."""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from maskwork.ops.cpu.library import Library, typed_fields
from maskwork.ops.fused.lstm import fp32_copy, lstm_states
from maskwork.ops.matmul import Matmul


class _Call(ctypes.Structure):
    """`Lstm` of lstm.cpp."""

    _fields_ = (
        *typed_fields(ctypes.c_int64, "batch steps cell projection"),
        *typed_fields(ctypes.c_double, "cell_clip projection_clip"),
        *typed_fields(ctypes.c_void_p, "lengths recurrent_weight projection_weight gates h c unprojected"),
    )


class CpuLstm:
    """The op `lstm`."""

    def __init__(self, library: Library, matmul: Matmul) -> None:
        self.library, self.matmul = library, matmul

    def lstm(
        self,
        gates_x: Tensor,
        recurrent_weight: Tensor,
        projection_weight: Tensor,
        h0: Tensor,
        c0: Tensor,
        lengths: Tensor,
        *,
        cell_clip: float | None,
        proj_clip: float | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        clips = (cell_clip or math.inf, proj_clip or math.inf)
        results: tuple[Tensor, Tensor, Tensor] = _Lstm.apply(
            self, clips, lengths.long().contiguous(), recurrent_weight, projection_weight, gates_x, h0, c0
        )
        return results


def _describe(clips: tuple[float, float], *tensors: Tensor) -> _Call:
    steps, batch, cell = tensors[-1].shape
    projection = len(tensors[2])
    return _Call(batch, steps, cell, projection, *clips, *(x.data_ptr() for x in tensors))


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernels: CpuLstm, clips: tuple[float, float], lengths: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        *weights, gates_x, h0, c0 = tensors
        gates, h, c = lstm_states(gates_x, h0, c0)
        states = (gates, h, c, torch.empty_like(c[1:]))
        wide = [weight.float().contiguous() for weight in weights]
        kernels.library("lstm_forward", _describe(clips, lengths, *wide, *states))
        ctx.kernels, ctx.clips = kernels, clips
        ctx.save_for_backward(lengths, *weights, *states)
        return tuple(x.to(gates_x.dtype, copy=True) for x in (h[1:], h[-1], c[-1]))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        lengths, recurrent, projection, gates, h, c, unprojected = ctx.saved_tensors
        outputs, grad_h, grad_c = map(fp32_copy, grads)
        grad_gates = torch.empty_like(gates)
        wide = [x.float().contiguous() for x in (recurrent, projection)]
        call = _describe(ctx.clips, lengths, *wide, gates, h, c, unprojected)
        ctx.kernels.library("lstm_backward", call, outputs, grad_h, grad_c, grad_gates)
        product = ctx.kernels.matmul.weight_gradient
        grad_recurrent = product(grad_gates.flatten(0, 1), h[:-1].flatten(0, 1))
        grad_projection = product(outputs.flatten(0, 1), unprojected.flatten(0, 1))
        return None, None, None, grad_recurrent, grad_projection, grad_gates, grad_h, grad_c
