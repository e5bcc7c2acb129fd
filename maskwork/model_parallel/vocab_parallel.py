"""The layers that are sharded by token id: the embedding, and the output layer with its loss.

The vocabulary-parallel cross-entropy itself is `ops.linear_cross_entropy`.
"""

from typing import Any

from torch import Tensor, nn

from maskwork import ops
from maskwork.config import ModelConfig
from maskwork.model_parallel.param_store import ParamStore
from maskwork.model_parallel.tensor_parallel import TensorParallel

TOKEN_EMBEDDING = "embedding.tokens"
"""The stored name of the input embedding."""


class VocabParallelEmbedding(nn.Module):
    """An embedding of which each tensor rank holds a range of the rows."""

    def __init__(self, params: ParamStore, config: ModelConfig, std: float) -> None:
        super().__init__()
        self.weight = params.by_token(TOKEN_EMBEDDING, config.vocab_size, config.width, std=std)
        self.base: nn.Parameter | None = None
        """Another network's table, to which this one is added. It gets no gradient from here."""

    def forward(self, ids: Tensor, tp: TensorParallel) -> Tensor:
        """The vectors of all tokens on every rank, [tokens, width]."""
        ids = ids.flatten()
        if tp.size == 1:
            return self._rows(ids)
        # A rank gives zeros for the ids that it does not hold, and the group sums.
        local_ids = ids - tp.rank * len(self.weight)
        held_ids = local_ids.clamp(0, len(self.weight) - 1)
        vectors = self._rows(held_ids).masked_fill((held_ids != local_ids)[:, None], 0)
        return tp.without_sp().reduce_from_tp_region(vectors)

    def _rows(self, ids: Tensor) -> Tensor:
        vectors = ops.embedding(self.weight, ids)
        return vectors if self.base is None else vectors + ops.embedding(self.base.detach(), ids)


class VocabParallelOutput(nn.Module):
    """The output layer, of which each tensor rank computes a range of the logits. Every rank is given all tokens.

    Under its default name the weight is tied to the input embedding.
    """

    def __init__(
        self, params: ParamStore, config: ModelConfig, std: float, name: str = TOKEN_EMBEDDING, bias: bool = False
    ) -> None:
        super().__init__()
        self.vocab_size = config.vocab_size
        self.weight = params.by_token(name, self.vocab_size, config.width, std=std)
        self.bias = params.by_token("head.bias", self.vocab_size) if bias else None

    def logits(self, x: Tensor, tp: TensorParallel) -> Tensor:
        """The logits of the whole vocabulary, [tokens, vocabulary]."""
        return tp.gather_channels(ops.linear(x, self.weight, self.bias))[:, : self.vocab_size]

    def cross_entropy(
        self, x: Tensor, labels: Tensor, loss_weights: Tensor, tp: TensorParallel, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the losses, and each token's cross-entropy. The logits are never gathered."""
        x = tp.without_sp().copy_to_tp_region(x, len(x))
        vocab = self._shard(tp)
        return ops.linear_cross_entropy(x, self.weight, self.bias, labels, loss_weights, vocab=vocab, **options)

    def distillation(
        self, x: Tensor, labels: Tensor, weights: Tensor, tp: TensorParallel, teacher: ops.TeacherLogits, **options: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """`cross_entropy` with the divergence from a teacher added; and last each token's divergence."""
        x, vocab = tp.without_sp().copy_to_tp_region(x, len(x)), self._shard(tp)
        return ops.linear_distillation(x, self.weight, self.bias, labels, weights, teacher, vocab=vocab, **options)

    def sample(self, x: Tensor, key: Tensor, ids: Tensor, tp: TensorParallel) -> Tensor:
        """A token from each row's softmax. It depends on the key and the row's dropout id, and not on the layout."""
        return ops.linear_sample(x, self.weight, self.bias, key, ids, vocab=self._shard(tp))

    def _shard(self, tp: TensorParallel) -> ops.VocabShard:
        return ops.VocabShard(tp.rank * len(self.weight), self.vocab_size, tp.group)


class TeacherOutput(nn.Module):
    """A teacher's output layer as a part of its student's head, with which ZeRO-3 then gathers it."""

    def __init__(self, output: VocabParallelOutput, known_ids: int) -> None:
        super().__init__()
        self.output, self.size, self.temperature = output, min(known_ids, output.vocab_size), 1.0

    def logits(self, x: Tensor, loss_weights: Tensor) -> ops.TeacherLogits:
        return ops.TeacherLogits(x, self.output.weight, self.output.bias, self.size, self.temperature, loss_weights)
