"""Sums and scalings along the rows and the columns of many matrices that lie in one flat vector.

Adafactor is made of these two. The statistics of all rows and columns are in one vector too.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_BAND = 1 << 20
"""About the most elements that are squared at once."""


class Block(NamedTuple):
    """A contiguous matrix in the flat vector, and the indices of its first row and column among the statistics."""

    offset: int
    rows: int
    columns: int
    first_row: int
    first_column: int


class RowColumnStatistics:
    """Both operations in plain torch, a block at a time. A back end may offer a faster subclass."""

    def __init__(self, blocks: Sequence[Block], device: torch.device) -> None:
        self._blocks = blocks

    def add_squares(self, flat: Tensor, sums: Tensor) -> None:
        """Add the square of each element to its row's sum, and to its column's."""
        for matrix, of_rows, of_columns in self._bands(flat, sums):
            squares = matrix.square()
            of_rows.add_(squares.sum(1))
            of_columns.add_(squares.sum(0))

    def scale(self, flat: Tensor, factors: Tensor) -> None:
        """Multiply each element by its row's factor, and then by its column's."""
        for matrix, of_rows, of_columns in self._bands(flat, factors):
            matrix.mul_(of_rows[:, None]).mul_(of_columns)

    def _bands(self, flat: Tensor, statistics: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for offset, rows, columns, first_row, first_column in self._blocks:
            matrix, height = flat.narrow(0, offset, rows * columns).view(rows, columns), max(1, _BAND // columns)
            of_rows, of_columns = statistics.narrow(0, first_row, rows), statistics.narrow(0, first_column, columns)
            for first in range(0, rows, height):
                yield matrix[first : first + height], of_rows[first : first + height], of_columns


def find_problem(fast: type[RowColumnStatistics], device: torch.device) -> str | None:
    """How a back end's class differs from the plain one, on ragged blocks that share statistics; or None."""
    blocks = [Block(3, 1, 50, 0, 170), Block(53, 70, 140, 1, 80), Block(9900, 1, 300, 71, 220)]
    values = torch.randn(10800, generator=torch.Generator().manual_seed(0), device="cpu").to(device)

    def results(kind: type[RowColumnStatistics]) -> Tensor:
        statistics, flat, sums = kind(blocks, device), values[:10250].clone(), torch.ones(550, device=device)
        statistics.add_squares(flat, sums)
        statistics.scale(flat, values[10250:])
        return torch.cat((flat, sums))

    try:
        got, expected = results(fast), results(RowColumnStatistics)
    except Exception as error:  # a compiler or driver may raise anything
        return f"{type(error).__name__}: {error}"
    worst = float(((got - expected).abs() / expected.abs().clamp(min=1)).max())
    return None if worst <= 1e-4 else f"it is off by {worst:.2g}"
