"""Contrastive training of an embedder: a row holds a query, its document and any hard negatives."""

import hashlib
from collections.abc import Sequence
from copy import copy
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from maskwork.batch import PADDING, Example, Integers, Tokens
from maskwork.config import ObjectiveConfig, Section, validate
from maskwork.errors import UserError
from maskwork.objectives.base import Objective, ObjectiveContext
from maskwork.rows import RowFormat
from maskwork.rows.packing import FIELD, Text, joined_documents

Pooling = Literal["mean", "first", "last"]


class Embedder(Section):
    """How a model makes one vector of a text."""

    pooling: Pooling | None = None
    """Which of the last layer's tokens give the vector. By default as in `model.init_from`; or else `last` for a causal
    model, and `mean` for any other."""
    query_prompt: str = ""
    """Text put before each query, such as "query: ". A source's `prefix` takes its place."""
    document_prompt: str = ""
    """Text put before each document and hard negative."""
    pool_prompt: bool = True
    """Whether the prompt's tokens are pooled too."""

    @property
    def prompts(self) -> tuple[str, str]:
        return self.query_prompt, self.document_prompt

    def unpooled(self, rows: RowFormat, prompt: str) -> int:
        """How many leading tokens of a text with this prompt are not pooled, as sentence-transformers counts them."""
        if self.pool_prompt or not prompt:
            return 0
        ids = rows.lay_out(*rows.encode([prompt])).tokens.ids
        return len(ids) - (int(ids[-1]) in rows.vocabulary.special)


class SentenceModel(NamedTuple):
    """What makes a saved model an embedder."""

    embedder: Embedder
    max_length: int | None = None
    """The tokens to which it cuts a text."""
    normalises: bool = True
    unsupported: str | None = None
    """What else sentence-transformers does with it, so that its vectors there are not ours."""

    def check_supported(self, name: str, remedy: str) -> None:
        if self.unsupported:
            raise UserError(
                f"For sentence-transformers, {name} has {self.unsupported}. That is not supported here, so its vectors "
                f"would be other ones. To use its backbone alone, {remedy}."
            )


class ContrastiveSettings(Embedder):
    """The settings of `contrastive`."""

    scale: PositiveFloat = 20
    """What cosines are multiplied by: one over the temperature."""
    sizes: tuple[PositiveInt, ...] = ()
    """Nested sizes (Matryoshka): the losses of the vectors cut to each of these widths are added. By default only the
    whole vector has one."""
    max_negatives: NonNegativeInt | None = None
    """The most hard negatives of a pair. Of more, a random choice is taken each time. By default all are."""
    mask_duplicates: bool = True
    """A query's negatives leave out copies of it and of its document, and the documents of its copies."""

    @classmethod
    def of(cls, objective: ObjectiveConfig) -> "ContrastiveSettings":
        return validate(cls, objective.model_extra or {}, "objective")

    @property
    def embedder(self) -> Embedder:
        return Embedder(**self.model_dump(include=set(Embedder.model_fields)))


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
        fitted._unpooled = settings.unpooled(self.rows, prompts[0]), settings.unpooled(self.rows, prompts[1])
        return fitted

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
