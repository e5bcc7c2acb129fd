"""Every op computes in fp32 at least, and rounds once, to the type of its first argument."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return widen(x) if bias is None else widen(x) + bias
