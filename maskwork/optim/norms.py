"""Norms of large tensors: in one launch on a GPU, and without the error of a long fp32 sum on a CPU."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from maskwork.model_parallel.param_spec import Unit


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """The Euclidean norm of each, in fp32."""
    if tensors and tensors[0].is_cuda:
        return list(torch._foreach_norm(tensors, 2, dtype=torch.float32))
    return [torch.linalg.vector_norm(with_the_same_norm(tensor), dtype=torch.float32) for tensor in tensors]


def condensed(tensors: list[Tensor]) -> Tensor:
    """A short vector with the norm of all their elements together."""
    if tensors[0].is_cuda:
        return torch.stack(norms(tensors))
    return torch.cat([with_the_same_norm(tensor).flatten().float() for tensor in tensors])


def with_the_same_norm(tensor: Tensor, row: int = 256) -> Tensor:
    """A much shorter vector with the same norm: the norms of short rows."""
    if tensor.numel() < 16 * row:
        return tensor
    flat = tensor.reshape(-1)
    whole_rows = len(flat) // row * row
    by_row = torch.linalg.vector_norm(flat[:whole_rows].view(-1, row), dim=1, dtype=torch.float32)
    return by_row if whole_rows == len(flat) else torch.cat((by_row, flat[whole_rows:].float()))


def norms_by_unit(parts: Mapping[Unit, Tensor], units: Iterable[Unit], like: Tensor) -> list[Tensor]:
    """The norm of the part of each of these units, or zero where there is none."""
    found, zero = dict(zip(parts, norms(list(parts.values())), strict=True)), like.new_zeros(())
    return [found.get(unit, zero) for unit in units]
