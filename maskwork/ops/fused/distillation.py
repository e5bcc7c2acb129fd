"""The output layers of a student and a teacher, fused with their divergence, a chunk of rows at a time.

With s and t their logits over the temperature, and p the teacher's softmax, KL = Σ p (t - s) - lse(t) + lse(s). So a
row needs three numbers from each shard: both log-sum-exps, and the mean of t - s under the shard's own part of p.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from maskwork.ops.fused.cross_entropy import Chunk, LossCall, VocabParallelCrossEntropy, by_shard
from maskwork.ops.vocab_shard import TeacherLogits


class DivergenceChunk(NamedTuple):
    """Some rows' contiguous logits [n, V] of both models, and their statistics, fp32 [n, 3]."""

    student: Tensor
    teacher: Tensor
    statistics: Tensor
    columns: int
    """How many of the student's logits stand for ids."""
    teacher_columns: int
    coldness: float
    """One over the temperature."""


class DivergenceKernels(Protocol):
    """The two passes over a chunk's logits that a back end brings."""

    def statistics(self, chunk: DivergenceChunk) -> None:
        """Writes lse(s), lse(t) and the mean of t - s. Without columns, these are minus infinity and zero."""

    def gradient(self, chunk: DivergenceChunk, loss_weights: Tensor) -> None:
        """Sets the teacher's logits to `loss_weights * (q - p)`, with q the student's softmax, and padding to 0."""


class VocabParallelDistillation:
    """The op `linear_distillation`: a back end's cross-entropy, with the divergence added to each chunk."""

    def __init__(self, loss: VocabParallelCrossEntropy, kernels: DivergenceKernels) -> None:
        # Both models' chunks together take the memory of the cross-entropy's one.
        self.loss = VocabParallelCrossEntropy(loss.kernels, loss.matmul, loss.logits_per_chunk // 2)
        self.kernels = kernels

    def linear_distillation(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        loss_weights: Tensor,
        teacher: TeacherLogits,
        **options: Any,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """See the reference's definition."""
        call = _DistillationCall(self, teacher, len(weight), labels, loss_weights, **options)
        return *call.apply(x, weight, bias), call.divergences


class _DistillationCall(LossCall):
    sums_columns = False  # The cross-entropy's kernel writes only a part of the gradient.
    divergences: Tensor
    _both: DivergenceChunk | None = None
    """The latest chunk, until its gradient is taken."""

    def __init__(self, op: VocabParallelDistillation, teacher: TeacherLogits, *arguments: Any, **options: Any) -> None:
        super().__init__(op.loss, *arguments, **options)
        self.divergence, self.teacher = op.kernels, teacher
        self.teacher_weights = teacher.loss_weights.float().masked_fill(self.ignored, 0)
        self.teacher_statistics = torch.empty_like(self.statistics)

    def chunk(self, rows: slice, x: Tensor, weight: Tensor, bias: Tensor | None) -> Chunk:
        self._both, teacher, settings = None, self.teacher, self.settings
        chunk, statistics = super().chunk(rows, x, weight, bias), self.teacher_statistics[rows]
        logits = self.matmul.output(teacher.x[rows], teacher.weight, teacher.bias)
        known = max(0, min(settings.columns, teacher.size - settings.first_id))
        self._both = DivergenceChunk(chunk.logits, logits, statistics, settings.columns, known, 1 / teacher.temperature)
        self.divergence.statistics(self._both)
        if self.shards > 1:
            parts = by_shard(statistics, self.group)
            statistics[:, :2] = parts[:, :, :2].logsumexp(0)
            statistics[:, 2] = (parts[:, :, 1].softmax(0) * parts[:, :, 2]).sum(0)
        return chunk

    def gradient(self, chunk: Chunk, rows: slice, scale: Tensor | None) -> None:
        both, self._both = self._both, None
        assert both
        weights = self.teacher_weights[rows] * self.teacher.temperature
        self.divergence.gradient(both, weights if scale is None else weights * scale)
        super().gradient(chunk, rows, scale)
        chunk.logits.add_(both.teacher)

    def losses(self) -> tuple[Tensor, Tensor]:
        if len(self.chunks) > 1:  # No chunk is kept for the backward pass.
            self._both = None
        total, entropies = super().losses()
        lse_s, lse_t, mean = self.teacher_statistics.unbind(1)
        self.divergences = (lse_s - lse_t + mean).mul_(self.teacher.temperature**2).masked_fill_(self.ignored, 0)
        return total + (self.teacher_weights * self.divergences).sum(), entropies
