"""A user's own objective: a function `(window, rng, vocabulary, **settings) -> Example`, named by import path."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from maskwork.batch import PADDING, Example, Tokens
from maskwork.errors import UserError, import_users_code
from maskwork.objectives.base import Objective, ObjectiveContext, Window


class CustomObjective(Objective):
    """Calls a user's function, and checks each example that it returns."""

    def __init__(self, context: ObjectiveContext, path: str, settings: Mapping[str, Any]) -> None:
        self.context, self.path, self.settings = context, path, settings
        self.window = self.predictions = context.length
        self.function = import_users_code(path, "objective")
        try:
            inspect.signature(self.function).bind(None, None, None, **settings)
        except TypeError as error:
            raise UserError(
                f"{path} must take (window, rng, vocabulary) and the settings beside its name: {error}."
            ) from None

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        example: Example = self.function(window, rng, self.context.vocabulary, **self.settings)
        if problem := self._problem(example):
            raise UserError(f"The objective {self.path} {problem}.")
        return example

    def _problem(self, example: object) -> str | None:
        if not isinstance(example, Example):
            return f"returned {type(example).__name__}, not a maskwork.Example"
        if (example.decoder is not None) != self.context.model.traits.encoder_decoder:
            return "must set `decoder` for an encoder-decoder family such as T5, and for no other"
        if len(example.targets) != len(example.labels):
            return f"gave {len(example.targets)} targets and {len(example.labels)} labels"
        if not _within(example.targets, 0, len((example.decoder or example.inputs).ids)):
            return "gave a target outside its row"
        if not _within(example.labels, PADDING, self.context.vocabulary.size):
            return "gave a label outside the vocabulary"
        return self._problem_of(example.inputs) or (example.decoder and self._problem_of(example.decoder)) or None

    def _problem_of(self, tokens: Tokens) -> str | None:
        if not 0 < len(tokens.ids) <= self.context.length:
            return f"made a row of {len(tokens.ids)} tokens; data.seq_len is {self.context.length}"
        if not _within(tokens.ids, 0, self.context.vocabulary.size):
            return "gave an id outside the vocabulary"
        for name in ("rank", "document", "segment", "position"):
            if np.shape(getattr(tokens, name)) not in ((), (len(tokens.ids),)):
                return f"gave a `{name}` that is not as long as its `ids`"
        return None


def _within(values: Any, low: int, high: int) -> bool:
    return len(values) == 0 or bool(low <= np.min(values) and np.max(values) < high)
