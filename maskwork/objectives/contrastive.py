"""Contrastive training of an embedder: a row holds a query, its document and any hard negatives."""

import hashlib
from collections.abc import Sequence
from copy import copy
from typing import Annotated, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from maskwork.batch import Example, Integers, Tokens
from maskwork.config import ObjectiveConfig, Section, validate
from maskwork.config.section import Key
from maskwork.errors import UserError
from maskwork.objectives.base import Objective, ObjectiveContext, Window
from maskwork.rows import RowFormat
from maskwork.rows.packing import FIELD, joined_documents

Pooling = Literal["mean", "first", "last"]


class Embedder(Section):
    """How a model makes one vector of a text."""

    pooling: Pooling | None = None
    """Which of the last layer's tokens give the vector. By default as in `model.init_from`; or else `last` for a causal
    model, and `mean` for any other."""
    query_prompt: Annotated[str, Key.TEXT] = ""
    """Text put before each query, such as "query: ". A source's `prefix` takes its place."""
    document_prompt: Annotated[str, Key.TEXT] = ""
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

    A text has one target: its first pooled token, with a hash of the text as the label. The row counts once.
    """

    predictions = 2

    def __init__(self, context: ObjectiveContext, settings: ContrastiveSettings) -> None:
        self.rows, self.settings, self.length = context.rows, settings, context.length
        self.special_tokens = self.rows.special_tokens(1)
        self.window = 2 * context.length
        self._unpooled = 0, 0
        if context.length <= self.special_tokens:
            raise UserError(f"data.seq_len={context.length} leaves no room for text beside its special tokens.")

    def prompted(self, prompts: tuple[str, str]) -> "Contrastive":
        """This objective for texts that begin with these prompts."""
        other = copy(self)
        other._unpooled = self.settings.unpooled(self.rows, prompts[0]), self.settings.unpooled(self.rows, prompts[1])
        return other

    def texts_in_row(self, texts: int) -> int:
        """How many of a pair's texts its row holds."""
        return texts if self.settings.max_negatives is None else min(texts, 2 + self.settings.max_negatives)

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        """The window is one document of a corpus of pairs."""
        return self.row(np.split(window.tokens, np.flatnonzero(window.starts & FIELD)), rng)

    def row(self, texts: Sequence[Integers], rng: np.random.Generator) -> Example:
        if (kept := self.texts_in_row(len(texts))) < len(texts):
            texts = [*texts[:2], *(texts[2 + index] for index in rng.choice(len(texts) - 2, kept - 2, replace=False))]
        room = self.length - self.special_tokens
        laid_out = [self.rows.lay_out(*self.rows.truncate([text], room)).tokens for text in texts]
        targets, start = [], 0
        for index, tokens in enumerate(laid_out):
            last = len(tokens.ids) - 1
            targets.append(start + (last if self.settings.pooling == "last" else min(last, self._unpooled[index > 0])))
            start += last + 1
        labels = np.array([_hash_of(tokens.ids) for tokens in laid_out])
        decoder = Tokens(np.zeros(1, np.int64)) if self.rows.has_decoder else None
        return Example(joined_documents(laid_out), np.array(targets), labels, hidden=False, decoder=decoder, divisor=1)


def _hash_of(ids: Integers) -> int:
    """It has 56 bits, and so is never negative."""
    return int.from_bytes(hashlib.blake2b(ids.tobytes(), digest_size=7).digest())
