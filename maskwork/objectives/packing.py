"""Packing documents into a row, each as it will look downstream: between its own marks, with positions from 0."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maskwork.batch import Integers, Tokens
from maskwork.errors import UserError
from maskwork.objectives.base import DOCUMENT, ObjectiveContext, Text


class PackedRow(NamedTuple):
    """The beginning of a text as a row. Its documents do not see each other."""

    tokens: Tokens
    places: Integers
    """Where the text's tokens are in the row, for as many of them as fit."""


@dataclass(frozen=True)
class DocumentPacker:
    """Makes rows of at most `length` tokens. A part of a document gets the same marks as a whole one."""

    length: int
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.room < 1:
            raise UserError(f"data.seq_len must be at least {self.marks + 1}, for a text and the marks around it.")

    @classmethod
    def of(cls, context: ObjectiveContext, closed: bool = True) -> "DocumentPacker":
        """With the marks that the model's template puts before one text and, if `closed`, after it."""
        vocabulary, model = context.vocabulary, context.model
        template = vocabulary.template[0] if vocabulary.template else model.traits.template
        names = [piece.partition(":")[0].strip("{}") for piece in template.split()]
        text = names.index("$A")

        def ids(marks: list[str]) -> tuple[int, ...]:
            return tuple(vocabulary.need(mark, f"A row of {model.family}") for mark in marks)

        return cls(context.length, ids(names[:text]), ids(names[text + 1 :]) if closed else ())

    @property
    def marks(self) -> int:
        """How many each document has."""
        return len(self.opening) + len(self.closing)

    @property
    def room(self) -> int:
        """The most text that a row holds."""
        return self.length - self.marks

    def __call__(self, text: Text) -> PackedRow:
        opens = (text.starts[: self.room] & DOCUMENT).astype(bool)
        opens[0] = True
        (firsts,) = opens.nonzero()
        # Each document moves all later text on by its marks.
        places = np.arange(len(opens)) + opens.cumsum() * self.marks - len(self.closing)
        places = places[: places.searchsorted(self.length - len(self.closing))]
        begins = places[firsts[firsts < len(places)]] - len(self.opening)
        ends = np.append(begins[1:], places[-1] + 1 + len(self.closing))
        ids = np.empty(ends[-1], np.int64)
        ids[places] = text.tokens[: len(places)]
        for index, mark in enumerate(self.opening):
            ids[begins + index] = mark
        for index, mark in enumerate(self.closing, -len(self.closing)):
            ids[ends + index] = mark
        document = np.arange(len(begins)).repeat(ends - begins)
        return PackedRow(Tokens(ids, document=document, position=np.arange(len(ids)) - begins[document]), places)
