"""GPT's next-token prediction, over packed documents that do not see each other."""

from dataclasses import replace

import numpy as np

from maskwork.batch import PADDING, Example
from maskwork.config import Section
from maskwork.objectives.base import ChatRows, Objective, ObjectiveContext, Window
from maskwork.rows.packing import BREAK, DOCUMENT, DocumentPacker, Text


class NextTokenRows:
    """Rows in which each token predicts the next, and a document's last one the end token.

    Where the model's template puts nothing before a text, a start token opens each document, as it did for GPT-2. So
    the first token is predicted too.
    """

    def __init__(self, context: ObjectiveContext, objective: str) -> None:
        self.eos = context.vocabulary.need("eos", objective)
        plain = context.rows.plain_stream and objective == "causal_lm"
        self.packer = DocumentPacker(context.length) if plain else context.rows.packer(context.length, closed=False)
        if not self.packer.opening:
            self.packer = replace(self.packer, start=context.vocabulary.named[context.vocabulary.start_role])

    def __call__(self, text: Text) -> Example:
        """The text's last token is never an input: it shows what follows those that are."""
        tokens, places, _ = self.packer(text.cut(0, len(text) - 1), ends=False)
        following = text.cut(1, len(places) + 1)
        ends = (following.starts & DOCUMENT).astype(bool)
        steps = np.arange(len(tokens.ids))
        labels, hidden = np.full(len(steps), PADDING), np.zeros(len(steps), np.bool_)
        labels[places], hidden[places] = np.where(ends, self.eos, following.tokens.astype(np.int64)), ~ends
        labels[places[(following.starts & BREAK).astype(bool)]] = PADDING
        # A start token predicts the token after it.
        predicted = places[np.asarray(tokens.position)[places] > 0]
        labels[predicted - 1], hidden[predicted - 1] = tokens.ids[predicted], True
        if self.packer.opening and not ends[-1]:
            labels[-1] = PADDING  # The next row's start token predicts it.
        return Example(replace(tokens, rank=steps), steps, labels, hidden, consumed=len(places))


class CausalLm(Objective):
    """Next-token prediction on the text as it is. Of a chat, only the replies are predicted."""

    likelihood = "exact"
    shortest_window = 2

    def __init__(self, context: ObjectiveContext, settings: Section) -> None:
        self.rows = NextTokenRows(context, "causal_lm")
        self.window, self.predictions = self.rows.packer.room + 1, context.length
        self.packing = self.rows.packer.packing
        self.chat_rows = ChatRows(context.length, context.vocabulary)

    def advance(self, window: Window) -> int:
        return self.window - 1

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        return self.rows(window)
