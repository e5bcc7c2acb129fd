"""The calls into the kernels that work a row at a time."""

import torch
from torch import Tensor

from maskwork.ops.cpu.library import Arguments, Library, in_type_of, result_like, storage_type
from maskwork.ops.matmul import Matmul
from maskwork.ops.randomness import Dropout
from maskwork.ops.rowwise import ACTIVATIONS, MaybeTensor
from maskwork.ops.vocab_parallel_cross_entropy import VocabParallelCrossEntropy


def _cast(result: MaybeTensor, x: Tensor) -> MaybeTensor:
    return None if result is None else in_type_of(result, x)


class CpuRows:
    def __init__(self, library: Library) -> None:
        self.library = library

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
        held = Arguments()
        total = None if bias is None and residual is None and drop is None else result_like(x)
        normed = None if weight is None else result_like(x)
        moments = None if weight is None else x.new_empty(x.shape[0], 2, dtype=torch.float32)
        adding = (*map(held.values, (x, bias, residual)), held.dropout(drop))
        norming = (held.values(weight), held.values(norm_bias), float(eps), rms)
        self.library("add_norm_forward", *x.shape, *adding, *norming, held.values(total), held.values(normed), moments)
        return _cast(total, x), _cast(normed, x), moments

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
        held = Arguments()
        grad = grad_total if grad_normed is None else grad_normed
        assert grad is not None
        grad_x = result_like(grad)
        separate = None if drop is None or grad_normed is None else result_like(grad)
        sums = grad.new_empty(3, grad.shape[1], dtype=torch.float32)
        inputs = (*map(held.values, (grad_total, grad_normed, total)), moments, held.values(weight))
        outputs = (held.values(grad_x), held.values(separate), sums)
        self.library("add_norm_backward", *grad.shape, *inputs, held.dropout(drop), rms, *outputs)
        bias, grad_weight, norm_bias = sums.unbind()
        if grad_normed is None:
            return grad_x, bias, grad, None, None
        return grad_x, bias, grad_x if separate is None else separate, grad_weight, norm_bias

    def activation_forward(
        self, x: Tensor, bias: MaybeTensor, kind: str, gate: MaybeTensor, drop: Dropout | None
    ) -> Tensor:
        held, out = Arguments(), result_like(x)
        inputs = (held.values(x), held.values(bias), ACTIVATIONS.index(kind), held.values(gate))
        self.library("activation_forward", *x.shape, *inputs, held.dropout(drop), held.values(out))
        return in_type_of(out, x)

    def activation_backward(
        self, grad: Tensor, x: Tensor, bias: MaybeTensor, kind: str, gate: MaybeTensor, drop: Dropout | None
    ) -> tuple[Tensor, MaybeTensor, MaybeTensor]:
        held = Arguments()
        grad_x = result_like(x)
        grad_gate = None if gate is None else result_like(x)
        grad_bias = None if bias is None else x.new_empty(x.shape[1], dtype=torch.float32)
        inputs = (*map(held.values, (grad, x, bias)), ACTIVATIONS.index(kind), held.values(gate))
        outputs = (held.values(grad_x), held.values(grad_gate), grad_bias)
        self.library("activation_backward", *x.shape, *inputs, held.dropout(drop), *outputs)
        return grad_x, grad_bias, grad_gate


class CpuLoss(VocabParallelCrossEntropy):
    def __init__(self, library: Library, products: Matmul) -> None:
        super().__init__(products)
        self.library = library

    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        held = Arguments()
        out = logits.new_empty(3, len(logits), dtype=torch.float32)
        self.library("loss_statistics", *logits.shape, held.values(logits), labels.long().contiguous(), out)
        return out

    def gradient(self, logits: Tensor, labels: Tensor, factors: Tensor) -> Tensor:
        held, out = Arguments(), logits.to(storage_type(logits))
        self.library("loss_gradient", *logits.shape, held.values(out), labels.long().contiguous(), factors)
        return out.to(logits.dtype)
