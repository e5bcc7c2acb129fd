"""GPT's next-token prediction, over packed documents that do not see each other."""

import numpy as np

from maskwork.batch import PADDING, Example, Tokens
from maskwork.config import Section
from maskwork.objectives.base import BREAK, DOCUMENT, Objective, ObjectiveContext, Window


class CausalLm(Objective):
    def __init__(self, frame: ObjectiveContext, settings: Section) -> None:
        self.eos = frame.vocabulary.need("eos", "causal_lm")
        self.window, self.predictions = frame.length + 1, frame.length
        self.steps = np.arange(frame.length)

    def advance(self, window: Window) -> int:
        return self.predictions

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        opens = (window.starts & DOCUMENT).astype(bool)
        ends = opens[1:]
        labels = np.where(ends, self.eos, window.tokens[1:].astype(np.int64))
        labels[(window.starts[1:] & BREAK).astype(bool)] = PADDING
        position = self.steps - np.maximum.accumulate(self.steps * opens[:-1])
        inputs = Tokens(window.tokens[:-1], rank=self.steps, document=opens[:-1].cumsum(), position=position)
        return Example(inputs, self.steps, labels, ~ends)
