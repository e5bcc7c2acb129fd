"""The output layer fused with sampling from its softmax, a chunk of rows at a time.

Each shard finds its largest sum of a logit and its Gumbel noise, and the shards exchange those alone.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from maskwork.ops.fused.cross_entropy import by_shard
from maskwork.ops.matmul import Matmul
from maskwork.ops.randomness import Dropout
from maskwork.ops.vocab_shard import VocabShard

NoisyMaxima = Callable[[Tensor, int, Dropout, Tensor], None]
"""A back end's kernel. Given contiguous logits [n, V], how many of their columns stand for ids, and the hash of their
noise, it writes each row's best score and its global id to fp32 [n, 2]."""


class VocabParallelSampling:
    """The op `linear_sample`, on a back end's kernel."""

    def __init__(self, kernel: NoisyMaxima, matmul: Matmul, logits_per_chunk: int) -> None:
        self.kernel, self.matmul, self.logits_per_chunk = kernel, matmul, logits_per_chunk

    @torch.no_grad()
    def linear_sample(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        key: Tensor,
        ids: Tensor,
        *,
        vocab: VocabShard | None = None,
    ) -> Tensor:
        """See the reference's definition."""
        vocab = vocab or VocabShard(0, len(weight), None)
        columns, size = vocab.real_rows(len(weight)), max(1, self.logits_per_chunk // len(weight))
        best = x.new_empty(len(x), 2, dtype=torch.float32)  # No vocabulary has ids that fp32 would round.
        for first in range(0, len(x), size):
            rows = slice(first, first + size)
            noise = Dropout(0, key, ids[rows], vocab.start)
            self.kernel(self.matmul.output(x[rows], weight, bias), columns, noise, best[rows])
        if vocab.group is None:
            return best[:, 1].long()
        scores, tokens = by_shard(best, vocab.group).unbind(2)
        return tokens.gather(0, scores.argmax(0, keepdim=True))[0].long()
