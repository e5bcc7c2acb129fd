"""A saved model, made ready to answer."""

import re
from typing import Any

import torch

from maskwork import ops
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.weights import fill_model
from maskwork.config import ModelConfig, TrainConfig
from maskwork.distributed.context import DistContext
from maskwork.distributed.precision import DTYPES, compute_dtype
from maskwork.errors import UserError
from maskwork.inference.runner import DecodingGraphs, Runner, as_current
from maskwork.models import build_model
from maskwork.rows import RowFormat, row_format


def device_and_dtype(device: str | torch.device, precision: str) -> tuple[torch.device, torch.dtype]:
    """What a user's `device` and `precision` stand for. "auto" is the current GPU if there is one, and bf16 there."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", str(device))):
        raise UserError(f"The device is auto, cpu, cuda or cuda:N; not {str(device)!r:.80}.")
    if precision not in ("auto", *DTYPES):
        raise UserError(f"The precision is one of {', '.join(DTYPES)} and auto; not {precision!r:.80}.")
    gpus, chosen = torch.cuda.device_count() if torch.cuda.is_available() else 0, torch.device("cpu")
    if match[0].startswith("cuda") and int(match[1] or 0) >= gpus:
        raise UserError(f"The device is {device}, but torch finds {gpus} GPUs. Check `maskwork doctor`.")
    if gpus and match[0] != "cpu":
        chosen = torch.device("cuda", int(match[1]) if match[1] else torch.cuda.current_device())
    return chosen, DTYPES.get(precision) or compute_dtype("auto", chosen)


def load_runner(
    saved: SavedModel,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    head: str | None = None,
    backend: str = "auto",
    **options: Any,
) -> Runner:
    """The saved model on one device, frozen. `head` replaces its own, and `options` go to `Runner.of`."""
    model = build_model(saved.config.changed(head=head or saved.config.head))
    if missing := [name for name in model.params.specs if name not in saved.specs]:
        command = "train model.init_from=MODEL" if model.config.head == "lm" else "finetune"
        raise UserError(
            f"{saved.name} has no {', '.join(missing[:3])}: it is not trained for this. Use `maskwork {command}` first."
        )
    problem = saved.hf_options.get("problem_type")
    usual = "regression" if model.config.regresses else "single_label_classification"
    if model.config.head == "classify" and problem not in (None, usual):
        raise UserError(f"{saved.name} has problem_type={problem!r}, so its outputs are not one class or one score.")
    with as_current(device):
        ops.select_backends(device, dtype, backend)
    return Runner.of(fill_model(model, saved, device, dtype).requires_grad_(False), device, **options)


def job_runner(saved: SavedModel, world: DistContext, train: TrainConfig, head: str, **options: Any) -> Runner:
    """The saved model on each rank of a job, with the precision, the back end and the graphs that `train` asks for."""
    dtype, graphs = compute_dtype(train.precision, world.device), DecodingGraphs(train.graphs)
    return load_runner(
        saved, world.device, dtype, head, train.backend, collective=world.collective, graphs=graphs, **options
    )


def has_vocabulary(saved: SavedModel) -> bool:
    """Only a model that reads words can do without a tokenizer, as a published ELMo does."""
    return saved.has_tokenizer or not row_format(saved.config).predicts_words


def rows_of(saved: SavedModel, model: ModelConfig | None = None) -> RowFormat:
    """The rows of a saved model, or of the `model` that starts from it."""
    return row_format(model or saved.config, saved.tokenizer.vocabulary if has_vocabulary(saved) else None)
