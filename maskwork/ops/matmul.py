"""The three matrix products of a linear layer, and the ops `linear` and `linears` that are built from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from maskwork.ops import column_sums
from maskwork.ops.main_grad import add_to_main_grads, main_grads
from maskwork.ops.slices import joined, side_by_side


def as_rows(x: Tensor) -> Tensor:
    """[..., channels] as a matrix. Even a reshape that changes nothing shows in a small micro-batch's time."""
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


@dataclass(frozen=True)
class UnreadProduct:
    """Within it, the product with this weight is not computed. Recomputation wants only what that saves."""

    weight: Tensor

    def __enter__(self) -> None:
        vars(self.weight)["product_unread"] = True

    def __exit__(self, *error: object) -> None:
        del vars(self.weight)["product_unread"]


class Matmul:
    """The products by torch's own matmul. A back end with a faster one overrides them."""

    joins_layers = True
    """Whether layers on one input share a product, as q, k and v do. Their outputs are then slices of one tensor."""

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
        if total.is_cuda:
            return torch.addmm(total, grad.T, x, out_dtype=total.dtype, out=total)
        return total.add_(grad.T @ x)

    def keep(self, x: Tensor) -> tuple[Tensor, ...]:
        """What the backward pass needs of a layer's input."""
        return (x,)

    def kept_rows(self, kept: Sequence[Tensor], shape: torch.Size) -> Any:
        """From that, and the input's shape, the `x` of `weight_gradient`."""
        return as_rows(kept[0])

    def summed_grad(self, weight: Tensor) -> Tensor | None:
        """A gradient that an earlier micro-batch has left in `weight.grad`, if this back end adds to it in place."""
        return None

    def weight_backward(
        self, weight: Tensor, grad: Tensor, x: Tensor, main_grad: Tensor | None = None
    ) -> Tensor | None:
        """The gradient that autograd is to add to a weight's; None if it has been added in place."""
        total = self.summed_grad(weight) if main_grad is None else main_grad
        result = self.weight_gradient(grad, x, total)
        return result if total is None else None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.linears(x, [weight], [bias])[0]

    def linears(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        on_input_grad: Callable[[Tensor], None] | None = None,
    ) -> tuple[Tensor, ...]:
        outputs: tuple[Tensor, ...] = _Linears.apply(self, on_input_grad, x, *weights, *biases)
        return outputs


def _output(matmul: Matmul, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = matmul.output(x, weight, bias)
    return out if bias is None else column_sums.ask_for(out)


class _Linears(torch.autograd.Function):
    """Several linear layers on one input, in one product or in one each.

    Unlike torch's, it saves the weights themselves and not views, which would keep ZeRO-3 from freeing them.
    ZeRO-1 and 2 lay the weights out side by side, so that joining them copies nothing.
    """

    @staticmethod
    def forward(ctx: Any, matmul: Matmul, on_input_grad: Any, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        layers = len(parameters) // 2
        weights, biases = parameters[:layers], parameters[layers:]
        ctx.matmul, ctx.on_input_grad, ctx.main_grads = matmul, on_input_grad, main_grads(*parameters)
        ctx.joins = matmul.joins_layers and layers > 1 and len({bias is None for bias in biases}) == 1
        ctx.shape = x.shape
        ctx.save_for_backward(*weights, *matmul.keep(x))
        if hasattr(weights[0], "product_unread"):
            return tuple(x.new_empty(*x.shape[:-1], len(weight)) for weight in weights)
        if not ctx.joins:
            return tuple(_output(matmul, x, weight, bias) for weight, bias in zip(weights, biases, strict=True))
        out = _output(matmul, x, joined(weights, 0), None if biases[0] is None else joined(biases, 0))
        return tuple(out.split_with_sizes([weight.shape[0] for weight in weights], -1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved, matmul, layers = ctx.saved_tensors, ctx.matmul, len(grads)
        weights, rows = saved[:layers], matmul.kept_rows(saved[layers:], ctx.shape)
        _, _, x_needed, *needed = ctx.needs_input_grad
        by_product = list(zip(map(as_rows, grads), weights, strict=True))
        if ctx.joins:
            by_product = [(joined([grad for grad, _ in by_product], 1), joined(weights, 0))]

        grad_x = None
        if x_needed:
            for grad, weight in by_product:
                grad_x = matmul.input_gradient(grad, weight, grad_x)
            assert grad_x is not None
            grad_x = grad_x if len(ctx.shape) == 2 else grad_x.view(ctx.shape)
            if ctx.on_input_grad:
                ctx.on_input_grad(grad_x)

        grad_weights: Sequence[Tensor | None] = [None] * layers
        grad_biases: Sequence[Tensor | None] = [None] * layers
        totals = ctx.main_grads[:layers]
        if ctx.joins:
            (grad, _), sizes = by_product[0], [each.shape[-1] for each in grads]
            total = side_by_side(totals, 0) if all(each is not None for each in totals) else None
            if total is not None:
                matmul.weight_gradient(grad, rows, total)
            elif any(needed[:layers]):
                grad_weights = matmul.weight_gradient(grad, rows).split_with_sizes(sizes)
            if any(needed[layers:]):
                grad_biases = column_sums.of(grad).split_with_sizes(sizes)
        else:
            grad_weights = [
                matmul.weight_backward(weight, grad, rows, total) if wanted else None
                for (grad, weight), total, wanted in zip(by_product, totals, needed[:layers], strict=True)
            ]
            grad_biases = [
                column_sums.of(grad) if wanted else None
                for (grad, _), wanted in zip(by_product, needed[layers:], strict=True)
            ]
        return None, None, grad_x, *grad_weights, *add_to_main_grads(ctx.main_grads[layers:], grad_biases)
