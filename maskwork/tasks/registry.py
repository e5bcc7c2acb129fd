"""Tasks by name, and a task's settings: its defaults, what the model's own run used, and the user's overrides."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

from maskwork.config import dotted, named_family, read_settings, set_defaults
from maskwork.config.loading import Command, Override
from maskwork.config.task import INHERITED_KEYS
from maskwork.errors import UserError
from maskwork.models.registry import families_where, get_model_spec
from maskwork.planning.facts import Facts
from maskwork.planning.resolve import resolve, with_vocab_size
from maskwork.runs.models import open_initial_model, open_model
from maskwork.tasks.base import Task
from maskwork.tasks.classify import ClassifyTask
from maskwork.tasks.qa import QATask
from maskwork.tasks.regress import RegressTask
from maskwork.tasks.retrieval import EmbedTask
from maskwork.tasks.seq2seq import Seq2seqTask
from maskwork.training.facts import facts_of
from maskwork.training.written import places_in

TASKS: dict[str, type[Task[Any]]] = {
    task.name: task for task in (ClassifyTask, RegressTask, QATask, Seq2seqTask, EmbedTask)
}

TaskType = TypeVar("TaskType", bound=Task[Any])

_DEFAULTS = {"optimizer.name": "adamw", "optimizer.lr": 5e-5, "optimizer.schedule": "linear", "checkpoint.keep": 1}


def open_task(
    kind: type[TaskType], model: str | Path, overrides: Iterable[Override], data: str, out: Path, *, inherit: bool
) -> TaskType:
    """A task on a saved model. With `inherit`, the way that it was fine-tuned to read gives the defaults."""
    values = set_defaults(read_settings({}, overrides), {"out": str(out), "data.train": data, "task": {}})
    family, remote = named_family(values), places_in(values).checkpoint.remote
    saved = open_model(model, family=family) if inherit else open_initial_model(model, out, None, remote, family)
    family, seq_len = family or saved.config.family, values["data"].get("seq_len")
    set_defaults(values, {"model.init_from": saved.name})
    defaults = {**_DEFAULTS, **kind.defaults, **get_model_spec(saved.config.family).tasks.get(kind.listed_as or "", {})}
    defaults["task.max_length"] = kind.default_length(saved)
    if inherit and saved.training.task:
        # Whether "no answer" is allowed in scoring is for the file to say.
        defaults |= dotted(saved.training.task.model_dump(include={*INHERITED_KEYS} - {"no_answer"}), "task.")
    defaults |= {"task.max_length": seq_len} if seq_len else {}
    max_length = dotted(values).get("task.max_length", defaults["task.max_length"])
    defaults.setdefault("data.seq_len", max_length or kind.default_length(saved))
    kind.check_model(saved, dotted(values), inherit)
    recipe = resolve(Command.of(values), Facts(initial_model=facts_of(saved)), defaults)
    if kind.listed_as and kind.listed_as not in get_model_spec(family).tasks:
        families = ", ".join(families_where(lambda spec: kind.listed_as in spec.tasks))
        raise UserError(f"The {kind.name} task is for {families}; {saved.name} is a {family} model.")
    config = with_vocab_size(recipe, saved.config.vocab_size).first
    return kind(config, saved, free_length=not (seq_len or saved.is_resumed))
