"""Running a model on examples, without training it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from maskwork.batch import Example, collate
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.models.forward_context import ForwardContext
from maskwork.models.model import Model


@dataclass(frozen=True)
class Predictor:
    model: Model
    device: torch.device
    tp: TensorParallel = field(default_factory=TensorParallel)

    def forward_context(self, examples: Sequence[Example], **options: Any) -> ForwardContext:
        return ForwardContext(collate(examples, 0, self.device), self.tp, **options)

    @torch.no_grad()
    def __call__(self, examples: Sequence[Example], **options: Any) -> Tensor:
        """What the model's head predicts. `options` are fields of `ForwardContext`."""
        return self.model.predict(self.forward_context(examples, **options)).float()

    @torch.no_grad()
    def losses(self, examples: Sequence[Example]) -> Tensor:
        """Each target's cross-entropy, [rows, targets]."""
        entropies: Tensor = self.model(self.forward_context(examples)).terms["target"]
        return entropies

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype
