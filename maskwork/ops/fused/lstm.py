"""The fp32 buffers on which a fast LSTM works in place."""

import torch
from torch import Tensor


def fp32_copy(x: Tensor) -> Tensor:
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def lstm_states(gates_x: Tensor, h0: Tensor, c0: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gates [T, B, 4C] with the input's share; and room for h and c, [T + 1, B, ...], with the first filled in."""
    gates = fp32_copy(gates_x)
    h, c = (gates.new_empty(len(gates) + 1, *first.shape) for first in (h0, c0))
    h[0], c[0] = h0, c0
    return gates, h, c
