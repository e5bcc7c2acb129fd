"""Adafactor (Shazeer and Stern, 2018), without momentum and with a given learning rate.

A matrix's second moment is kept as the means of its lines, that is of its rows and of its columns. Those are sums, so
no matrix is gathered: each rank adds up the squares that it holds, and one all-reduce joins them. The state is so
small that every rank keeps all of it.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.model_parallel.mesh import Mesh
from maskwork.model_parallel.param_spec import Box, ParamSpec
from maskwork.ops.backends import row_column_statistics
from maskwork.ops.row_column_statistics import Block
from maskwork.optim.flat_partition import FlatPartition, ParamFragment, Piece
from maskwork.optim.norms import norms_by_unit
from maskwork.optim.segments import Selection
from maskwork.optim.update_rule import Footprint, Setup, Update, UpdateRule

_EPS = 1e-30
_DECAY_POWER = -0.8


class _Stack(NamedTuple):
    """A tensor as matrices in its last two dimensions. A vector is one row, whose factored moment is its whole one."""

    matrices: int
    rows: int
    columns: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "_Stack":
        *leading, rows, columns = (1, *shape)
        return cls(math.prod(leading), rows, columns)


class Adafactor(UpdateRule):
    """Its vectors of lines hold the rows of all matrices, and then their columns."""

    state = ("exp_avg_sq_row", "exp_avg_sq_col")
    scales_by_rms = True

    def __init__(self, partition: FlatPartition, setup: Setup) -> None:
        self._partition, self._device, mesh = partition, setup.device, partition.mesh
        self._selection = Selection(partition, setup.specs)
        # Stages share one sum, which gives a tied tensor's copies the same statistics.
        names = list(partition.cuts if mesh.pipeline.size == 1 else setup.specs)
        stacks = [_Stack.of(setup.specs[name].shape) for name in names]
        sizes = [stack.matrices * stack.rows for stack in stacks] + [stack.matrices * stack.columns for stack in stacks]
        starts = list(accumulate(sizes, initial=0))
        self._first_row = dict(zip(names, starts, strict=False))
        self._first_column = dict(zip(names, starts[len(stacks) :], strict=False))

        device = partition.master.device
        self._moments = torch.zeros(starts[-1], device=device)
        views, saves = iter(self._moments.split(sizes)), mesh.rank == 0
        for kind in self.state:
            by_matrix = [next(views).view(stack.matrices, -1) for stack in stacks]
            partition.state[kind] = [
                Piece(name, Box.whole(values.shape), values, saves)
                for name, values in zip(names, by_matrix, strict=True)
            ]

        self._units = [unit for name in names for unit in setup.specs[name].units]
        counts, rows, columns = torch.tensor([_Stack.of(setup.specs[name].unit_shape) for name, _ in self._units]).T
        self._unit_sizes = (counts * rows * columns).float().to(device)
        lines_of_unit = torch.cat((counts * rows, counts * columns))
        self._unit_of_line = _repeated(torch.arange(len(counts)).repeat(2), lines_of_unit).to(device)
        self._missed_by_line: Tensor | None = None
        rows, columns = rows.repeat_interleave(counts), columns.repeat_interleave(counts)  # now by matrix
        # A side is all of a matrix's rows, or all of its columns. Both have the same mean, which is the matrix's.
        side_sizes = torch.cat((rows, columns))
        shorter_side = torch.arange(len(rows)) + len(rows) * (columns < rows)
        self._side_sizes, self._shorter_side_of_row = side_sizes.to(device), _repeated(shorter_side, rows).to(device)
        self._line_lengths = torch.cat((columns, rows)).float().repeat_interleave(side_sizes).to(device)

        lines = row_column_statistics(device)
        self._held = lines([block for each in partition.fragments for block in self._blocks(each)], device)
        owned = [block for each in partition.fragments if each.owned for block in self._blocks(each)]
        self._owned = lines(owned, device)

    def apply(self, update: Update) -> None:
        grad, moments = self._partition.grad, self._moments
        sums = torch.zeros_like(moments)
        self._owned.add_squares(grad, sums)
        moments.lerp_(self._sum_over_ranks(sums).div_(self._line_lengths).add_(_EPS), self._share_of_new(update))

        # A weight's second moment is its row's times its column's, over the mean of its matrix.
        means = torch.segment_reduce(moments, "mean", lengths=self._side_sizes, unsafe=True)
        factors, of_rows = moments.rsqrt(), means.sqrt_().index_select(0, self._shorter_side_of_row)
        factors[: len(of_rows)].mul_(of_rows)
        self._held.scale(grad, factors)

        # A direction with a root mean square above 1 is divided by it: its rows by the root, and its columns too.
        parts = norms_by_unit(self._partition.owned_parts(grad), self._units, grad)
        mean_squares = self._sum_over_ranks(torch.stack(parts).square_()).div_(self._unit_sizes)
        self._held.scale(grad, mean_squares.clamp_(min=1).pow_(-0.25).index_select(0, self._unit_of_line))
        self._selection.descend(update.rates)

    @classmethod
    def footprint(cls, held: Sequence[ParamSpec], everything: Sequence[ParamSpec], mesh: Mesh) -> Footprint:
        stacks = [_Stack.of(spec.shape) for spec in everything]
        lines = sum(stack.matrices * (stack.rows + stack.columns) for stack in stacks)
        return Footprint({}, replicated=4 * lines, workspace=4 * lines)  # The moments, and three tables by line.

    def _share_of_new(self, update: Update) -> Any:
        """How far the moments move to this step's squares: one number, or one for each line if tensors were frozen."""
        if not update.missed:
            return update.number**_DECAY_POWER
        if self._missed_by_line is None:
            missed = torch.tensor([float(update.missed.get(name, 0)) for name, _ in self._units])
            self._missed_by_line = missed.to(self._moments.device).index_select(0, self._unit_of_line)
        return (update.number - self._missed_by_line).pow_(_DECAY_POWER)

    def _sum_over_ranks(self, values: Tensor) -> Tensor:
        summed = values.to(self._device)
        dist.all_reduce(summed)
        return summed.to(values.device)

    def _blocks(self, fragment: ParamFragment) -> Iterator[Block]:
        spec, stack = fragment.spec, _Stack.of(fragment.spec.shape)
        for offset, box in fragment.boxes(self._partition.mesh):
            offset += fragment.span.start
            for matrix, part in _by_matrix(spec, box):
                row = self._first_row[spec.name] + matrix * stack.rows + part.row
                column = self._first_column[spec.name] + matrix * stack.columns + part.column
                yield Block(offset, part.rows, part.columns, row, column)
                offset += part.size


def _by_matrix(spec: ParamSpec, box: Box) -> Iterator[tuple[int, Box]]:
    """A box of a tensor as boxes of the matrices in its `_Stack`, in the order of its elements."""
    if len(spec.shape) <= 2:
        yield 0, box if len(spec.shape) == 2 else Box(0, 1, box.row, box.rows)
        return
    _, rows, columns = _Stack.of(spec.shape)
    for index in range(box.row, box.row + box.rows):
        at = index * math.prod(spec.shape[1:]) + box.column
        end = at + box.columns
        while at < end:
            matrix, within = divmod(at, rows * columns)
            length = min(end - at, rows * columns - within)
            yield from ((matrix, part) for _, part in Box(0, rows, 0, columns).cut(within, length))
            at += length


def _repeated(indices: Tensor, counts: Tensor) -> Tensor:
    return indices.int().repeat_interleave(counts)
