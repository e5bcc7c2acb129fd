"""Linear layers and embedding tables."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x [..., in] @ weight [out, in].T + bias`."""
    return F.linear(x, weight, bias)


def linears(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    on_input_grad: Callable[[Tensor], None] | None = None,
) -> tuple[Tensor, ...]:
    """Several linear layers on one input.

    A back end may call `on_input_grad` with the input's gradient before it computes those of the weights.
    """
    return tuple(F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    """`table[ids]`, for a vector of ids."""
    return F.embedding(ids, table)
