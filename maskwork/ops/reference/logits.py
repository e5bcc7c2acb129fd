"""The other uses of an output layer, distillation and sampling, with all the logits written out."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from maskwork.ops.randomness import gumbel_noise
from maskwork.ops.reference.cross_entropy import linear_cross_entropy, over_shards
from maskwork.ops.reference.precision import widen
from maskwork.ops.vocab_shard import TeacherLogits, VocabShard


def linear_distillation(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    loss_weights: Tensor,
    teacher: TeacherLogits,
    *,
    vocab: VocabShard | None = None,
    label_smoothing: float = 0.0,
    unsmoothed: int | None = None,
    z_loss: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """`linear_cross_entropy` plus the weighted divergences from a teacher; and last each row's own, without gradient.

    A row's divergence is T² KL(p || q), for the teacher's and the student's softmax at the temperature T.
    """
    vocab = vocab or VocabShard(0, len(weight), None)
    total, entropies = linear_cross_entropy(
        x, weight, bias, labels, loss_weights,
        vocab=vocab, label_smoothing=label_smoothing, unsmoothed=unsmoothed, z_loss=z_loss,
    )  # fmt: skip
    ids, temperature = torch.arange(vocab.start, vocab.start + len(weight), device=x.device), teacher.temperature
    s = widen(F.linear(x, weight, bias)) / temperature
    t = widen(F.linear(teacher.x, teacher.weight, teacher.bias)).detach() / temperature
    lse_s, lse_t = _log_sum_exp(s, ids < vocab.size, vocab), _log_sum_exp(t, ids < teacher.size, vocab)
    p = torch.where(ids < teacher.size, (t - lse_t[:, None]).exp(), 0)
    kl = over_shards((p * (t - s)).sum(1), vocab) - lse_t + lse_s
    divergences = torch.where(labels >= 0, temperature**2 * kl, 0)
    return total + (teacher.loss_weights * divergences).sum(), entropies, divergences.detach()


def linear_sample(
    x: Tensor, weight: Tensor, bias: Tensor | None, key: Tensor, ids: Tensor, *, vocab: VocabShard | None = None
) -> Tensor:
    """For each row, a global token id drawn from the softmax of its logits: the argmax of logit + `gumbel_noise`.

    `key` and `ids` are as in `Dropout`. Of equal tokens the lowest wins.
    """
    vocab = vocab or VocabShard(0, len(weight), None)
    tokens = torch.arange(vocab.start, vocab.start + len(weight), device=x.device)
    scores = widen(F.linear(x, weight, bias)).detach() + gumbel_noise(key, ids, tokens)
    best, column = torch.where(tokens < vocab.size, scores.nan_to_num(), -torch.inf).max(1)
    wins = best == over_shards(best, vocab, dist.ReduceOp.MAX)
    return over_shards(torch.where(wins, tokens[column], vocab.size), vocab, dist.ReduceOp.MIN)


def _log_sum_exp(logits: Tensor, real: Tensor, vocab: VocabShard) -> Tensor:
    masked = torch.where(real, logits, -torch.inf)
    row_max = over_shards(masked.detach().amax(1), vocab, dist.ReduceOp.MAX)
    return row_max + over_shards((masked - row_max[:, None]).exp().sum(1), vocab).log()
