"""ELMo's view of text: words spelled in bytes, and the prediction of the next one (Peters et al., 2018)."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from maskwork.batch import PADDING, Example, Tokens
from maskwork.config import Section
from maskwork.objectives.base import Objective, ObjectiveContext, Window
from maskwork.rows.packing import SENTENCE, Text
from maskwork.rows.words import CLOSE, OPEN, SPECIAL_WORDS, UNKNOWN, spell


def split_words(text: Text, spellings: Sequence[bytes]) -> Iterator[tuple[bytes, range, bool]]:
    """Each word, the tokens that it takes with the blanks before it, and whether it opens a sentence."""
    pieces = [spellings[token] for token in text.tokens.tolist()]
    starts = text.starts.tolist()
    bounds = [0, *(index for index, start in enumerate(starts) if start and index), len(pieces)]
    begin, opens = 0, False
    for first, last in pairwise(bounds):
        opens |= bool(starts[first] & SENTENCE)
        if word := b"".join(b"".join(pieces[first:last]).split()):
            yield word, range(begin, last), opens
            begin, opens = last, False


class BidirectionalLm(Objective):
    """Predicts the next word, with special words around each sentence.

    Even rows of the global batch train the forward stack, and odd rows the backward one.
    """

    shortest_window = 1

    def __init__(self, context: ObjectiveContext, settings: Section) -> None:
        self.predictions, self.window = context.length, 4 * context.length + 16
        self.slots, self.spellings = context.model.characters_per_word or 0, context.vocabulary.spellings
        self.ids = {word: index for index, word in enumerate(context.vocabulary.words)}

    def reads_backward(self, row: int) -> bool:
        return row % 2 == 1

    def advance(self, window: Window) -> int:
        _, _, consumed = self._read(window)
        return consumed

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        inputs, following, consumed = self._read(window)
        labels = np.array([self.ids.get(word, SPECIAL_WORDS.index(UNKNOWN)) for word in following] or [PADDING])
        inputs = inputs or [OPEN]
        tokens = Tokens(np.zeros(len(inputs), np.int64), characters=spell(inputs, self.slots))
        steps, is_text = np.arange(len(inputs)), labels >= len(SPECIAL_WORDS)
        return Example(
            tokens,
            steps,
            labels,
            is_text,
            backward=window.backward,
            history=window.history,
            remember=consumed,
            consumed=consumed,
        )

    def _read(self, window: Window) -> tuple[list[bytes], list[bytes], int]:
        """As many words as fit, the word after each, and the tokens that they take."""
        words = list(split_words(window, self.spellings))
        opening, closing = (CLOSE, OPEN) if window.backward else (OPEN, CLOSE)
        inputs: list[bytes] = []
        following: list[bytes] = []
        consumed = max(1, len(window) // 2)  # if the window holds no two words
        for (word, span, opens), (after, _, after_opens) in pairwise(words[::-1] if window.backward else words):
            ends_sentence = opens if window.backward else after_opens
            read = (word, opening) if ends_sentence else (word,)
            if inputs and len(inputs) + len(read) > self.predictions:
                break
            inputs += read
            following += (closing, after) if ends_sentence else (after,)
            consumed = len(window) - span.start if window.backward else span.stop
        return inputs[: self.predictions], following[: self.predictions], consumed
