"""The output layer fused with cross-entropy: a chunk of rows at a time, over a sharded vocabulary."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from maskwork.ops.matmul import Matmul, sums_in_place


@dataclass(frozen=True)
class VocabShard:
    """This rank's rows of the output layer: ids from `start`. Those at or past `size` are padding."""

    start: int
    size: int
    group: "dist.ProcessGroup | None"


class VocabParallelCrossEntropy:
    """The loss in plain torch. A back end overrides the two passes over a chunk's logits.

    In both, `logits` is contiguous [n, V] with V > 0, and `labels` is int64 [n], counted from this shard's
    first id: a label outside [0, V) matches no column.
    """

    def __init__(self, products: Matmul, logits_per_chunk: int = 2**24) -> None:
        self.products = products
        self.logits_per_chunk = logits_per_chunk

    def statistics(self, logits: Tensor, labels: Tensor) -> Tensor:
        """fp32 [3, n]: each row's log-sum-exp, its label's logit (or 0), and the sum of its logits."""
        logits = logits.to(_wide(logits.dtype))
        column = labels.clamp(0, logits.shape[1] - 1)
        gold = torch.where(column == labels, logits.gather(1, column[:, None])[:, 0], 0)
        return torch.stack([logits.logsumexp(1), gold, logits.sum(1)])

    def gradient(self, logits: Tensor, labels: Tensor, factors: Tensor) -> Tensor:
        """`soft * exp(logits - lse) - hard * one_hot(labels) - flat`, which may overwrite `logits`.

        `factors` is contiguous fp32 [4, n]: lse, soft, hard, flat.
        """
        lse, soft, hard, flat = factors[:, :, None]
        column = labels.clamp(0, logits.shape[1] - 1)[:, None]
        grad: Tensor = (logits - lse).exp_().mul_(soft).sub_(flat)
        return grad.scatter_add_(1, column, -hard * (column == labels[:, None])).to(logits.dtype)

    def linear_cross_entropy(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        weights: Tensor,
        *,
        vocab: VocabShard | None = None,
        label_smoothing: float = 0.0,
        unsmoothed: int | None = None,
        z_loss: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the rows' losses, and each row's plain cross-entropy (without gradient).

        x is [N, C], weight [V_local, C]; labels are global ids, negative where a row is ignored. A row's
        loss is its cross-entropy with torch's label smoothing, plus `z_loss * logsumexp(logits) ** 2`.
        With an `unsmoothed` id, the smoothing is UniLM's: it spares that id and the label, and the loss
        is the KL divergence. With a sharded vocabulary, the gradient of x is this rank's part of the sum.
        """
        job = _Job(self, vocab or VocabShard(0, len(weight), None), label_smoothing, unsmoothed, z_loss)
        learning = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias))
        result: tuple[Tensor, Tensor] = _Loss.apply(job, learning, x, weight, bias, labels, weights)
        return result


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _Gradients:
    """The gradients of x, weight and bias, filled in chunk by chunk.

    With `factored` there is one chunk, and the logits' gradient stands in for the weight's until backward.
    """

    def __init__(
        self, products: Matmul, x: Tensor, weight: Tensor, bias: Tensor | None, ids: int, factored: bool
    ) -> None:
        self.products, self.factored = products, factored
        self.x = torch.zeros_like(x, memory_format=torch.contiguous_format)
        self.weight = weight.new_empty(0 if factored else weight.shape, dtype=_wide(weight.dtype))
        self.weight[ids if len(x) else 0 :] = 0
        self.bias = None if bias is None else torch.zeros_like(bias, dtype=_wide(bias.dtype))

    def add(self, rows: slice, grad: Tensor, x: Tensor, weight: Tensor) -> None:
        ids = len(weight)
        self.x[rows] = self.products.input_gradient(grad, weight)
        if self.factored:
            self.weight = grad
        else:
            self.products.accumulate_weight_gradient(self.weight[:ids], grad, x[rows], first=rows.start == 0)
        if self.bias is not None:
            self.bias[:ids] += grad.sum(0, dtype=self.bias.dtype)


@dataclass(frozen=True)
class _Job:
    passes: VocabParallelCrossEntropy
    vocab: VocabShard
    smoothing: float
    unsmoothed: int | None
    z_loss: float

    @property
    def flat(self) -> float:
        """The probability that smoothing gives to each id."""
        return self.smoothing / (self.vocab.size - (0 if self.unsmoothed is None else 2))

    @property
    def hard(self) -> float:
        """What the label has on top of that."""
        return 1 - self.smoothing - (0 if self.unsmoothed is None else self.flat)

    def run(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, weights: Tensor, *, learning: bool
    ) -> tuple[Tensor, Tensor, _Gradients | None]:
        ids = max(0, min(len(weight), self.vocab.size - self.vocab.start))
        chunks = self._chunks(len(x))
        factored = sums_in_place(weight) and len(chunks) == 1 and ids == len(weight)
        gradients = _Gradients(self.passes.products, x, weight, bias, ids, factored) if learning else None
        counted, labels = labels >= 0, labels - self.vocab.start
        weights = torch.where(counted, weights, 0)
        statistics = x.new_zeros(3, len(x), dtype=_wide(x.dtype))
        statistics[0] = -torch.inf
        spared = -1 if self.unsmoothed is None else self.unsmoothed - self.vocab.start
        for rows in chunks:
            if ids:
                logits = self.passes.products.output(x[rows], weight[:ids], bias if bias is None else bias[:ids])
                statistics[:, rows] = self.passes.statistics(logits, labels[rows])
                if 0 <= spared < ids:
                    statistics[2, rows] -= logits[:, spared]
            self._combine_shards(statistics[:, rows])
            if ids and gradients:
                factors = self._factors(statistics[0, rows], weights[rows])
                logits = self.passes.gradient(logits, labels[rows], factors)
                if 0 <= spared < ids:
                    logits[:, spared] += factors[3]
                gradients.add(rows, logits, x, weight[:ids])
            logits = x  # frees this chunk before the next one is made
        lse, gold, total = statistics
        losses = lse - gold
        if self.smoothing:
            losses = lse - self.hard * gold - self.flat * total
        if self.smoothing and self.unsmoothed is not None:
            losses += (1 - self.smoothing) * math.log(1 - self.smoothing) + self.smoothing * math.log(self.flat)
        if self.z_loss:
            losses = losses + self.z_loss * lse.square()
        return (weights * losses).sum(), torch.where(counted, lse - gold, 0), gradients

    def _chunks(self, rows: int) -> list[slice]:
        """Chunks of nearly equal size, from figures that every shard shares."""
        shards = 1 if self.vocab.group is None else self.vocab.group.size()
        count = min(rows, -(-rows * self.vocab.size // (shards * self.passes.logits_per_chunk)))
        return [slice(rows * i // count, rows * (i + 1) // count) for i in range(count)]

    def _combine_shards(self, statistics: Tensor) -> None:
        group = self.vocab.group
        if group is None or group.size() == 1:
            return
        # One collective; every rank then reduces the same numbers in the same order.
        shards = statistics.new_empty(group.size(), *statistics.shape)
        dist.all_gather(list(shards), statistics.contiguous(), group=group)
        statistics[0] = shards[:, 0].logsumexp(0)
        statistics[1:] = shards[:, 1:].sum(0)

    def _factors(self, lse: Tensor, weights: Tensor) -> Tensor:
        soft = weights * (1 + 2 * self.z_loss * lse)
        return torch.stack([lse, soft, weights * self.hard, weights * self.flat])


class _Loss(torch.autograd.Function):
    """Takes the gradients while each chunk's logits are at hand, which saves making them twice.

    fp16 is the exception: its gradients underflow without the loss scale, which only backward knows.
    """

    @staticmethod
    def forward(ctx: Any, job: _Job, learning: bool, *inputs: Any) -> tuple[Tensor, Tensor]:
        ctx.job = job
        ctx.deferred = inputs[0].dtype == torch.float16
        loss, entropies, gradients = job.run(*inputs, learning=learning and not ctx.deferred)
        factors = inputs[:2] if gradients and gradients.factored else ()
        ctx.save_for_backward(*((gradients.x, gradients.weight, gradients.bias, *factors) if gradients else inputs))
        ctx.mark_non_differentiable(entropies)
        return loss, entropies

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.deferred:
            *inputs, weights = ctx.saved_tensors
            gradients = ctx.job.run(*inputs, weights * grad, learning=True)[2]
            return None, None, gradients.x, gradients.weight, gradients.bias, None, None
        to_x, to_weight, to_bias, *factors = ctx.saved_tensors
        if factors:
            x, weight = factors
            to_weight = ctx.job.passes.products.gradient_for(weight, to_weight, x * grad)
        elif not (grad.is_cpu and grad == 1):  # It is large, and the factor usually one. Only the host looks for free.
            to_weight = to_weight * grad
        return None, None, to_x * grad, to_weight, None if to_bias is None else to_bias * grad, None, None
