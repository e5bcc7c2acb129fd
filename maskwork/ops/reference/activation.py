"""The activation of a feed-forward layer, on [N, C]."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from maskwork.ops.randomness import Dropout
from maskwork.ops.reference.norm import dropout
from maskwork.ops.reference.precision import add_bias

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def check_activation(kind: str) -> None:
    if kind not in ACTIVATIONS:
        raise ValueError(f"Unknown activation '{kind}'. Choose from: {', '.join(ACTIVATIONS)}.")


def activation(
    x: Tensor, bias: Tensor | None, kind: str, *, gate: Tensor | None = None, drop: Dropout | None = None
) -> Tensor:
    """`dropout(ACTIVATIONS[kind](x + bias) * gate)`."""
    check_activation(kind)
    active = ACTIVATIONS[kind](add_bias(x, bias))
    return dropout(active if gate is None else active * gate, drop).to(x.dtype)
