"""ELMo's LSTM. In either pass a time step is four launches: torch's two products, and a kernel after or before each.

Like the reference it computes in fp32, whatever the type of its inputs.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from maskwork.ops.fused.lstm import fp32_copy, lstm_states
from maskwork.ops.triton import launching

_BLOCK = tl.constexpr(512)


@triton.jit
def _place(lengths: T, time: T, width: T) -> tuple[T, T, T]:
    """This program's offsets in a matrix [batch, width], which of them exist, and whether its row still runs."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    return row * width + column, column < width, time < tl.load(lengths + row)


@triton.jit
def _tanh(x: T) -> T:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _clip(x: T, limit: T) -> T:
    # Unlike a minimum and a maximum, this lets NaN through, so that a step that has gone wrong is noticed.
    return tl.where(x > limit, limit, tl.where(x < -limit, -limit, x))


@triton.jit
def _first_gate(gates: T, at: T, width: T) -> T:
    """From offsets in [batch, width] to pointers at the first quarter of [batch, 4 * width]."""
    return gates + at + tl.program_id(0).to(tl.int64) * 3 * width


@triton.jit
def _activate(gates: T, at: T, mask: T, width: T) -> tuple[T, T, T, T]:
    i = _first_gate(gates, at, width)
    j, f, o = tl.load(i + width, mask, 0.0), tl.load(i + 2 * width, mask, 0.0), tl.load(i + 3 * width, mask, 0.0)
    return tl.sigmoid(tl.load(i, mask, 0.0)), _tanh(j), tl.sigmoid(f + 1), tl.sigmoid(o)


@triton.jit(do_not_specialize=["time"])
def cell_forward(gates: T, c: T, next_c: T, unprojected: T, lengths: T, time: T, width: T, limit: T) -> None:
    at, mask, live = _place(lengths, time, width)
    i, j, f, o = _activate(gates, at, mask, width)
    before = tl.load(c + at, mask, 0.0)
    after = tl.where(live, _clip(f * before + i * j, limit), before)
    tl.store(next_c + at, after, mask)
    tl.store(unprojected + at, o * _tanh(after), mask)


@triton.jit(do_not_specialize=["time"])
def cell_backward(gates: T, c: T, dunprojected: T, dc: T, dgates: T, lengths: T, time: T, width: T, limit: T) -> None:
    """`dc` holds the gradient of the next cell state, and is overwritten with that of `c`."""
    at, mask, live = _place(lengths, time, width)
    i, j, f, o = _activate(gates, at, mask, width)
    before, dout, dafter = (
        tl.load(c + at, mask, 0.0),
        tl.load(dunprojected + at, mask, 0.0),
        tl.load(dc + at, mask, 0.0),
    )
    unclipped = f * before + i * j
    squashed = _tanh(_clip(unclipped, limit))
    dunclipped = tl.where(live & (tl.abs(unclipped) <= limit), dafter + dout * o * (1 - squashed * squashed), 0.0)
    di = _first_gate(dgates, at, width)
    tl.store(di, dunclipped * j * i * (1 - i), mask)
    tl.store(di + width, dunclipped * i * (1 - j * j), mask)
    tl.store(di + 2 * width, dunclipped * before * f * (1 - f), mask)
    tl.store(di + 3 * width, dout * squashed * o * (1 - o), mask)
    tl.store(dc + at, dunclipped * f, mask & live)


@triton.jit(do_not_specialize=["time"])
def output_forward(projected: T, h: T, next_h: T, lengths: T, time: T, width: T, limit: T) -> None:
    at, mask, live = _place(lengths, time, width)
    tl.store(next_h + at, tl.where(live, _clip(tl.load(projected + at, mask), limit), tl.load(h + at, mask)), mask)


@triton.jit(do_not_specialize=["time"])
def output_backward(projected: T, dout: T, dh: T, dprojected: T, lengths: T, time: T, width: T, limit: T) -> None:
    """`dh` holds what later steps add to this output's gradient. It is left with what a stopped row passes on."""
    at, mask, live = _place(lengths, time, width)
    total = tl.load(dh + at, mask, 0.0) + tl.load(dout + at, mask, 0.0)
    passes = live & (tl.abs(tl.load(projected + at, mask, 0.0)) <= limit)
    tl.store(dprojected + at, tl.where(passes, total, 0.0), mask)
    tl.store(dh + at, tl.where(live, 0.0, total), mask)


def lstm(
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
    limits = [math.inf if clip is None else float(clip) for clip in (cell_clip, proj_clip)]
    results: tuple[Tensor, Tensor, Tensor] = _Lstm.apply(
        limits, lengths.long().contiguous(), recurrent_weight, projection_weight, gates_x, h0, c0
    )
    return results


def _launch(kernel: Any, like: Tensor, limit: float, **arguments: Any) -> None:
    """Over a state [batch, width] of the shape of `like`."""
    rows, width = like.shape
    launching.launch(kernel, (rows, triton.cdiv(width, _BLOCK.value)), width=width, limit=limit, **arguments)


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, limits: list[float], lengths: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        *weights, gates_x, h0, c0 = tensors
        recurrent, projection = (weight.float().T for weight in weights)
        cell_limit, output_limit = limits
        gates, h, c = lstm_states(gates_x, h0, c0)
        unprojected, projected = torch.empty_like(c[1:]), torch.empty_like(h[1:])
        for time in range(len(gates)):
            step = {"lengths": lengths, "time": time}
            gates[time].addmm_(h[time], recurrent)
            cells = {"c": c[time], "next_c": c[time + 1], "unprojected": unprojected[time]}
            _launch(cell_forward, c0, cell_limit, gates=gates[time], **cells, **step)
            torch.mm(unprojected[time], projection, out=projected[time])
            _launch(output_forward, h0, output_limit, projected=projected[time], h=h[time], next_h=h[time + 1], **step)
        ctx.limits = limits
        ctx.save_for_backward(lengths, *weights, gates, h, c, unprojected, projected)
        return tuple(x.to(gates_x.dtype, copy=True) for x in (h[1:], h[-1], c[-1]))

    @staticmethod
    def backward(ctx: Any, dout: Tensor, *dlast: Tensor) -> tuple[Tensor | None, ...]:
        lengths, *weights, gates, h, c, unprojected, projected = ctx.saved_tensors
        recurrent, projection = (weight.float() for weight in weights)
        cell_limit, output_limit = ctx.limits
        dout, (dh, dc) = dout.contiguous(), map(fp32_copy, dlast)
        dgates, dprojected = torch.empty_like(gates), torch.empty_like(projected)
        for time in reversed(range(len(gates))):
            step = {"lengths": lengths, "time": time}
            outputs = {"projected": projected[time], "dout": dout[time], "dprojected": dprojected[time]}
            _launch(output_backward, dh, output_limit, dh=dh, **outputs, **step)
            cells = {"c": c[time], "dc": dc, "dunprojected": dprojected[time] @ projection}
            _launch(cell_backward, dc, cell_limit, gates=gates[time], dgates=dgates[time], **cells, **step)
            dh.addmm_(dgates[time], recurrent)
        drecurrent = dgates.flatten(0, 1).T @ h[:-1].flatten(0, 1)
        dprojection = dprojected.flatten(0, 1).T @ unprojected.flatten(0, 1)
        return None, None, drecurrent, dprojection, dgates, dh, dc
