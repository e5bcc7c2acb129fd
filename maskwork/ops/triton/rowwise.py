"""The launches of the kernels that work a row at a time."""

from typing import Any

import torch
import triton
from torch import Tensor

from maskwork.ops.randomness import Dropout
from maskwork.ops.rowwise import ACTIVATIONS, MaybeTensor
from maskwork.ops.triton import launching
from maskwork.ops.triton import row_kernels as kernels
from maskwork.ops.vocab_parallel_cross_entropy import VocabParallelCrossEntropy

_PROGRAMS = 1024
_COLUMNS = 1024


def _run(
    kernel: Any, x: Tensor, drop: Dropout | None, columns: int, tensors: dict[str, MaybeTensor], **settings: Any
) -> None:
    grid = (min(len(x), _PROGRAMS), triton.cdiv(x.shape[1], columns))
    given = {name: launching.dense(tensor) for name, tensor in tensors.items()} | launching.dropout_arguments(drop, x)
    launching.launch(
        kernel,
        grid,
        rows=len(x),
        channels=x.shape[1],
        C=columns,
        num_warps=min(16, max(1, columns // 256)),
        **given,
        **settings,
    )


def _sums(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(min(len(x), _PROGRAMS), *shape, x.shape[1], dtype=torch.float32)


class TritonRows:
    def add_norm_forward(
        self,
        x: Tensor,
        bias: MaybeTensor,
        residual: MaybeTensor,
        drop: Dropout | None,
        weight: MaybeTensor,
        norm_bias: MaybeTensor,
        eps: float,
        rms: bool,
    ) -> tuple[MaybeTensor, MaybeTensor, MaybeTensor]:
        total = None if bias is None and residual is None and drop is None else x.new_empty(x.shape)
        normed, moments = (
            (None, None) if weight is None else (x.new_empty(x.shape), x.new_empty(len(x), 2, dtype=torch.float32))
        )
        tensors = {
            "x": x,
            "bias": bias,
            "residual": residual,
            "weight": weight,
            "norm_bias": norm_bias,
            "total": total,
            "normed": normed,
            "moments": moments,
        }
        _run(kernels.add_norm_forward, x, drop, triton.next_power_of_2(x.shape[1]), tensors, eps=float(eps), RMS=rms)
        return total, normed, moments

    def add_norm_backward(
        self,
        grad_total: MaybeTensor,
        grad_normed: MaybeTensor,
        total: MaybeTensor,
        moments: MaybeTensor,
        weight: MaybeTensor,
        drop: Dropout | None,
        rms: bool,
        has_bias: bool,
    ) -> tuple[Tensor, MaybeTensor, Tensor, MaybeTensor, MaybeTensor]:
        grad = grad_total if grad_normed is None else grad_normed
        assert grad is not None
        grad_x, sums = grad.new_empty(grad.shape), _sums(grad, 3)
        separate = None if drop is None or grad_normed is None else grad.new_empty(grad.shape)
        tensors = {
            "grad_total": grad_total,
            "grad_normed": grad_normed,
            "total": total,
            "moments": moments,
            "weight": weight,
        }
        outputs = {"grad_x": grad_x, "grad_residual": separate, "sums": sums}
        _run(kernels.add_norm_backward, grad, drop, triton.next_power_of_2(grad.shape[1]), tensors | outputs, RMS=rms)
        bias, grad_weight, norm_bias = sums.sum(0)
        if grad_normed is None:
            return grad_x, bias, grad, None, None
        return grad_x, bias, grad_x if separate is None else separate, grad_weight, norm_bias

    def activation_forward(
        self, x: Tensor, bias: MaybeTensor, kind: str, gate: MaybeTensor, drop: Dropout | None
    ) -> Tensor:
        out = x.new_empty(x.shape)
        tensors = {"x": x, "bias": bias, "gate": gate, "out": out, "upstream": None, "grad_gate": None, "sums": None}
        _run(kernels.activation, x, drop, _COLUMNS, tensors, KIND=ACTIVATIONS.index(kind))
        return out

    def activation_backward(
        self, grad: Tensor, x: Tensor, bias: MaybeTensor, kind: str, gate: MaybeTensor, drop: Dropout | None
    ) -> tuple[Tensor, MaybeTensor, MaybeTensor]:
        out = x.new_empty(x.shape)
        grad_gate = None if gate is None else x.new_empty(x.shape)
        sums = None if bias is None else _sums(x)
        tensors = {
            "x": x,
            "bias": bias,
            "gate": gate,
            "out": out,
            "upstream": grad,
            "grad_gate": grad_gate,
            "sums": sums,
        }
        _run(kernels.activation, x, drop, _COLUMNS, tensors, KIND=ACTIVATIONS.index(kind))
        return out, None if sums is None else sums.sum(0), grad_gate


class TritonLoss(VocabParallelCrossEntropy):
    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        rows, columns = logits.shape
        out = logits.new_empty(3, len(logits), dtype=torch.float32)
        launching.launch(
            kernels.loss_statistics,
            (rows,),
            logits=logits,
            labels=labels.contiguous(),
            out=out,
            rows=rows,
            columns=columns,
            C=_COLUMNS,
        )
        return out

    def gradient(self, logits: Tensor, labels: Tensor, factors: Tensor) -> Tensor:
        rows, columns = logits.shape
        grid = (rows, triton.cdiv(columns, _COLUMNS))
        launching.launch(
            kernels.loss_gradient,
            grid,
            logits=logits,
            labels=labels.contiguous(),
            factors=factors,
            rows=rows,
            columns=columns,
            C=_COLUMNS,
        )
        return logits
