"""Contrastive training of an embedder: a row holds a query, its document and any hard negatives."""

import hashlib
from collections.abc import Sequence
from copy import copy
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from maskwork.batch import PADDING, Example, Integers, Tokens
from maskwork.config.methods.embedder import ContrastiveSettings, Embedder
from maskwork.errors import UserError
from maskwork.objectives.base import Objective, ObjectiveContext
from maskwork.rows.packing import FIELD, Text, joined_documents


class SentenceModel(NamedTuple):
    """What makes a saved model an embedder."""

    embedder: Embedder
    max_length: int | None = None
    """The tokens to which it cuts a text."""
    normalises: bool = True
    unsupported: str | None = None
    """What else sentence-transformers does with it, so that its vectors there are not ours."""
    default_prompt: str = ""
    """Text put before a text that is embedded as neither a query nor a document."""

    def check_supported(self, name: str, remedy: str) -> None:
        if self.unsupported:
            raise UserError(
                f"For sentence-transformers, {name} has {self.unsupported}. That is not supported here, so its vectors "
                f"would be other ones. To use its backbone alone, {remedy}."
            )


class Contrastive(Objective):
    """Each text of a pair is a document of the row, laid out as it is when embedded alone.

    A text has one target: its first pooled token, with a hash of the text as the label. All rows of a source have
    equally many targets, so that replicas exchange vectors of one shape. A row counts once in the loss.
    """

    def __init__(self, context: ObjectiveContext, settings: ContrastiveSettings) -> None:
        self.rows, self.settings, self.length = context.rows, settings, context.length
        self.special_tokens = self.rows.special_tokens(1)
        if self.length <= self.special_tokens:
            raise UserError(f"A length of {self.length} leaves no room for a text beside its special tokens.")
        self.predictions = 2 + (settings.max_negatives or 0)
        self.window = self.predictions * self.length
        self.copies = self.window - self.length
        self._unpooled = 0, 0

    def for_source(self, prompts: tuple[str, str], most_texts: int) -> "Contrastive":
        """This objective for pairs whose texts begin with these prompts, and number up to so many."""
        fitted, settings = copy(self), self.settings
        fitted.predictions = most_texts if settings.max_negatives is None else min(most_texts, self.predictions)
        fitted._unpooled = self._not_pooled(prompts[0]), self._not_pooled(prompts[1])
        return fitted

    def _not_pooled(self, prompt: str) -> int:
        """How many leading tokens of a text with this prompt are not pooled, as sentence-transformers counts them."""
        if self.settings.pool_prompt or not prompt:
            return 0
        ids = self.rows.lay_out(*self.rows.encode([prompt])).tokens.ids
        return len(ids) - (int(ids[-1]) in self.rows.vocabulary.special)

    def longest_row(self, longest_pair: int) -> int:
        """The most tokens that a row has, if no pair's texts have more than these."""
        return min(longest_pair + self.predictions * self.special_tokens, self.predictions * self.length)

    def __call__(self, window: Text, rng: np.random.Generator) -> Example:
        """The window is one document of a corpus of pairs."""
        edges = (0, *np.flatnonzero(window.starts & FIELD).tolist(), len(window))
        return self.row([window.tokens[start:stop] for start, stop in pairwise(edges)], rng)

    def row(self, texts: Sequence[Integers], rng: np.random.Generator | None = None) -> Example:
        """`rng` chooses among the hard negatives, if there are too many."""
        if rng and len(texts) > self.predictions:
            chosen = 2 + rng.choice(len(texts) - 2, self.predictions - 2, replace=False)
            texts = [*texts[:2], *(texts[index] for index in chosen)]
        room = self.length - self.special_tokens
        laid_out = [self.rows.lay_out(*self.rows.truncate([text], room)).tokens for text in texts]
        targets, labels, start = np.zeros(self.predictions, np.int64), np.full(self.predictions, PADDING), 0
        for index, tokens in enumerate(laid_out):
            last = len(tokens.ids) - 1
            targets[index] = start + (last if self.settings.pooling == "last" else min(last, self._unpooled[index > 0]))
            labels[index], start = _hash_of(tokens.ids), start + last + 1
        decoder = Tokens(np.zeros(1, np.int64)) if self.rows.has_decoder else None
        return Example(joined_documents(laid_out), targets, labels, hidden=False, decoder=decoder, divisor=1)


def _hash_of(ids: Integers) -> int:
    """It has 56 bits, and so is never negative."""
    return int.from_bytes(hashlib.blake2b(ids.tobytes(), digest_size=7).digest())
