"""Everything that one forward pass depends on, besides the weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from maskwork import ops
from maskwork.batch import Batch
from maskwork.model_parallel.context_parallel import ContextParallel
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.models.cache import KeyValueCache
from maskwork.models.losses import Loss, LossTerm
from maskwork.models.memory import RecurrentMemory
from maskwork.models.step_values import StepValues

if TYPE_CHECKING:
    from maskwork.models.layers.base import Layer, States
    from maskwork.models.layers.heads import Head

Result = TypeVar("Result")

MAIN = "model"
"""The name of the network that a run is for, and that is exported."""
TEACHER = "teacher"
"""The name of the network that a run distils from; and in `ForwardContext.given`, of its output layer's input."""
INPUT_IDS = "input_ids"
"""In `ForwardContext.given`: what the model reads in place of the batch's ids."""

Probe = Callable[["States", "ForwardContext"], None]
"""Is shown a layer's output, on the stage that has the layer."""
Readout = Callable[["Head", "States", "ForwardContext"], Tensor | Loss]
"""Runs in place of the head's loss. It may use the head's parameters, which ZeRO-3 has gathered for it."""


@dataclass(frozen=True)
class ForwardContext:
    """The argument that every layer gets beside the hidden states: one micro-batch, and how to run it."""

    batch: Batch
    tp: TensorParallel = field(default_factory=TensorParallel)
    training: bool = False
    dropout: float = 0.0
    values: StepValues = field(default_factory=StepValues)
    memory: RecurrentMemory | None = None
    cache: KeyValueCache | None = None
    inputs_embeds: Tensor | None = None
    """[rows, length, width], to stand in for the embeddings of the input's ids."""
    network: str = MAIN
    """Which of the step's networks the engine gives this micro-batch to."""
    probes: Mapping[Layer, Sequence[Probe]] = field(default_factory=dict)
    """By the last of a layer's `parts`."""
    readout: Readout | None = None
    given: Mapping[str, Tensor] = field(default_factory=dict)
    """What an earlier pass of the step has made for this micro-batch. A CUDA graph takes it as an input."""
    cp: ContextParallel = field(default_factory=ContextParallel)
    """The ranks that share out each row's tokens. All of them have the whole `batch`."""
    added_losses: list[Loss] = field(default_factory=list, init=False)
    _cached: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def for_one_pass(self) -> ForwardContext:
        """A copy that takes over what is cached, so that it is freed with the pass, and not with the whole step."""
        own = replace(self)
        own._cached.update(self._cached)
        self._cached.clear()
        return own

    def uncut(self) -> ForwardContext:
        """The same pass without context parallelism, for code that every context peer runs on whole rows."""
        return self if self.cp.size == 1 else self.cached(_uncut)

    def cached(self, derive: Callable[..., Result], *arguments: Hashable) -> Result:
        """`derive(self, *arguments)`, computed once for all layers. It must not depend on a parameter."""
        if (derive, arguments) not in self._cached:
            self._cached[derive, arguments] = derive(self, *arguments)
        result: Result = self._cached[derive, arguments]
        return result

    def step_value(self, compute: Callable[..., NDArray[Any]], *arguments: Hashable) -> Tensor:
        """`compute(self.values, *arguments)` on the device: the one way in for a number that changes with the step."""
        return self.values.get(self.batch.rows.device, compute, *arguments)

    def drop(self, site: str, dropout_ids: Tensor, offset: int = 0) -> ops.Dropout | None:
        """The dropout at a named site, for an op. `offset` is this rank's first channel or head."""
        if not self.dropout:
            return None
        return ops.Dropout(self.dropout, self.random_key(site), dropout_ids, offset)

    def random_key(self, site: str) -> Tensor:
        """The key of this step's random numbers at a named site."""
        return self.step_value(_dropout_key, site)

    def loss_weights(self, term: LossTerm) -> Tensor:
        """The share that each of a term's losses has in the step's loss. Outside a step, a term's count is 1."""
        divisor = self.step_value(_divisor, term)
        return self.batch.weights / divisor if term.weighs_targets else divisor.reciprocal()

    def loss(self, term: LossTerm, losses: Tensor) -> Loss:
        """A term's losses, fp32 [rows, count] and zero at padding, as a head returns them."""
        return Loss((losses * self.loss_weights(term)).sum(), {term.name: losses.detach()})

    def add_loss(self, term: LossTerm, losses: Tensor) -> None:
        """`loss` for a layer that is no head, on any stage.

        All tensor peers give the same losses, and each context peer those of its own tokens.
        """
        self.added_losses.append(self.loss(term, losses if self.cp.size == 1 else losses * self.cp.size))


def _uncut(ctx: ForwardContext) -> ForwardContext:
    whole = replace(ctx, cp=ContextParallel())
    vars(whole)["added_losses"] = ctx.added_losses
    return whole


def _dropout_key(values: StepValues, site: str) -> NDArray[np.int64]:
    return np.array([ops.dropout_key(values.seed, values.step, site)], np.int64)


def _divisor(values: StepValues, term: LossTerm) -> NDArray[np.float32]:
    return np.array(values.divisors.get(term.name) or term.divisor(1), np.float32)
