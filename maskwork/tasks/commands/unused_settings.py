"""The settings that a command on a saved model has no use for. None of them is passed over in silence."""

import logging
import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from maskwork.config import dotted
from maskwork.errors import UserError

logger = logging.getLogger(__name__)

# By pattern of keys: why the command would not do what the key asks for.
_REFUSED = {
    "out": "it is not a setting here; commands that write take --out",
    "data.train*": "the data is given by the command's own options",
    "data.valid*": "the data is given by the command's own options",
    "data.pairs": "only `train` scores pairs as it goes; `evaluate pairs` takes --data",
    "train.valid_pairs": "only `train` scores pairs as it goes; `evaluate pairs` takes --limit",
    "phases": "only `train` has phases",
    "teacher*": "only `train` distils",
    "train.branch_from": "only `train` makes branches",
    "train.tokens": "only `train` has a budget in tokens",
    "model.init_from": "the model is the argument MODEL",
    "model.word_vectors": "the model has its own embedding",
    "data.tokenizer": "a model reads only with its own tokenizer",
    "data.vocab_size": "a model reads only with its own tokenizer",
    "data.temperature": "there is one source of data",
    "data.size_cap": "there is one source of data",
}
# Keys that only some commands have a use for. Scripts often give `finetune` and `evaluate` the same list of settings,
# and the result does not depend on these, so they are a warning. The first pattern that matches counts.
_TRAINING = ("finetune", "harden")
_SCORING = ("evaluate", "evaluate lm", "evaluate pairs", "predict", "attack")
_USED_BY = {
    **dict.fromkeys(("train.device", "train.precision", "train.backend", "train.hang_timeout"), _TRAINING + _SCORING),
    **dict.fromkeys(("train.time_limit", "train.stopped_status", "monitoring.log_every"), (*_TRAINING, "attack")),
    "train.graphs": (*_TRAINING, "evaluate", "predict"),
    **dict.fromkeys(("train.*", "batch.*", "optimizer.*", "parallel.*", "checkpoint.*", "monitoring.*"), _TRAINING),
    **dict.fromkeys(("model.dropout", "task.epochs", "task.valid_limit"), _TRAINING),
    **dict.fromkeys(("task.rows", "task.encoding"), _TRAINING + _SCORING),
    **dict.fromkeys(("task.*", "data.seq_len"), tuple({*_TRAINING, *_SCORING} - {"evaluate pairs"})),
    "attack.*": ("attack", "harden"),
    "harden.*": ("harden",),
}


def check_all_used(command: str, values: Mapping[str, Any]) -> None:
    """Refuse a setting that asks for another result than `command` gives, and warn of one that has no effect."""
    refused = _REFUSED | (
        {"task.*": "it scores the pretraining objective, on text that `data prepare` can read for it"}
        if command == "evaluate lm"
        else {"objective*": "it does not compute the pretraining objective"}
    )
    if command == "harden":
        refused["checkpoint.remote"] = "each round is a run, and a URL holds only one"
    unused = []
    for key in dotted(values):
        if reason := next((why for pattern, why in refused.items() if fnmatchcase(key, pattern)), None):
            raise UserError(f"`{command}` does not use {key}: {reason}. Leave it out.")
        if command not in next((users for pattern, users in _USED_BY.items() if fnmatchcase(key, pattern)), [command]):
            unused.append(key)
    if unused and os.environ.get("RANK", "0") == "0":
        logger.warning("These settings have no effect on `%s`: %s.", command, ", ".join(unused))
