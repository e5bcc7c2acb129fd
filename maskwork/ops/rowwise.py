"""Dropout, norms and activations for any back end that brings four kernels."""

from typing import Any, Protocol

import torch
from torch import Tensor

from maskwork.ops.randomness import Dropout

ACTIVATIONS = ("relu", "gelu", "gelu_tanh")

MaybeTensor = Tensor | None


def check_activation(kind: str) -> None:
    if kind not in ACTIVATIONS:
        raise ValueError(f"Unknown activation '{kind}'. Choose from: {', '.join(ACTIVATIONS)}.")


class RowKernels(Protocol):
    """Inputs are [N, C] with any strides. Gradients of parameters may come back in fp32."""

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
        """`total = residual + dropout(x + bias)`, its norm, and the rows' moments in any layout.

        The total is None when it would be x itself; the other two are None without a weight.
        """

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
        """The gradients of x, bias, residual, weight and norm bias.

        At least one incoming gradient is given. Without `grad_normed`, so are no `total`, `moments` and
        `weight`, and the last two results are None. Without dropout, x and residual may share a result.
        """

    def activation_forward(
        self, x: Tensor, bias: MaybeTensor, kind: str, gate: MaybeTensor, drop: Dropout | None
    ) -> Tensor: ...

    def activation_backward(
        self, grad: Tensor, x: Tensor, bias: MaybeTensor, kind: str, gate: MaybeTensor, drop: Dropout | None
    ) -> tuple[Tensor, MaybeTensor, MaybeTensor]:
        """The gradients of x, bias and gate."""


class RowwiseOps:
    """The five ops of `reference/rowwise.py`, on a back end's kernels."""

    def __init__(self, kernels: RowKernels) -> None:
        self.kernels = kernels

    def dropout(self, x: Tensor, drop: Dropout | None) -> Tensor:
        return x if drop is None else self._add_norm(x, None, None, drop, None, None, 0.0, False)[0]

    def dropout_add(self, x: Tensor, bias: MaybeTensor, residual: Tensor, drop: Dropout | None) -> Tensor:
        return self._add_norm(x, bias, residual, drop, None, None, 0.0, False)[0]

    def norm(self, x: Tensor, weight: Tensor, bias: MaybeTensor, eps: float, *, rms: bool) -> Tensor:
        return self._add_norm(x, None, None, None, weight, bias, eps, rms)[1]

    def dropout_add_norm(
        self,
        x: Tensor,
        bias: MaybeTensor,
        residual: Tensor,
        drop: Dropout | None,
        weight: Tensor,
        norm_bias: MaybeTensor,
        eps: float,
        *,
        rms: bool,
    ) -> tuple[Tensor, Tensor]:
        return self._add_norm(x, bias, residual, drop, weight, norm_bias, eps, rms)

    def activation(
        self, x: Tensor, bias: MaybeTensor, kind: str, *, gate: MaybeTensor = None, drop: Dropout | None = None
    ) -> Tensor:
        check_activation(kind)
        out: Tensor = _Activation.apply(self.kernels, x, bias, kind, gate, drop)
        return out

    def _add_norm(self, *arguments: object) -> tuple[Tensor, Tensor]:
        outputs: tuple[Tensor, Tensor] = _AddNorm.apply(self.kernels, *arguments)
        return outputs


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: RowKernels, *arguments: Any) -> tuple[MaybeTensor, MaybeTensor]:
        x, _, _, drop, weight, _, _, rms = arguments
        total, normed, moments = kernels.add_norm_forward(*arguments)
        ctx.kernels, ctx.drop, ctx.rms = kernels, drop, rms
        ctx.set_materialize_grads(False)
        if weight is not None:
            ctx.save_for_backward(x if total is None else total, moments, weight)
        return total, normed

    @staticmethod
    def backward(ctx: Any, grad_total: MaybeTensor, grad_normed: MaybeTensor) -> tuple[MaybeTensor, ...]:
        needed, saved = ctx.needs_input_grad, ctx.saved_tensors
        if grad_total is None and grad_normed is None:
            return (None,) * len(needed)
        norm_inputs = (None, None, None) if grad_normed is None else saved
        x, bias, residual, weight, norm_bias = ctx.kernels.add_norm_backward(
            grad_total, grad_normed, *norm_inputs, ctx.drop, ctx.rms, needed[2]
        )
        if saved and grad_normed is None:
            # Zeros, not None: ranks must agree on which parameters have a gradient to reduce.
            weight = torch.zeros_like(saved[2])
            norm_bias = torch.zeros_like(saved[2])
        gradients = (None, x, bias, residual, None, weight, norm_bias, None, None)
        return tuple(gradient if need else None for gradient, need in zip(gradients, needed, strict=True))


class _Activation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernels: RowKernels, *arguments: Any) -> Tensor:
        x, bias, ctx.kind, gate, ctx.drop = arguments
        ctx.kernels = kernels
        ctx.save_for_backward(x, bias, gate)
        return kernels.activation_forward(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[MaybeTensor, ...]:
        x, bias, gate = ctx.saved_tensors
        x, bias, gate = ctx.kernels.activation_backward(grad, x, bias, ctx.kind, gate, ctx.drop)
        return None, x, bias, None, gate, None
