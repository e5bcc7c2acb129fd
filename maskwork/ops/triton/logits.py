"""The kernels of distillation and of sampling, and their launches. Rows of logits are `stride` apart."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from maskwork.ops.fused.distillation import DivergenceChunk
from maskwork.ops.randomness import Dropout
from maskwork.ops.triton import launching
from maskwork.ops.triton.hashing import halves, row_words, tabulate_columns
from maskwork.ops.triton.rows import BLOCK_COLUMNS, load_fp32

# These differ by chunk or by shard. Only the stride decides how logits are loaded.
_UNSPECIALISED = ["statistics", "loss_weights", "columns", "teacher_columns", "first_id", "ids", "key", "out"]


@triton.jit
def _softmax_step(m_i: T, logit: T, real: T) -> tuple[T, T, T]:
    """One block of an online softmax: each lane's new maximum, the factor for its sums so far, and its new share."""
    logit = tl.where(real, logit, float("-inf"))
    m_new = tl.maximum(m_i, logit)
    return m_new, tl.exp(m_i - m_new), tl.exp(logit - m_new)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def divergence_statistics(
    student: T, teacher: T, statistics: T, stride: T, columns: T, teacher_columns: T, coldness: T, BLOCK: tl.constexpr
) -> None:
    """Both models' online softmax of one row, with a running maximum `m` and sum `l` for each lane."""
    row = tl.program_id(0).to(tl.int64)
    m_s, m_t = tl.full((BLOCK,), -1e30, tl.float32), tl.full((BLOCK,), -1e30, tl.float32)
    l_s, l_t = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    differences = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        s = load_fp32(student + row * stride, column, column < stride) * coldness
        t = load_fp32(teacher + row * stride, column, column < stride) * coldness
        m_s, alpha, share = _softmax_step(m_s, s, column < columns)
        l_s = l_s * alpha + share
        m_t, alpha, share = _softmax_step(m_t, t, column < teacher_columns)
        l_t = l_t * alpha + share
        differences = differences * alpha + share * (t - s)
    max_s, max_t = tl.max(m_s), tl.max(m_t)
    sum_t = tl.sum(l_t * tl.exp(m_t - max_t))
    tl.store(statistics + 3 * row, max_s + tl.log(tl.sum(l_s * tl.exp(m_s - max_s))))
    tl.store(statistics + 3 * row + 1, max_t + tl.log(sum_t))
    tl.store(statistics + 3 * row + 2, tl.sum(differences * tl.exp(m_t - max_t)) / tl.maximum(sum_t, 1e-30))


@triton.jit(do_not_specialize=_UNSPECIALISED)
def divergence_gradient(
    student: T, teacher: T, statistics: T, loss_weights: T, stride: T, columns: T, teacher_columns: T, coldness: T,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    lse_s, lse_t = tl.load(statistics + 3 * row), tl.load(statistics + 3 * row + 1)
    q = tl.exp(load_fp32(student + row * stride, column, column < stride) * coldness - lse_s)
    p = tl.exp(load_fp32(teacher + row * stride, column, column < stride) * coldness - lse_t)
    grad = tl.where(column < columns, q, 0.0) - tl.where(column < teacher_columns, p, 0.0)
    tl.store(teacher + row * stride + column, tl.load(loss_weights + row) * grad, column < stride)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def noisy_maxima(
    logits: T, words: T, ids: T, key: T, out: T, stride: T, columns: T, first_id: T, BLOCK: tl.constexpr
) -> None:
    """One row, with the best score and its column for each lane. `words` has the hash of each global id."""
    row = tl.program_id(0).to(tl.int64)
    multiplier, addend = halves(row_words(tl.load(key), tl.load(ids + row), 0))
    best = tl.full((BLOCK,), float("-inf"), tl.float32)
    chosen = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, columns, BLOCK):
        column = start + tl.arange(0, BLOCK)
        word = tl.load(words + first_id + column, column < columns, 0)
        bits = (multiplier.to(tl.uint32) * word.to(tl.uint32) + addend.to(tl.uint32)).to(tl.int32, bitcast=True)
        uniform = ((bits >> 9).to(tl.float32) + 4194304.5) / 8388608
        score = load_fp32(logits + row * stride, column, column < stride) - tl.log(-tl.log(uniform))
        wins = (column < columns) & (score > best)
        best, chosen = tl.where(wins, score, best), tl.where(wins, column, chosen)
    row_best = tl.max(best)
    tl.store(out + 2 * row, row_best)
    tl.store(out + 2 * row + 1, (first_id + tl.min(tl.where(best == row_best, chosen, stride))).to(tl.float32))


class TritonLogits:
    """The `DivergenceKernels` of this back end, and its `NoisyMaxima`."""

    def statistics(self, chunk: DivergenceChunk) -> None:
        rows, stride = chunk.student.shape
        launching.launch(divergence_statistics, (rows,), stride=stride, BLOCK=BLOCK_COLUMNS, **chunk._asdict())

    def gradient(self, chunk: DivergenceChunk, loss_weights: Tensor) -> None:
        rows, stride = chunk.student.shape
        launching.launch(
            divergence_gradient, (rows, triton.cdiv(stride, BLOCK_COLUMNS)),
            loss_weights=loss_weights.contiguous(), stride=stride, BLOCK=BLOCK_COLUMNS, **chunk._asdict(),
        )  # fmt: skip

    def noisy_maxima(self, logits: Tensor, columns: int, noise: Dropout, out: Tensor) -> None:
        (rows, stride), blocks = logits.shape, triton.cdiv(noise.offset + columns, BLOCK_COLUMNS)
        words = logits.new_empty(blocks * BLOCK_COLUMNS, dtype=torch.int32)
        launching.launch(tabulate_columns, (blocks,), table=words, drop_key=noise.key, block=BLOCK_COLUMNS)
        launching.launch(
            noisy_maxima, (rows,), logits=logits, words=words, ids=noise.ids.contiguous(), key=noise.key, out=out,
            stride=stride, columns=columns, first_id=noise.offset, BLOCK=BLOCK_COLUMNS,
        )  # fmt: skip
