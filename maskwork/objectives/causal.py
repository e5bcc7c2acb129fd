"""GPT's next-token prediction, over packed documents that do not see each other."""

import numpy as np

from maskwork.batch import PADDING, Example, Tokens
from maskwork.config import Section
from maskwork.objectives.base import BREAK, DOCUMENT, Objective, ObjectiveContext, Window


class CausalLm(Objective):
    """Each token predicts the next, and a document's last one the end token. A window has one token to spare."""

    def __init__(self, context: ObjectiveContext, settings: Section) -> None:
        self.eos = context.vocabulary.need("eos", "causal_lm")
        self.window, self.predictions = context.length + 1, context.length
        self.steps = np.arange(context.length)

    def advance(self, window: Window) -> int:
        return self.predictions

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        opens = (window.starts & DOCUMENT).astype(bool)
        ends = opens[1:]
        labels = np.where(ends, self.eos, window.tokens[1:].astype(np.int64))
        labels[(window.starts[1:] & BREAK).astype(bool)] = PADDING
        document_start = np.maximum.accumulate(np.where(opens[:-1], self.steps, 0))
        position = self.steps - document_start
        inputs = Tokens(window.tokens[:-1], rank=self.steps, document=opens[:-1].cumsum(), position=position)
        return Example(inputs, self.steps, labels, ~ends)
