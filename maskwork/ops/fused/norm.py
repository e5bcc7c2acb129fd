"""Bias, dropout, residual and norm in one pass, for any back end that brings a forward and a backward kernel."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from maskwork.ops.main_grad import VectorGradients
from maskwork.ops.randomness import Dropout


class NormForward(NamedTuple):
    """The tensors of the forward kernel. Activations are [N, C], and the last three are written."""

    x: Tensor
    bias: Tensor | None
    residual: Tensor | None
    weight: Tensor | None
    norm_bias: Tensor | None
    total: Tensor | None
    """`residual + dropout(x + bias)`; None when that would be x itself."""
    normed: Tensor | None
    """The norm of the total; None without a weight."""
    moments: Tensor | None
    """fp32 [N, 2]: each row's mean and inverse standard deviation."""


class NormBackward(NamedTuple):
    """The tensors of the backward kernel. At least one of the first two is given, and the last two are written."""

    grad_total: Tensor | None
    grad_normed: Tensor | None
    grad_twin: Tensor | None
    """A second gradient of the norm, to be added to the first: under post-norm, the next residual's."""
    total: Tensor | None
    moments: Tensor | None
    weight: Tensor | None
    grad_x: Tensor
    grad_residual: Tensor | None
    """None when it would equal `grad_x` or `grad_total`."""


class NormKernels(Protocol):
    """What a back end brings. Inputs may have any strides."""

    def add_norm_forward(self, tensors: NormForward, drop: Dropout | None, eps: float, rms: bool) -> None: ...

    def add_norm_backward(
        self, tensors: NormBackward, drop: Dropout | None, rms: bool, vectors: VectorGradients
    ) -> list[Tensor | None]:
        """Deposits the gradients of the bias, the weight and the norm's bias, and returns what is left."""


class FusedNorm:
    """The four ops of `reference/norm.py`, on a back end's kernels."""

    def __init__(self, kernels: NormKernels) -> None:
        self.kernels = kernels

    def dropout(self, x: Tensor, drop: Dropout | None) -> Tensor:
        return x if drop is None else self.dropout_add_norm(x, None, None, drop, None, None, 0.0, rms=False)[0]

    def dropout_add(self, x: Tensor, bias: Tensor | None, residual: Tensor, drop: Dropout | None) -> Tensor:
        return self.dropout_add_norm(x, bias, residual, drop, None, None, 0.0, rms=False)[0]

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, *, rms: bool) -> Tensor:
        return self.dropout_add_norm(x, None, None, None, weight, bias, eps, rms=rms)[1]

    def dropout_add_norm(
        self,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        drop: Dropout | None,
        weight: Tensor | None,
        norm_bias: Tensor | None,
        eps: float,
        *,
        rms: bool,
        post_norm: bool = False,
    ) -> tuple[Tensor, Tensor]:
        settings = (self.kernels, drop, float(eps), rms, post_norm)
        next_residual, normed = _AddNorm.apply(x, bias, residual, weight, norm_bias, *settings)
        return next_residual, normed


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, Tensor | None]:
        x, bias, residual, weight, norm_bias, kernels, drop, eps, rms, ctx.post_norm = arguments
        total = normed = moments = None
        if bias is not None or residual is not None or drop is not None:
            total = x.new_empty(x.shape)
        if weight is not None:
            normed = x.new_empty(x.shape)
            moments = x.new_empty(x.shape[0], 2, dtype=torch.float32)
            ctx.save_for_backward(x if total is None else total, moments, weight)
        tensors = NormForward(x, bias, residual, weight, norm_bias, total, normed, moments)
        kernels.add_norm_forward(tensors, drop, eps, rms)
        ctx.kernels, ctx.drop, ctx.rms = kernels, drop, rms
        ctx.vectors = VectorGradients.of(bias, weight, norm_bias)
        ctx.only_adds = bias is None and drop is None and weight is None
        ctx.set_materialize_grads(False)
        if ctx.post_norm and normed is not None:
            return normed.detach(), normed  # Autograd keeps the gradients of two tensors apart.
        # If the sum is x itself, it is still returned, so that its gradient joins the norm's in the one kernel.
        return x if total is None else total, normed

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor | None, grad_normed: Tensor | None) -> tuple[Tensor | None, ...]:
        grad_twin = None
        if ctx.post_norm:
            grad_normed, grad_twin = (grad_total, None) if grad_normed is None else (grad_normed, grad_total)
            grad_total = None
        grad = grad_total if grad_normed is None else grad_normed
        if grad is None:
            return (None,) * len(ctx.needs_input_grad)
        if ctx.only_adds:  # As at the end of a pre-norm block without biases or dropout. A kernel would only copy.
            return tuple(grad if needed else None for needed in ctx.needs_input_grad)
        total, moments, weight = ctx.saved_tensors or (None, None, None)
        grad_x = grad.new_empty(grad.shape)
        written = None
        if grad_normed is None:
            grad_residual = grad
        elif ctx.drop is None:
            grad_residual = grad_x
        else:
            grad_residual = written = grad.new_empty(grad.shape)
        tensors = NormBackward(grad_total, grad_normed, grad_twin, total, moments, weight, grad_x, written)
        # An unused norm gets zeros, not None: ranks must agree on which parameters have a gradient to reduce.
        grad_bias, grad_weight, grad_norm_bias = ctx.kernels.add_norm_backward(tensors, ctx.drop, ctx.rms, ctx.vectors)
        grads = (grad_x, grad_bias, grad_residual, grad_weight, grad_norm_bias, *[None] * 5)
        return tuple(grad if needed else None for grad, needed in zip(grads, ctx.needs_input_grad, strict=True))
