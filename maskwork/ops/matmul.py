"""The three matrix products of a linear layer, and the layer built from them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def sums_in_place(weight: Tensor) -> bool:
    """Whether to add straight to the gradient that an earlier micro-batch has left.

    On a processor, a separate sum costs as much as a small micro-batch's product. In 16 bits DeepSpeed may move
    the gradient elsewhere at any time.
    """
    return weight.is_cpu and weight.dtype == torch.float32 and weight.is_leaf and weight.grad is not None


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

    def weight_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        return grad.T @ x

    def accumulate_weight_gradient(self, total: Tensor, grad: Tensor, x: Tensor, *, first: bool) -> None:
        """Add `grad.T @ x` to `total`, which may be of a wider type. The first call overwrites it."""
        if total.dtype == grad.dtype:
            total.addmm_(grad.T, x, beta=0 if first else 1)
        elif first:
            total.copy_(self.weight_gradient(grad, x))
        else:
            total += self.weight_gradient(grad, x)

    def gradient_for(self, weight: Tensor, grad: Tensor, x: Tensor) -> Tensor | None:
        """What autograd is to add to a weight's gradient: nothing, after a sum in place. It still runs the hooks."""
        if not sums_in_place(weight) or weight.grad is None:
            return self.weight_gradient(grad, x)
        self.accumulate_weight_gradient(weight.grad, grad, x, first=False)
        return None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x [..., in] @ weight [out, in].T + bias`."""
        return self.linears(x, [weight], [bias])[0]

    def linears(self, x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        """Several layers on one input, whose gradient is summed in place."""
        outputs: tuple[Tensor, ...] = _Linears.apply(self, x, *weights, *biases)
        return outputs


class _Linears(torch.autograd.Function):
    """Unlike torch's, saves the weights themselves and not views, which would keep ZeRO-3 from freeing them."""

    @staticmethod
    def forward(ctx: Any, products: Matmul, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        ctx.products = products
        ctx.save_for_backward(x, *weights)
        return tuple(products.output(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        _, for_x, *needed = ctx.needs_input_grad
        to_x, to_weights, to_biases = None, [], []
        for index, (grad, weight) in enumerate(zip(map(as_rows, grads), weights, strict=True)):
            to_x = ctx.products.input_gradient(grad, weight, to_x) if for_x else None
            to_weights.append(ctx.products.gradient_for(weight, grad, as_rows(x)) if needed[index] else None)
            to_biases.append(grad.sum(0) if needed[len(weights) + index] else None)
        return None, to_x if to_x is None or x.dim() == 2 else to_x.view(x.shape), *to_weights, *to_biases
