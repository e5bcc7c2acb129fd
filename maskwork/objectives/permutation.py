"""XLNet's permutation language modelling (Yang et al., 2019)."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveFloat, PositiveInt

from maskwork.batch import Example, Integers, Tokens
from maskwork.config import Section
from maskwork.errors import UserError
from maskwork.objectives.base import Objective, ObjectiveContext, Window
from maskwork.objectives.pairs import split_point, text_elsewhere
from maskwork.rows.packing import DOCUMENT, SENTENCE, WORD, Text, separated, text_tokens

# Spans of 1 to 5 words, with probability proportional to 1 / words.
SPAN_WORDS = [1] * 60 + [2] * 30 + [3] * 20 + [4] * 15 + [5] * 12
_PAIR_TOKENS = 3  # SEP, SEP and CLS


class PermutationSettings(Section):
    """The settings of `permutation`."""

    reuse_len: PositiveInt | None = None
    """How many of a row's first tokens enter the memory. The next row starts after them. By default half the row."""
    perm_size: PositiveInt | None = None
    """The order is shuffled within blocks of this length; by default within each part of the row."""
    num_predict: PositiveInt | None = None
    """Targets in a row; by default a sixth of it."""
    mask_alpha: PositiveFloat = 6
    """Of every `mask_alpha` words, about `mask_beta` are predicted."""
    mask_beta: PositiveFloat = 1
    """See `mask_alpha`."""
    bi_data: bool = True
    """The odd rows of the global batch read their lanes backwards."""
    pairs: bool = True
    """Lay the rest of the row out as `A SEP B SEP CLS`, where it has room."""


class Permutation(Objective):
    """Predicts spans of words in a random order, each from the context and from the targets before it in that order.

    A row has two parts. The first `reuse` tokens enter the memory, and never see the rest, which may be a pair.
    """

    shortest_window = 1

    def __init__(self, context: ObjectiveContext, settings: PermutationSettings) -> None:
        self.context, self.settings, self.length = context, settings, context.length
        self.reuse = settings.reuse_len or max(1, context.length // 2)
        self.predictions = settings.num_predict or max(1, context.length // 6)
        self.span_words = np.array(SPAN_WORDS)
        self.memory = context.model.memory_length
        rest = context.length - self.reuse
        if rest < 0 or self.predictions > context.length:
            raise UserError(f"objective.reuse_len and num_predict cannot exceed data.seq_len, {context.length}.")
        if settings.perm_size and (self.reuse % settings.perm_size or rest % settings.perm_size):
            raise UserError(f"objective.perm_size must divide both parts of a row, {self.reuse} and {rest} tokens.")
        self.pairs = settings.pairs and rest >= _PAIR_TOKENS + 2
        self.window = context.length - _PAIR_TOKENS if self.pairs else context.length
        vocabulary = context.vocabulary
        self.separator = vocabulary.need("eod" if "eod" in vocabulary.named else "eos", "The permutation objective")
        if self.pairs:
            special = [vocabulary.need(name, "The permutation objective") for name in ("sep", "cls")]
            self.sep_and_cls = Text(np.array(special), np.full(2, WORD, np.uint8))

    def advance(self, window: Window) -> int:
        return self.reuse

    def reads_backward(self, row: int) -> bool:
        return self.settings.bi_data and row % 2 == 1

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        text = window.mirrored(WORD | DOCUMENT * window.ends) if window.backward else window
        text = separated(text, self.separator, self.window, leading=window.history > 0 and self.reuse > 1)
        objective = self if len(text) == self.window else self._shortened(len(text))
        return objective._example(window, text, rng)

    def _shortened(self, length: int) -> "Permutation":
        """The objective for the last tokens of a text that is scored: a plain row, with as large a share of targets."""
        predictions = max(1, self.predictions * length // self.length)
        settings = {"reuse_len": min(self.reuse, length), "num_predict": predictions, "perm_size": None, "pairs": False}
        return Permutation(replace(self.context, length=length), self.settings.changed(**settings))

    def _example(self, window: Window, text: Text, rng: np.random.Generator) -> Example:
        """`text` is the window's, in reading order and with separators."""
        # A column for each span's length and place, and the last two for the pair.
        draws = rng.random((2, self.predictions + 4))
        segment, special = np.zeros(self.length, np.int32), []
        if self.pairs:
            text, first_sep = self._paired(window, text, draws[:, -2:].ravel().tolist())
            special = [first_sep, self.length - 2, self.length - 1]
            segment[first_sep + 1 :] = 1
            segment[-1] = 2
        ordered = np.frombuffer(self._mark(text, draws, rng), np.bool_)
        # SEP and CLS are never predicted, but take a place in the order as targets do.
        ordered[special] = False
        (targets,) = ordered.nonzero()
        ordered[special] = True
        orders = [self._order(size, rng) for size in (self.reuse, self.length - self.reuse)]
        inputs = Tokens(text.tokens, rank=ranks(ordered, *orders), segment=segment)
        return Example(
            inputs,
            targets,
            text.tokens[targets],
            hidden=text.tokens[targets] != self.separator,
            backward=window.backward,
            history=window.history,
            remember=self.reuse,
            consumed=text_tokens(text.tokens[: self.reuse], self.separator),
        )

    def _paired(self, window: Window, text: Text, draws: list[float]) -> tuple[Text, int]:
        """The row with its second part laid out as `A SEP B SEP CLS`, and the index of the first SEP."""
        _, whence, coin, where = draws
        rest = text.cut(self.reuse, len(text))
        cut, kind = split_point(rest, where)
        second = rest.cut(cut, len(rest))
        if coin < 0.5 or kind != SENTENCE:
            second = text_elsewhere(window, len(second), SENTENCE, self.memory, whence, self.separator) or second
        cut += self.reuse
        row = Text.joined([text.cut(0, cut), self.sep_and_cls.cut(0, 1), second, self.sep_and_cls])
        row.starts[cut + 1] = WORD
        return row, cut

    def _mark(self, text: Text, draws: NDArray[np.float64], rng: np.random.Generator) -> bytearray:
        """Choose the targets, a byte for each token. Each part of the row gets half of them.

        They are spans of whole words, each within its own context; single tokens make up the number.
        The loop uses bytes and memory views, because numpy costs more than it saves on a few tokens.
        """
        words = self.span_words[(draws[0] * len(SPAN_WORDS)).astype(np.int64)]
        contexts = (words * (self.settings.mask_alpha / self.settings.mask_beta)).astype(np.int64)
        spans = zip(words.data, contexts.data, (draws[1] * contexts).astype(np.int64).data, strict=True)
        starts = text.starts.astype(bool)
        word_at = starts.nonzero()[0].data
        words_through = starts.cumsum().data
        marked = bytearray(self.length)
        half, last_word = self.predictions // 2, len(word_at) - 1
        for begin, end, left in ((0, self.reuse, self.predictions - half), (self.reuse, self.length, half)):
            cursor = begin
            while left > 0:
                count, context, lead = next(spans)
                if cursor + lead >= end:
                    break
                word = words_through[cursor + lead - 1] if cursor + lead else 0  # the first to start from there on
                if word + count > last_word or (stop := word_at[word + count]) >= end:
                    break
                size = min(stop - word_at[word], left)
                marked[word_at[word] : word_at[word] + size] = b"\1" * size
                left -= size
                cursor = stop + context - lead
            if left > 0:
                part = np.frombuffer(marked, np.bool_)[begin:end]
                (free,) = (~part).nonzero()
                rng.shuffle(free)
                part[free[:left]] = True
        return marked

    def _order(self, size: int, rng: np.random.Generator) -> Integers:
        """Each token's place in a random order. Blocks of `perm_size` are all shuffled in the same way."""
        block = self.settings.perm_size or size
        shuffled = rng.permutation(block)
        return shuffled if block == size else (np.arange(0, size, block)[:, None] + shuffled).ravel()


def ranks(ordered: NDArray[np.bool_], reuse_order: Integers, rest_order: Integers) -> Integers:
    """Each token's visibility rank. Context shares its part's lowest; `ordered` tokens follow in the drawn order."""
    rank: Integers = np.where(ordered, np.concatenate((reuse_order, rest_order)) + 1, 0)
    rank[len(reuse_order) :] += len(reuse_order) + 1
    return rank
