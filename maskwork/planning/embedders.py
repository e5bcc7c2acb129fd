"""What the settings of a contrastive run take from its model and from its data."""

import logging
import math
from typing import Any

from maskwork.config import Config, ObjectiveConfig, dotted, set_defaults
from maskwork.config.methods.embedder import ContrastiveSettings
from maskwork.objectives.estimates import expected_row
from maskwork.planning.facts import InitialModel

logger = logging.getLogger(__name__)

_SHORTEST_TEXT = 16


def with_embedder_of(values: dict[str, Any], initial: InitialModel) -> dict[str, Any]:
    """A command's keys. A contrastive run from an embedder keeps its pooling, its prompts and its length."""
    own = initial.sentence_model
    if not own or dotted(values).get("objective.name") != "contrastive":
        return values
    if own.unsupported and not initial.resumed:
        logger.warning("For sentence-transformers, %s has %s. That is left out here.", initial.name, own.unsupported)
    length = {"data.seq_len": own.max_length} if own.max_length and values.get("task") is None else {}
    return set_defaults(values, dotted(own.embedder.model_dump(), "objective.") | length)


def as_embedder(config: Config) -> Config:
    """Under `contrastive`: without a language model's head, and with a pooling that suits the model."""
    if not config.objective.is_contrastive:
        return config
    pooling = ContrastiveSettings.of(config.objective).pooling or ("last" if config.model.is_causal else "mean")
    objective = ObjectiveConfig(**config.objective.model_dump() | {"pooling": pooling})
    return config.changed(objective=objective, model={"head": "none"} if config.model.head == "lm" else {})


def with_longest_row(config: Config, tokens: int) -> Config:
    """For estimates of memory and time: settings whose rows are as long as the data's longest, with all its texts."""
    texts = expected_row(config).length // config.data.seq_len
    return config.changed(data={"seq_len": max(_SHORTEST_TEXT, math.ceil(tokens / texts))})
