"""ELMo's view of text: words spelled in bytes, and the prediction of the next one (Peters et al., 2018)."""

from collections.abc import Sequence
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import PADDING, Example, Integers, Tokens
from maskwork.config import Section
from maskwork.objectives.base import Objective, ObjectiveContext, Window
from maskwork.rows.packing import SENTENCE, Text
from maskwork.rows.words import CLOSE, OPEN, SPECIAL_WORDS, UNKNOWN, spell

_LONGEST_MEMORY = 512
"""Tokens after which training clears a lane's state. Every use of a model starts from a cleared one, and from there an
LSTM that has only ever read long documents can fall into states that it never leaves."""


class Words(NamedTuple):
    """The words of a text."""

    spellings: list[bytes]
    edges: Integers
    """Word i takes the tokens from `edges[i]` up to `edges[i + 1]`, the blanks before it included."""
    opens: NDArray[np.bool_]
    """Whether each opens a sentence."""


class WordSplitter:
    """Joins tokens into words, which have no blanks."""

    def __init__(self, spellings: Sequence[bytes]) -> None:
        self._spellings = np.array([b"".join(spelling.split()) for spelling in spellings], object)
        self._sizes = np.array([len(spelling) for spelling in self._spellings], np.int64)

    def __call__(self, text: Text, most: int | None = None, from_the_end: bool = False) -> Words:
        """All words, or at `most` so many of the first ones or of the last."""
        stops = np.append(text.starts[1:].nonzero()[0] + 1, len(text))
        bytes_before = np.append(0, self._sizes[text.tokens].cumsum())
        edges = np.append(0, stops[np.diff(bytes_before[stops], prepend=0) > 0])
        if most is not None:
            edges = edges[-most - 1 :] if from_the_end else edges[: most + 1]
        used = text.cut(edges[0], edges[-1])
        joined, cuts = b"".join(self._spellings[used.tokens].tolist()), bytes_before[edges] - bytes_before[edges[0]]
        opens = np.bitwise_or.reduceat(used.starts, edges[:-1] - edges[0]) & SENTENCE > 0
        return Words([joined[start:stop] for start, stop in pairwise(cuts.tolist())], edges, opens)


class BidirectionalLm(Objective):
    """Predicts the next word, with special words around each sentence.

    Even rows of the global batch train the forward stack, and odd rows the backward one.
    """

    shortest_window = 1

    def __init__(self, context: ObjectiveContext, settings: Section) -> None:
        self.predictions, self.window = context.length, 4 * context.length + 16
        self.slots, self.split = context.model.characters_per_word or 0, WordSplitter(context.vocabulary.spellings)
        self.ids = {word: index for index, word in enumerate(context.vocabulary.words)}

    def reads_backward(self, row: int) -> bool:
        return row % 2 == 1

    def advance(self, window: Window) -> int:
        _, _, consumed = self._read(window)
        return consumed

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        inputs, following, consumed = self._read(window)
        labels = np.array(list(map(self.ids.get, following, repeat(SPECIAL_WORDS.index(UNKNOWN)))) or [PADDING])
        inputs = inputs or [OPEN]
        tokens = Tokens(np.zeros(len(inputs), np.int64), characters=spell(inputs, self.slots))
        steps, is_text = np.arange(len(inputs)), labels >= len(SPECIAL_WORDS)
        # The rows' limits differ, so that they do not all forget in one step.
        forgets = not window.held_out and window.history > _LONGEST_MEMORY + 8 * (window.row % 32)
        return Example(
            tokens,
            steps,
            labels,
            is_text,
            backward=window.backward,
            history=0 if forgets else window.history,
            remember=consumed,
            consumed=consumed,
        )

    def _read(self, window: Window) -> tuple[list[bytes], list[bytes], int]:
        """As many words as fit, the word after each, and the tokens that they take."""
        words, edges, opens = self.split(window, self.predictions + 1, window.backward)
        if len(words) < 2:
            return [], [], max(1, len(window) // 2)
        if window.backward:
            words, ends_sentence, tokens_through = words[::-1], opens[:0:-1], len(window) - edges[-2::-1]
        else:
            ends_sentence, tokens_through = opens[1:], edges[1:]
        # A sentence's last word predicts the closing word, and is followed by the opening one, which predicts the next.
        row_through = (1 + ends_sentence).cumsum()
        count = max(1, int(row_through.searchsorted(self.predictions, "right")))
        opening, closing = (CLOSE, OPEN) if window.backward else (OPEN, CLOSE)
        inputs, following = words[:count], words[1 : count + 1]
        for index in ends_sentence[:count].nonzero()[0][::-1].tolist():
            inputs.insert(index + 1, opening)
            following.insert(index, closing)
        return inputs[: self.predictions], following[: self.predictions], int(tokens_through[count - 1])
