"""Tensors that are neighbouring slices of one buffer, and so can be treated as one without a copy."""

from collections.abc import Sequence

import torch
from torch import Tensor


def side_by_side(parts: Sequence[Tensor], dim: int) -> Tensor | None:
    """`torch.cat(parts, dim)` as a contiguous view, or None if the parts do not lie that way."""
    first = parts[0]
    if len(parts) == 1:
        return first
    strides, storage, offset = first.stride(), first.untyped_storage(), first.storage_offset()
    shape = list(first.shape)
    shape[dim] = 0
    for part in parts:
        if part.untyped_storage() is not storage or part.stride() != strides:
            return None
        if part.storage_offset() != offset + shape[dim] * strides[dim]:
            return None
        shape[dim] += part.shape[dim]
    whole = first.as_strided(shape, strides)
    return whole if whole.is_contiguous() else None


def joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat(parts, dim)`, which copies only if it must."""
    whole = side_by_side(parts, dim)
    return torch.cat(list(parts), dim) if whole is None else whole


def are_side_by_side(*parts: Tensor) -> bool:
    """Whether activations [batch, length, heads, size] lie as consecutive slices of one product's channels do."""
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
