"""The three matrix products of a linear layer, and the ops `linear` and `linears` that are built from them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def as_rows(x: Tensor) -> Tensor:
    """[..., channels] as a matrix. Even a reshape that changes nothing shows in a small micro-batch's time."""
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


class Matmul:
    """The products by torch's own matmul. A back end with a faster one overrides them."""

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """`x [..., in] @ weight.T + bias`, as a tensor of its own, not a view."""
        out = x.new_empty(*x.shape[:-1], weight.shape[0])
        if bias is None:
            torch.mm(as_rows(x), weight.T, out=as_rows(out))
        else:
            torch.addmm(bias, as_rows(x), weight.T, out=as_rows(out))
        return out

    def input_gradient(self, grad: Tensor, weight: Tensor, total: Tensor | None = None) -> Tensor:
        """`grad @ weight`, added to `total` in place if there is one."""
        return grad @ weight if total is None else total.addmm_(grad, weight)

    def weight_gradient(self, grad: Tensor, x: Tensor, total: Tensor | None = None) -> Tensor:
        """`grad.T @ x`, added to `total` in place if there is one, which may be of a wider type."""
        if total is None:
            return grad.T @ x
        if total.dtype == grad.dtype:
            return total.addmm_(grad.T, x)
        return total.add_(grad.T @ x)

    def weight_backward(self, weight: Tensor, grad: Tensor, x: Tensor) -> Tensor | None:
        """The gradient that autograd is to add to a weight's; None if it has been added in place."""
        return self.weight_gradient(grad, x)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.linears(x, [weight], [bias])[0]

    def linears(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = _Linears.apply(self, x, *weights, *biases)
        return outputs


class _Linears(torch.autograd.Function):
    """Several linear layers on one input, whose gradient is summed in place.

    Unlike torch's, it saves the weights themselves and not views, which would keep ZeRO-3 from freeing them.
    """

    @staticmethod
    def forward(ctx: Any, matmul: Matmul, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        layers = len(parameters) // 2
        weights, biases = parameters[:layers], parameters[layers:]
        ctx.matmul = matmul
        ctx.save_for_backward(x, *weights)
        return tuple(matmul.output(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        _, x_needed, *needed = ctx.needs_input_grad
        grad_x, grad_weights, grad_biases = None, [], []
        for index, (grad, weight) in enumerate(zip(map(as_rows, grads), weights, strict=True)):
            if x_needed:
                grad_x = ctx.matmul.input_gradient(grad, weight, grad_x)
            grad_weights.append(ctx.matmul.weight_backward(weight, grad, as_rows(x)) if needed[index] else None)
            grad_biases.append(grad.sum(0) if needed[len(weights) + index] else None)
        if grad_x is not None and x.dim() != 2:
            grad_x = grad_x.view(x.shape)
        return None, grad_x, *grad_weights, *grad_biases
