"""Text and batches to compare on."""

import pydoc_data.topics
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from maskwork.batch import PADDING, Example
from maskwork.checkpoint.saved_model import SavedModel
from maskwork.config import ObjectiveConfig
from maskwork.data_pipeline.prepare.text_tokenizer import TextTokenizer
from maskwork.data_pipeline.readers import Piece
from maskwork.data_pipeline.tokenizer.published import PROBES
from maskwork.models import get_model_spec
from maskwork.objectives import ObjectiveContext, Window, build_objectives
from maskwork.objectives.registry import OBJECTIVES

TEXTS = (*PROBES, "  Spaces,\ttabs\nand <extra_id_0> marks: [MASK] <mask></s><|endoftext|>")
_ROWS, _LENGTH, _WORDS = 2, 32, 20_000


def sample_rows(saved: SavedModel) -> Iterator[list[Example]]:
    """The family's own objective on the Python reference, without end. Rows are longer than any window."""
    config, spec = saved.config, get_model_spec(saved.config.family)
    tokenizer = TextTokenizer(saved.tokenizer.backend)
    length = min(_LENGTH, config.max_positions) if config.max_positions else _LENGTH + (config.get("window") or 0)
    words = " ".join(sorted(pydoc_data.topics.topics.values())).split()
    pieces = [Piece(" ".join(words[:_WORDS]), True)]
    text = tokenizer.assemble(pieces, tokenizer.tokenize(pieces))
    rng = np.random.default_rng(0)
    has_switch = "next_sentence" in OBJECTIVES[spec.objective].settings.model_fields
    settings = {"next_sentence": config.has_pair_head} if has_switch else {}
    choices = build_objectives(
        ObjectiveContext(length, saved.tokenizer.vocabulary, config), ObjectiveConfig(**settings)
    )

    def example(number: int) -> Example:
        objective = choices[number % len(choices)].objective
        start = int(rng.integers(len(text) - objective.window))
        part = text.cut(start, start + objective.window)
        made = objective(Window(part.tokens, part.starts), rng)
        if config.is_causal != spec.causal:  # Another objective has trained it, and it is exported as that left it.
            rank = np.arange(len(made.inputs.ids)) if config.is_causal else 0
            made = replace(made, inputs=replace(made.inputs, rank=rank))
        if config.head == "lm":
            return made if config.has_pair_head else replace(made, pair_label=PADDING)
        # Without a language head there is no query stream, and so no order of prediction.
        inputs = replace(made.inputs, rank=0) if spec.rows.has_query_stream else made.inputs
        if config.head == "qa":
            return Example(inputs, np.zeros(2, np.int64), np.sort(rng.integers(length, size=2)))
        pooled = length - 1 if spec.causal or spec.rows.cls_last else 0
        return Example(inputs, np.array([pooled]), rng.integers(len(config.labels), size=1), score=rng.normal())

    for first in count(0, _ROWS):
        yield [example(first + row) for row in range(_ROWS)]
