"""The output layer and its loss, with all the logits and the whole target written out."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from maskwork.ops.reference.precision import widen
from maskwork.ops.vocab_shard import VocabShard


def linear_cross_entropy(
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
    """The weighted sum of the rows' losses, and each row's plain cross-entropy (without gradient).

    x is [N, C], weight [V_local, C]; labels are global ids, negative where a row is ignored. A row's
    loss is its cross-entropy with torch's label smoothing, plus `z_loss * logsumexp(logits) ** 2`.
    With an `unsmoothed` id, which is never a label, the smoothing is UniLM's: it spares that id and the label,
    and the loss is the KL divergence. With a sharded vocabulary, the gradient of x is this rank's part of the sum.
    """
    vocab = vocab or VocabShard(0, len(weight), None)
    ids = torch.arange(vocab.start, vocab.start + len(weight), device=x.device)
    real, is_label = ids < vocab.size, ids == labels[:, None]
    logits = widen(F.linear(x, weight, bias))
    masked = torch.where(real, logits, -torch.inf)
    row_max = over_shards(masked.detach().amax(1), vocab, dist.ReduceOp.MAX)
    lse = row_max + over_shards((masked - row_max[:, None]).exp().sum(1), vocab).log()
    one_hot = is_label.to(logits.dtype)
    if unsmoothed is None:
        target = torch.where(real, (1 - label_smoothing) * one_hot + label_smoothing / vocab.size, 0)
        expected = target * logits
    else:
        others = torch.where(real & (ids != unsmoothed), (1 - one_hot) * label_smoothing / (vocab.size - 2), 0)
        target = (1 - label_smoothing) * one_hot + others
        expected = target * logits - torch.xlogy(target, target)
    losses = lse - over_shards(expected.sum(1), vocab) + z_loss * lse.square()
    entropies = lse - over_shards((one_hot * logits).sum(1), vocab)
    return torch.where(labels >= 0, loss_weights * losses, 0).sum(), torch.where(labels >= 0, entropies.detach(), 0)


def over_shards(x: Tensor, vocab: VocabShard, op: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Tensor:
    """The reduction of x over the shards. Its gradient reaches this rank's x alone, as every rank has the loss."""
    if vocab.group is None:
        return x
    total = x.detach().clone()
    dist.all_reduce(total, op, vocab.group)
    return total + (x - x.detach()) if x.requires_grad else total
