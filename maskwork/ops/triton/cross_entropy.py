"""The two passes over a chunk of logits: the kernels and their launches. Rows of logits are `stride` apart."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from maskwork.ops import column_sums
from maskwork.ops.fused.cross_entropy import Chunk, LossSettings
from maskwork.ops.triton import launching
from maskwork.ops.triton.rows import BLOCK_COLUMNS, load_fp32

# These differ by chunk, by shard or by setting. Only the stride decides how logits are loaded.
_UNSPECIALISED = ["labels", "statistics", "loss_weights", "first_id", "columns", "unsmoothed", "rows"]
_ROWS_PER_SUM = 32


@triton.jit(do_not_specialize=_UNSPECIALISED)
def cross_entropy_statistics(
    logits: T, labels: T, statistics: T, stride: T, first_id: T, columns: T, unsmoothed: T, BLOCK: tl.constexpr
) -> None:
    """An online softmax of one row, with a running maximum `m_i` and sum `l_i` for each lane."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    m_i = tl.full((BLOCK,), -1e30, tl.float32)
    l_i = tl.zeros((BLOCK,), tl.float32)
    smoothed = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        logit = load_fp32(logits, column, column < stride)
        smoothed += tl.where((column < columns) & (first_id + column != unsmoothed), logit, 0.0)
        logit = tl.where(column < columns, logit, float("-inf"))
        m_new = tl.maximum(m_i, logit)
        l_i = l_i * tl.exp(m_i - m_new) + tl.exp(logit - m_new)
        m_i = m_new
    row_max = tl.max(m_i)
    label = tl.load(labels + row) - first_id
    tl.store(statistics + 3 * row, row_max + tl.log(tl.sum(l_i * tl.exp(m_i - row_max))))
    tl.store(statistics + 3 * row + 1, load_fp32(logits, label, (label >= 0) & (label < columns)))
    tl.store(statistics + 3 * row + 2, tl.sum(smoothed))


@triton.jit(do_not_specialize=_UNSPECIALISED)
def cross_entropy_gradient(
    logits: T, labels: T, statistics: T, loss_weights: T, sums: T, rows: T, stride: T,
    first_id: T, columns: T, unsmoothed: T, label_mass: T, smoothing_mass: T, z_loss: T,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes ROWS rows. Their sum, for the bias, goes to its row of `sums`."""
    program = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for nth in range(1 if ROWS == 1 else tl.minimum(rows - tl.program_id(0) * ROWS, ROWS)):
        row = program * ROWS + nth
        lse = tl.load(statistics + 3 * row)
        softmax = tl.exp(load_fp32(logits + row * stride, column, column < stride) - lse)
        target = tl.where(first_id + column == tl.load(labels + row), label_mass, 0.0)
        target += tl.where(first_id + column == unsmoothed, 0.0, smoothing_mass)
        grad = tl.where(column < columns, tl.load(loss_weights + row) * ((1 + 2 * z_loss * lse) * softmax - target), 0)
        tl.store(logits + row * stride + column, grad, column < stride)
        total += grad
    if sums is not None:
        tl.store(sums + program * stride + column, total, column < stride)


@dataclass(frozen=True)
class TritonCrossEntropy:
    """The `CrossEntropyKernels` of this back end."""

    plain: bool = False
    """Leave the bias's gradient to a pass of its own."""

    def statistics(self, chunk: Chunk, settings: LossSettings) -> None:
        rows, stride = chunk.logits.shape
        ids = {"first_id": settings.first_id, "columns": settings.columns, "unsmoothed": settings.unsmoothed}
        arguments = chunk._asdict() | ids
        launching.launch(cross_entropy_statistics, (rows,), stride=stride, BLOCK=BLOCK_COLUMNS, **arguments)

    def gradient(self, chunk: Chunk, settings: LossSettings, loss_weights: Tensor) -> None:
        rows, stride = chunk.logits.shape
        arguments = chunk._asdict() | settings._asdict() | {"loss_weights": loss_weights.contiguous()}
        sums, together = None, 1
        if column_sums.are_wanted(chunk.logits) and not self.plain:
            together = _ROWS_PER_SUM
            sums = chunk.statistics.new_empty(-(-rows // together), stride)
            column_sums.leave(chunk.logits, sums)
        launching.launch(
            cross_entropy_gradient, (-(-rows // together), triton.cdiv(stride, BLOCK_COLUMNS)),
            sums=sums, rows=rows, stride=stride, ROWS=together, BLOCK=BLOCK_COLUMNS, **arguments,
        )  # fmt: skip
