"""`RowColumnStatistics` in one launch, however many blocks there are: each program looks its tile up in a table."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor
from triton.language import tensor as T

from maskwork.ops.row_column_statistics import Block, RowColumnStatistics
from maskwork.ops.triton import launching

_ROWS, _COLUMNS = 64, 128
_FIELDS = tl.constexpr(6)


class TritonRowColumnStatistics(RowColumnStatistics):
    def __init__(self, blocks: Sequence[Block], device: torch.device) -> None:
        tiles = np.concatenate([np.empty((0, _FIELDS.value), np.int64), *map(_tiles_of, blocks)])
        self._tiles = torch.from_numpy(tiles).to(device)

    def add_squares(self, flat: Tensor, sums: Tensor) -> None:
        self._launch(sum_squares, flat=flat, sums=sums)

    def scale(self, flat: Tensor, factors: Tensor) -> None:
        self._launch(scale_by_factors, flat=flat, factors=factors)

    def _launch(self, kernel: Any, **tensors: Tensor) -> None:
        grid = (len(self._tiles),)
        launching.launch(kernel, grid, tiles=self._tiles, ROWS=_ROWS, COLUMNS=_COLUMNS, num_warps=8, **tensors)


def _tiles_of(block: Block) -> NDArray[np.int64]:
    """A row for each tile: its offset, its rows' stride, the rows and columns from it on, and its first statistics."""
    row, column = (corner.ravel() for corner in np.mgrid[0 : block.rows : _ROWS, 0 : block.columns : _COLUMNS])
    offset, stride = block.offset + row * block.columns + column, np.full_like(row, block.columns)
    left, firsts = (block.rows - row, block.columns - column), (block.first_row + row, block.first_column + column)
    return np.stack((offset, stride, *left, *firsts), 1)


@triton.jit
def _own_tile(tiles: T, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Any:
    """This program's offsets; then the indices and mask of its rows' statistics, and of its columns'."""
    tile = tiles + tl.program_id(0) * _FIELDS
    m, n = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    offsets = tl.load(tile) + m[:, None] * tl.load(tile + 1) + n[None, :]
    return offsets, tl.load(tile + 4) + m, m < tl.load(tile + 2), tl.load(tile + 5) + n, n < tl.load(tile + 3)


@triton.jit
def sum_squares(flat: T, sums: T, tiles: T, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    offsets, rows, row_mask, columns, column_mask = _own_tile(tiles, ROWS, COLUMNS)
    x = tl.load(flat + offsets, row_mask[:, None] & column_mask[None, :], 0.0)
    tl.atomic_add(sums + rows, tl.sum(x * x, 1), row_mask, sem="relaxed")
    tl.atomic_add(sums + columns, tl.sum(x * x, 0), column_mask, sem="relaxed")


@triton.jit
def scale_by_factors(flat: T, factors: T, tiles: T, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    offsets, rows, row_mask, columns, column_mask = _own_tile(tiles, ROWS, COLUMNS)
    mask = row_mask[:, None] & column_mask[None, :]
    x = tl.load(flat + offsets, mask, 0.0) * tl.load(factors + rows, row_mask, 0.0)[:, None]
    tl.store(flat + offsets, x * tl.load(factors + columns, column_mask, 0.0)[None, :], mask)
