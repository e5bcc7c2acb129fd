"""Activations [batch, length, heads, size] that are slices of one product, as q, k and v are."""

from torch import Tensor


def are_side_by_side(*parts: Tensor) -> bool:
    """Whether these activations are placed as consecutive slices of one product's channels are."""
    tokens, offset = parts[0].shape[:2], parts[0].storage_offset()
    for x in parts:
        if x.shape[:2] != tokens or x.storage_offset() != offset:
            return False
        offset += x.shape[2] * x.shape[3]
    return True


def room_side_by_side(*parts: Tensor) -> tuple[Tensor, ...]:
    """Empty tensors of these shapes that lie so. The product's backward pass takes such gradients without a copy."""
    rows, length, _, size = parts[0].shape
    heads = [x.shape[2] for x in parts]
    return tuple(parts[0].new_empty(rows, length, sum(heads), size).split_with_sizes(heads, 2))
