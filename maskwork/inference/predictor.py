"""Running a model on examples, without training it."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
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
from maskwork.monitoring.progress import ProgressDisplay

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Predictor:
    """A whole model, or one tensor-parallel rank's share of it, that answers for a list of examples."""

    model: Model
    device: torch.device
    tp: TensorParallel = field(default_factory=TensorParallel)
    activity: str | None = None
    """The title under which long work shows its progress. Without one it shows none."""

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
    activity: str | None = None,
) -> Predictor:
    """The saved model on one device, frozen. `head` replaces the one that it was saved with."""
    model = build_model(saved.config.changed(head=head or saved.config.head))
    if missing := [name for name in model.params.specs if name not in saved.specs]:
        raise UserError(
            f"{saved.name} has no {', '.join(missing[:3])}: it is not trained for this. Use `maskwork finetune` first."
        )
    problem = saved.hf_options.get("problem_type")
    usual = "regression" if model.config.regresses else "single_label_classification"
    if model.config.head == "classify" and problem not in (None, usual):
        raise UserError(f"{saved.name} has problem_type={problem!r}, so its outputs are not one class or one score.")
    ops.select_backends(device, dtype, backend)
    return Predictor(fill_model(model, saved, device, dtype).requires_grad_(False), device, activity=activity)


def map_in_batches(
    work: Callable[[list[Item]], Sequence[Result]],
    items: Sequence[Item],
    size: int,
    length: Callable[[Item], int],
    activity: str | None = None,
) -> list[Result]:
    """The result for each item, in order. Items of like length are batched together, so that little is padding."""
    order = sorted(range(len(items)), key=lambda index: length(items[index]))
    results: dict[int, Result] = {}
    with progress_of(activity, len(items), size) as progress:
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            results.update(zip(batch, work([items[index] for index in batch]), strict=True))
            progress.advance(len(batch))
    return [results[index] for index in range(len(items))]


def progress_of(activity: str | None, total: int, batch_size: int) -> AbstractContextManager[ProgressDisplay]:
    """Work of one batch has no progress to show, and neither has a process whose log is off."""
    shown = bool(activity) and total > batch_size and logger.isEnabledFor(logging.INFO)
    return closing(ProgressDisplay(activity or "", total, shown=shown))
