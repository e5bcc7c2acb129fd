"""A bias's gradient without a pass of its own.

That gradient is the sum of the product's gradient over the tokens. The kernel that writes the product's gradient can
take the sum on its way, but belongs to the next op. So the two ops leave each other notes, on the tensors of which
they pass views. Without a note, the sum is taken as usual.
"""

import torch
from torch import Tensor


def ask_for(product: Tensor) -> Tensor:
    """Notes that this product's gradient will be summed over the tokens. Returns the product."""
    vars(_base(product))["column_sums_wanted"] = True
    return product


def are_wanted(x: Tensor) -> bool:
    return "column_sums_wanted" in vars(_base(x))


def leave(grad: Tensor, partial: Tensor) -> None:
    """Notes that the rows of `partial`, in fp32, add up to the column sums of all that `grad` is a view of."""
    vars(_base(grad))["column_sums"] = partial, grad._version


def of(grad: Tensor) -> Tensor:
    """`grad.sum(0)` in fp32, for a matrix."""
    base = _base(grad)
    partial, version = vars(base).pop("column_sums", (None, None))
    whole = grad.is_contiguous() and grad.numel() == base.numel()
    if partial is not None and whole and version == grad._version and partial.shape[1] == grad.shape[1]:
        grad = partial
    return grad.sum(0, dtype=torch.float32)


def _base(x: Tensor) -> Tensor:
    return x if x._base is None else x._base
