"""The contrastive loss of a global batch and its gradient, computed together by chunks of queries.

A query's loss is the cross-entropy of its document among all rows' documents and hard negatives, with scaled cosines as
the logits. A replica computes its own queries' logits, and never holds all of those at once.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from maskwork.config.methods.embedder import ContrastiveSettings

_LOGITS_AT_ONCE = 1 << 24
_SHORTEST = 1e-12
"""The least length that a vector is divided by."""


class Replicas(NamedTuple):
    """How a replica meets the others. By default there are none."""

    first_row: int = 0
    gather: Callable[[Tensor], Tensor] = lambda own: own
    sum: Callable[[Tensor], Tensor] = lambda own: own


_ALONE = Replicas()


@torch.no_grad()
def contrastive_loss(
    vectors: Tensor, hashes: Tensor, settings: ContrastiveSettings, replicas: Replicas = _ALONE
) -> tuple[Tensor, Tensor]:
    """The losses [rows, texts], which are zero but for queries; and the gradient of all replicas' summed losses.

    `vectors` are [rows, texts, width]: a row's query, its document and its hard negatives. `hashes` tell equal texts,
    and are negative where a row has no text.
    """
    (rows, texts, width), first = vectors.shape, replicas.first_row
    all_hashes, candidates = replicas.gather(hashes), replicas.gather(vectors[:, 1:]).flatten(0, 1)
    documents = (first + torch.arange(rows, device=vectors.device)[:, None]) * (texts - 1)
    losses, gradients = vectors.new_zeros(rows, texts), torch.zeros_like(vectors)
    to_candidates = torch.zeros_like(candidates)
    at_once = max(1, _LOGITS_AT_ONCE // len(candidates))
    for size in settings.sizes or (width,):
        (queries, query_lengths), (keys, key_lengths) = _unit(vectors[:, 0, :size]), _unit(candidates[:, :size])
        to_queries, to_keys = torch.empty_like(queries), torch.zeros_like(keys)
        for start in range(0, rows, at_once):
            chunk = slice(start, start + at_once)
            left_out = _left_out(hashes[chunk], all_hashes, settings.mask_duplicates).scatter_(1, documents[chunk], 0)
            logs = (settings.scale * queries[chunk] @ keys.T).masked_fill_(left_out, -torch.inf).log_softmax(1)
            wanted = logs.gather(1, documents[chunk])
            losses[chunk, :1] -= wanted
            to_logits = logs.exp_().scatter_(1, documents[chunk], wanted.expm1())
            to_queries[chunk] = to_logits @ keys
            to_keys.addmm_(to_logits.T, queries[chunk])
        gradients[:, 0, :size] += _before_unit(to_queries, queries, query_lengths)
        to_candidates[:, :size] += _before_unit(to_keys, keys, key_lengths)
    gradients[:, 1:] = replicas.sum(to_candidates).view(-1, texts - 1, width)[first : first + rows]
    return losses, gradients.mul_(settings.scale)


def _left_out(own: Tensor, hashes: Tensor, duplicates: bool) -> Tensor:
    """For each of these rows, the candidates that are not its negatives. A row without texts has none."""
    query, document, candidates = own[:, 0, None, None], own[:, 1, None, None], hashes[:, 1:]
    left_out = (candidates < 0) | (query < 0)
    if duplicates:
        left_out |= (candidates == document) | (candidates == query)
        left_out[:, :, :1] |= hashes[:, :1] == query
    return left_out.flatten(1)


def _unit(vectors: Tensor) -> tuple[Tensor, Tensor]:
    lengths = vectors.norm(dim=1, keepdim=True).clamp(min=_SHORTEST)
    return vectors / lengths, lengths


def _before_unit(gradients: Tensor, units: Tensor, lengths: Tensor) -> Tensor:
    """The backward pass of `_unit`."""
    return (gradients - units * (units * gradients).sum(1, keepdim=True)) / lengths
