"""The output layer fused with cross-entropy over a sharded vocabulary, a chunk of rows at a time.

A row's target puts `label_mass` on its label and `smoothing_mass` on each smoothed id. So its loss needs only three
numbers from each shard: the log-sum-exp of the logits, the label's logit, and the sum of the smoothed ids' logits.
"""

import math
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.ops import column_sums
from maskwork.ops.main_grad import add_to_main_grads, main_grads
from maskwork.ops.matmul import Matmul
from maskwork.ops.vocab_shard import VocabShard

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**28}
"""A GPU's chunks are larger, since each one reads and writes the whole gradient of the table."""


class LossSettings(NamedTuple):
    """The settings of the loss, as the kernels take them."""

    first_id: int
    columns: int
    """How many of this shard's logits stand for ids. The rest are padding."""
    unsmoothed: int
    """The id that smoothing spares, or -1."""
    label_mass: float
    smoothing_mass: float
    z_loss: float


class Chunk(NamedTuple):
    """Some rows' contiguous logits [n, V], their global int64 labels [n], and their statistics, fp32 [n, 3]."""

    logits: Tensor
    labels: Tensor
    statistics: Tensor


class CrossEntropyKernels(Protocol):
    """The two passes over a chunk's logits that a back end brings."""

    def statistics(self, chunk: Chunk, settings: LossSettings) -> None:
        """Writes this shard's three numbers for each row. A label of another shard has a logit of zero."""

    def gradient(self, chunk: Chunk, settings: LossSettings, loss_weights: Tensor) -> None:
        """Sets the logits to `loss_weights * ((1 + 2 * z_loss * lse) * softmax - target)`, and padding to 0."""


class VocabParallelCrossEntropy:
    """The op `linear_cross_entropy`, on a back end's kernels."""

    def __init__(self, kernels: CrossEntropyKernels, matmul: Matmul, logits_per_chunk: int) -> None:
        self.kernels, self.matmul, self.logits_per_chunk = kernels, matmul, logits_per_chunk

    def linear_cross_entropy(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        loss_weights: Tensor,
        *,
        vocab: VocabShard | None = None,
        label_smoothing: float = 0.0,
        unsmoothed: int | None = None,
        z_loss: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the rows' losses, and each row's plain cross-entropy. See the reference's definition."""
        call = LossCall(self, len(weight), labels, loss_weights, vocab, label_smoothing, unsmoothed, z_loss)
        return call.apply(x, weight, bias)


def by_shard(values: Tensor, group: "dist.ProcessGroup | None") -> Tensor:
    """Each shard's values, stacked. After this one all-gather, every rank merges the same numbers in the same order."""
    assert group is not None
    stacked = values.new_empty(group.size(), *values.shape)
    dist.all_gather(list(stacked), values, group=group)
    return stacked


class LossCall:
    """One call of the loss, with all that its backward pass needs besides x and the parameters."""

    sums_columns = True
    """Whether the kernel that writes the logits' gradient may also sum it, for the bias."""
    learning: bool

    def __init__(
        self,
        op: VocabParallelCrossEntropy,
        table_rows: int,
        labels: Tensor,
        loss_weights: Tensor,
        vocab: VocabShard | None = None,
        label_smoothing: float = 0.0,
        unsmoothed: int | None = None,
        z_loss: float = 0.0,
    ) -> None:
        vocab = vocab or VocabShard(0, table_rows, None)
        columns, self.target_entropy = vocab.real_rows(table_rows), 0.0
        if unsmoothed is None:
            mass = label_smoothing / vocab.size
            settings = LossSettings(vocab.start, columns, -1, 1.0 - label_smoothing, mass, float(z_loss))
        else:
            # UniLM's smoothing goes to all ids but two: the label and `unsmoothed`.
            # The label is to end with exactly 1 - smoothing, but the kernels smooth it like any other id.
            mass, kept = label_smoothing / (vocab.size - 2), 1 - label_smoothing
            settings = LossSettings(vocab.start, columns, unsmoothed, kept - mass, mass, float(z_loss))
            if label_smoothing:  # Its loss is the KL divergence: the cross-entropy less the target's own entropy.
                self.target_entropy = -kept * math.log(kept) - label_smoothing * math.log(mass)
        self.kernels, self.matmul, self.settings, self.group = op.kernels, op.matmul, settings, vocab.group
        self.labels, loss_weights = labels.long().contiguous(), loss_weights.float()
        self.ignored = labels < 0
        self.loss_weights = loss_weights.masked_fill(self.ignored, 0)
        self.statistics = loss_weights.new_empty(len(labels), 3)
        self.shards = 1 if vocab.group is None else vocab.group.size()
        # Chunks of nearly equal size, from figures that every shard shares.
        count = max(1, min(len(labels), math.ceil(len(labels) * vocab.size / (self.shards * op.logits_per_chunk))))
        self.chunks = [slice(len(labels) * i // count, len(labels) * (i + 1) // count) for i in range(count)]

    def apply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """`losses`, for autograd."""
        self.learning = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias))
        loss, entropies = _Loss.apply(x, weight, bias, self)
        return loss - self.target_entropy * self.loss_weights.sum() if self.target_entropy else loss, entropies

    def chunk(self, rows: slice, x: Tensor, weight: Tensor, bias: Tensor | None) -> Chunk:
        """The logits of these rows, with their statistics over the whole vocabulary."""
        chunk = Chunk(self.matmul.output(x[rows], weight, bias), self.labels[rows], self.statistics[rows])
        if bias is not None and self.sums_columns:
            column_sums.ask_for(chunk.logits)
        self.kernels.statistics(chunk, self.settings)
        if self.shards > 1:
            # The label's logit and the smoothed sum add up over the shards. The log-sum-exps merge by another.
            parts = by_shard(chunk.statistics, self.group)
            torch.sum(parts, 0, out=chunk.statistics)
            chunk.statistics[:, 0] = parts[:, :, 0].logsumexp(0)
        return chunk

    def gradient(self, chunk: Chunk, rows: slice, scale: Tensor | None) -> None:
        """Overwrites the latest chunk's logits with their gradient."""
        weights = self.loss_weights[rows]
        self.kernels.gradient(chunk, self.settings, weights if scale is None else weights * scale)

    def gradients(self, x: Tensor, weight: Tensor, bias: Tensor | None, scale: Tensor | None = None) -> list[Any]:
        """The gradients of x, weight and bias, a chunk at a time."""
        grad_x = torch.zeros_like(x, memory_format=torch.contiguous_format)
        grad_weight = weight.new_zeros(weight.shape, dtype=torch.float32)
        grad_bias = None if bias is None else bias.new_zeros(bias.shape, dtype=torch.float32)
        for rows in self.chunks:
            chunk = self.chunk(rows, x, weight, bias)
            self.gradient(chunk, rows, scale)
            self.matmul.input_gradient(chunk.logits, weight, grad_x[rows])
            self.matmul.weight_gradient(chunk.logits, x[rows], grad_weight)
            if grad_bias is not None:
                grad_bias += column_sums.of(chunk.logits)
            del chunk  # Frees these logits before the next are made.
        return [grad_x, grad_weight, grad_bias]

    def losses(self) -> tuple[Tensor, Tensor]:
        """The weighted sum of the rows' losses, and their plain cross-entropies."""
        lse, label_logit, smoothed_sum = self.statistics.unbind(1)
        losses = entropies = (lse - label_logit).masked_fill_(self.ignored, 0)
        if self.settings.smoothing_mass:
            losses = lse - self.settings.label_mass * label_logit - self.settings.smoothing_mass * smoothed_sum
        if self.settings.z_loss:
            losses = losses.addcmul(lse, lse, value=self.settings.z_loss)
        return (self.loss_weights * losses).sum(), entropies


class _Loss(torch.autograd.Function):
    """Avoids making the logits twice.

    A single chunk is kept for the backward pass. Of several, the gradients are taken while each is at hand, and
    backward only scales them. Not so in fp16, whose gradients underflow without the loss scale.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: LossCall) -> tuple[Tensor, Tensor]:
        ctx.call, ctx.kept, ctx.grads = call, None, None
        ctx.main_grads = main_grads(weight, bias)
        ctx.save_for_backward(x, weight, bias)
        if len(call.chunks) == 1:
            ctx.kept = call.chunk(slice(None), x, weight, bias)
        elif call.learning and x.dtype != torch.float16:
            ctx.grads = call.gradients(x, weight, bias)
        else:
            for rows in call.chunks:
                call.chunk(rows, x, weight, bias)
        loss, entropies = call.losses()
        ctx.mark_non_differentiable(entropies)
        ctx.set_materialize_grads(False)
        return loss, entropies

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: None) -> tuple[Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        # What forward left is overwritten here, so a second backward pass starts afresh.
        call, kept, grads = ctx.call, ctx.kept, ctx.grads
        ctx.kept = ctx.grads = None
        if kept:
            call.gradient(kept, slice(None), scale)
            grad_bias = None if bias is None else column_sums.of(kept.logits)
            grad_x, grad_weight = call.matmul.input_gradient(kept.logits, weight), None
            if weight.requires_grad:
                grad_weight = call.matmul.weight_backward(weight, kept.logits, x, ctx.main_grads[0])
        elif grads:
            grad_x, grad_weight, grad_bias = (None if grad is None else grad.mul_(scale) for grad in grads)
        else:
            grad_x, grad_weight, grad_bias = call.gradients(x, weight, bias, scale)
        return grad_x, *add_to_main_grads(ctx.main_grads, [grad_weight, grad_bias]), None
