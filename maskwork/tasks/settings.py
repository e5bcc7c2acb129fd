"""A task's settings: its defaults, what the model's own run used, and the user's overrides."""

from collections.abc import Iterable
from typing import Any

import torch

from maskwork import ops
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.checkpoint.weights import fill_model
from maskwork.config import Config, read_settings, set_defaults
from maskwork.errors import UserError
from maskwork.inference.predictor import Predictor
from maskwork.models import build_model
from maskwork.tasks.base import Task
from maskwork.tasks.classify import Classify
from maskwork.tasks.qa import QATask
from maskwork.tasks.seq2seq import Seq2seq
from maskwork.training.deepspeed.engine import DTYPES
from maskwork.training.resolve import resolve_settings, with_vocab_size

TASKS: dict[str, type[Task[Any]]] = {task.name: task for task in (Classify, QATask, Seq2seq)}

_RATES = {"t5": 1e-3, "elmo": 1e-3}


def task_values(
    kind: str, saved: SavedModel, overrides: Iterable[str], out: str, data: str, inherit: bool
) -> dict[str, Any]:
    """With `inherit`, a fine-tuned run's columns, prefix and lengths are the defaults."""
    family, run = saved.config.family, saved.run_config
    values = read_settings({}, overrides)
    set_defaults(values, {"out": out, "data.train": data, "model.init_from": saved.name, "task": {}})
    if inherit and run and run.task:
        kept = run.task.model_dump(
            mode="json", include={"input", "pair", "target", "prefix", "max_question", "max_target"}
        )
        set_defaults(
            values, {"data.seq_len": run.data.seq_len, **{f"task.{key}": value for key, value in kept.items()}}
        )
    defaults = {
        "data.seq_len": min(TASKS[kind].length, saved.config.positions or 2**20),
        "model.dropout": 0.1,
        "optimizer.name": "adamw",
        "optimizer.lr": _RATES.get(family, 5e-5),
        "optimizer.schedule": "linear",
        "optimizer.label_smoothing": 0.1 if (kind, family) == ("seq2seq", "unilm") else 0,
        "checkpoint.keep": 1,
    }
    return set_defaults(values, defaults | ({"model.memory": 0} if family == "xlnet" else {}))


def resolve_task_config(values: dict[str, Any], saved: SavedModel) -> Config:
    return with_vocab_size(resolve_settings(values, start=saved)[0], saved.config.vocab_size)


def load_predictor(
    saved: SavedModel, device: torch.device, precision: str = "fp32", head: str | None = None
) -> Predictor:
    """The saved model on one device, frozen."""
    model = build_model(saved.config.changed(head=head or saved.config.head))
    if missing := [name for name in model.store.specs if name not in saved.specs]:
        raise UserError(
            f"{saved.name} has no {', '.join(missing[:3])}: it is not trained for this. Use `maskwork finetune` first."
        )
    ops.select_backends(device, DTYPES[precision])
    return Predictor(fill_model(model, saved.weights, device, DTYPES[precision]).requires_grad_(False), device)
