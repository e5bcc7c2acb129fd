"""Running a model on examples, without training it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from maskwork import ops
from maskwork.batch import Example
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.weights import fill_model
from maskwork.collation import collate
from maskwork.errors import UserError
from maskwork.model_parallel.tensor_parallel import TensorParallel
from maskwork.models import build_model
from maskwork.models.forward_context import ForwardContext
from maskwork.models.model import Model

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Predictor:
    """A whole model, or one tensor-parallel rank's share of it, that answers for a list of examples."""

    model: Model
    device: torch.device
    tp: TensorParallel = field(default_factory=TensorParallel)

    def forward_context(self, examples: Sequence[Example], **options: Any) -> ForwardContext:
        return ForwardContext(collate(examples, 0, self.device), self.tp, **options)

    @torch.no_grad()
    def __call__(self, examples: Sequence[Example], **options: Any) -> Tensor:
        """What the model's head predicts. `options` are fields of `ForwardContext`."""
        return self.checked(self.model.predict(self.forward_context(examples, **options)).float())

    @torch.no_grad()
    def losses(self, examples: Sequence[Example]) -> Tensor:
        """Each target's cross-entropy, [rows, targets]."""
        entropies: Tensor = self.model(self.forward_context(examples)).terms["target"]
        return entropies

    def checked(self, outputs: Tensor) -> Tensor:
        """Refuse NaN, from which a search or an argmax would still make an answer."""
        if outputs.isnan().any():
            raise UserError(
                f"The model computes NaN in {self.dtype}: its values overflow. "
                "Use a wider train.precision, or an earlier checkpoint."
            )
        return outputs

    @property
    def dtype(self) -> torch.dtype:
        return next(self.model.parameters()).dtype


def load_predictor(
    saved: SavedModel,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    head: str | None = None,
    backend: str = "auto",
) -> Predictor:
    """The saved model on one device, frozen. `head` replaces the one that it was saved with."""
    model = build_model(saved.config.changed(head=head or saved.config.head))
    if missing := [name for name in model.params.specs if name not in saved.specs]:
        raise UserError(
            f"{saved.name} has no {', '.join(missing[:3])}: it is not trained for this. Use `maskwork finetune` first."
        )
    problem = saved.hf_options.get("problem_type")
    if model.config.head == "classify" and problem not in (None, "single_label_classification"):
        raise UserError(f"{saved.name} has problem_type={problem!r}, so its outputs are not a choice of one class.")
    ops.select_backends(device, dtype, backend)
    return Predictor(fill_model(model, saved, device, dtype).requires_grad_(False), device)


def map_in_batches(
    work: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item], size: int, length: Callable[[Item], int]
) -> list[Result]:
    """The result for each item, in order. Items of like length are batched together, so that little is padding."""
    order = sorted(range(len(items)), key=lambda index: length(items[index]))
    results: dict[int, Result] = {}
    for start in range(0, len(order), size):
        batch = order[start : start + size]
        results.update(zip(batch, work([items[index] for index in batch]), strict=True))
    return [results[index] for index in range(len(items))]
