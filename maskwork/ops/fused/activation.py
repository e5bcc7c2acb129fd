"""Bias, activation, gate and dropout in one pass, for any back end that brings a forward and a backward kernel."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from maskwork.ops.main_grad import VectorGradients
from maskwork.ops.randomness import Dropout
from maskwork.ops.reference.activation import check_activation
from maskwork.ops.slices import side_by_side


class ActivationInputs(NamedTuple):
    """The arguments of `reference.activation`."""

    x: Tensor
    bias: Tensor | None
    gate: Tensor | None
    kind: str
    drop: Dropout | None


class ActivationKernels(Protocol):
    """What a back end brings. Inputs may have any strides."""

    def activation_forward(self, inputs: ActivationInputs, out: Tensor) -> None: ...

    def activation_backward(
        self,
        inputs: ActivationInputs,
        grad_out: Tensor,
        grad_x: Tensor,
        grad_gate: Tensor | None,
        bias: VectorGradients,
    ) -> Tensor | None:
        """Writes the gradients of x and of the gate. It deposits the bias's, and returns what is left."""


class FusedActivation:
    """The op `activation`, on a back end's kernels."""

    def __init__(self, kernels: ActivationKernels) -> None:
        self.kernels = kernels

    def activation(
        self, x: Tensor, bias: Tensor | None, kind: str, *, gate: Tensor | None = None, drop: Dropout | None = None
    ) -> Tensor:
        check_activation(kind)
        out: Tensor = _Activation.apply(x, bias, gate, kind, drop, self.kernels)
        return out


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, gate: Tensor | None, *settings: Any) -> Tensor:
        ctx.kind, ctx.drop, ctx.kernels = settings
        ctx.bias = VectorGradients.of(bias)
        ctx.save_for_backward(x, bias, gate)
        out = x.new_empty(x.shape)
        ctx.kernels.activation_forward(ActivationInputs(x, bias, gate, ctx.kind, ctx.drop), out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, bias, gate = ctx.saved_tensors
        grad_gate: Tensor | None
        if gate is not None and side_by_side((x, gate), 1) is not None:
            # They come from one product, which then takes both gradients without a copy.
            grad_x, grad_gate = x.new_empty(len(x), 2 * x.shape[1]).chunk(2, 1)
        else:
            grad_x, grad_gate = x.new_empty(x.shape), None if gate is None else x.new_empty(x.shape)
        inputs = ActivationInputs(x, bias, gate, ctx.kind, ctx.drop)
        grad_bias = ctx.kernels.activation_backward(inputs, grad, grad_x, grad_gate, ctx.bias)
        return grad_x, grad_bias, grad_gate, None, None, None
