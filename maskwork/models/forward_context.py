"""Everything that one forward pass depends on, besides the weights."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from maskwork import ops
from maskwork.batch import LOSS_TERMS, Batch
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.models.cache import KeyValueCache, RecurrentMemory

Result = TypeVar("Result")


@dataclass(frozen=True)
class ForwardContext:
    """The argument that every layer gets beside the hidden states: one micro-batch, and how to run it."""

    batch: Batch
    tp: TensorParallel = field(default_factory=TensorParallel)
    training: bool = False
    dropout: float = 0.0
    seed: int = 0
    step: int = 0
    loss_counts: Mapping[str, float] = field(default_factory=lambda: dict.fromkeys(LOSS_TERMS, 1))
    """How many losses each term has in the whole step, so that micro-batches and ranks simply add up."""
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    memory: RecurrentMemory | None = None
    cache: KeyValueCache | None = None
    inputs_embeds: Tensor | None = None
    """[rows, length, width], to stand in for the embeddings of the input's ids."""
    _cached: dict[Hashable, Any] = field(default_factory=dict)

    def drop(self, site: str, dropout_ids: Tensor, offset: int = 0) -> ops.Dropout | None:
        """The dropout at a named site, for an op. `offset` is this rank's first channel or head."""
        if not self.dropout:
            return None
        return ops.Dropout(self.dropout, ops.dropout_key(self.seed, self.step, site), dropout_ids, offset)

    def loss_weights(self, term: str) -> Tensor:
        """The share that each of a term's losses has in the step's loss."""
        return self.batch.weights[term] / max(1, self.loss_counts[term])

    def cached(self, derive: Callable[..., Result], *arguments: Hashable) -> Result:
        """`derive(self, *arguments)`, computed once for all layers. It must not depend on a parameter."""
        if (derive, arguments) not in self._cached:
            self._cached[derive, arguments] = derive(self, *arguments)
        result: Result = self._cached[derive, arguments]
        return result
