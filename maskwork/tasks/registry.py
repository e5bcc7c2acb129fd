"""Tasks by name, and a task's settings: its defaults, what the model's own run used, and the user's overrides."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from maskwork.checkpoint.saved_model import open_start
from maskwork.config import dotted, named_family, read_settings, set_defaults
from maskwork.config.task import INHERITED_KEYS
from maskwork.errors import UserError
from maskwork.models.registry import families_where, get_model_spec
from maskwork.planning.inheritance import as_begun
from maskwork.planning.resolve import remote_of, resolve_settings, with_vocab_size
from maskwork.runs.models import open_model
from maskwork.tasks.base import Task
from maskwork.tasks.classify import ClassifyTask
from maskwork.tasks.qa import QATask
from maskwork.tasks.regress import RegressTask
from maskwork.tasks.seq2seq import Seq2seqTask

TASKS: dict[str, type[Task[Any]]] = {task.name: task for task in (ClassifyTask, RegressTask, QATask, Seq2seqTask)}

TaskType = TypeVar("TaskType", bound=Task[Any])

_DEFAULTS = {"optimizer.name": "adamw", "optimizer.lr": 5e-5, "optimizer.schedule": "linear", "checkpoint.keep": 1}


def open_task(
    kind: type[TaskType], model: str | Path, overrides: Iterable[str], data: str, out: Path, *, inherit: bool
) -> TaskType:
    """A task on a saved model. With `inherit`, the way that it was fine-tuned to read gives the defaults."""
    values = read_settings({}, overrides)
    family = named_family(values)
    saved = open_model(model, family=family) if inherit else open_start(model, out, family, remote_of(values))
    family = family or saved.config.family
    set_defaults(values, {"out": str(out), "data.train": data, "model.init_from": saved.name, "task": {}})
    if not inherit and saved.is_of_run(out):
        values = as_begun(values, saved)
    if seq_len := values["data"].get("seq_len"):
        set_defaults(values, {"task.max_length": seq_len})
    if inherit and saved.training.task:
        # Whether "no answer" is allowed in scoring is for the file to say.
        set_defaults(values, dotted(saved.training.task.model_dump(include={*INHERITED_KEYS} - {"no_answer"}), "task."))
    set_defaults(values, {"task.max_length": kind.default_length(saved)})
    set_defaults(values, get_model_spec(saved.config.family).tasks.get(kind.listed_as, {}))
    set_defaults(values, _DEFAULTS | {"data.seq_len": values["task"]["max_length"] or kind.default_length(saved)})
    settings, _ = resolve_settings(values, start=saved)
    if kind.listed_as not in get_model_spec(family).tasks:
        families = ", ".join(families_where(lambda spec: kind.listed_as in spec.tasks))
        raise UserError(f"The {kind.name} task is for {families}; {saved.name} is a {family} model.")
    return kind(with_vocab_size(settings, saved.config.vocab_size), saved, free_length=not seq_len)
