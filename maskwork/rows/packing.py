"""Putting several documents in one row: apart, each as it will look downstream, or together, with separators."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maskwork.batch import Integers, Tokens
from maskwork.errors import UserError

# Bits of `Text.starts`. A document's first token also starts a sentence, and a sentence's a word.
WORD = 1
SENTENCE = 2
DOCUMENT = 4
BREAK = 8
"""The token before this one comes from elsewhere in the corpus. Such a token also starts a document."""
REPLY = 16
PROMPT = 32
"""Each token of a chat has one of these two. Only an objective that asks for them sees them."""
CHAT = REPLY | PROMPT
FIELD = 64
"""In a corpus of pairs, whose documents each hold a query and further texts: such a further text starts here."""


@dataclass(frozen=True)
class Text:
    """Corpus tokens, with what starts at each."""

    tokens: Integers
    starts: NDArray[np.uint8]

    def __len__(self) -> int:
        return len(self.tokens)

    @staticmethod
    def joined(parts: Sequence["Text"]) -> "Text":
        return Text(np.concatenate([part.tokens for part in parts]), np.concatenate([part.starts for part in parts]))

    def cut(self, start: int, stop: int) -> "Text":
        return Text(self.tokens[start:stop], self.starts[start:stop])

    def widened(self) -> "Text":
        """With tokens of 64 bits, as examples have them. A stored block's are narrower."""
        return Text(self.tokens.astype(np.int64, copy=False), self.starts)

    def mirrored(self, first: int = WORD) -> "Text":
        """The text from right to left, where a word starts at its last token. `first` is what starts at its own."""
        starts = np.empty_like(self.starts)
        starts[:1] = first
        starts[1:] = self.starts[:0:-1]
        return Text(self.tokens[::-1], starts)


class Packing(NamedTuple):
    """How much text an objective's rows take. Scoring uses it to cut no document that fits in a row."""

    room: int
    """Tokens of text in a row that lies within one document. The window may look further."""
    special_tokens: int
    """Tokens that each document adds to its row."""
    first_room: int
    """As `room`, for the row that opens a document."""


class PackedRow(NamedTuple):
    """The beginning of a text as a row. Its documents do not see each other, and their positions count from 0."""

    tokens: Tokens
    places: Integers
    """Where the text's tokens are in the row, for as many of them as fit."""
    end_places: Integers
    """Where the packer's `end` tokens are."""


@dataclass(frozen=True)
class DocumentPacker:
    """Makes rows of at most `length` tokens.

    Any part of a document lies between `opening` and `closing`. Within those, `start` goes only before a document's
    very first token, and `end` after its very last.
    """

    length: int
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()
    start: int | None = None
    end: int | None = None

    def __post_init__(self) -> None:
        if self.length <= self.special_tokens:
            raise UserError(
                f"data.seq_len must be at least {self.special_tokens + 1}, for a text and the tokens around it."
            )

    @property
    def special_tokens(self) -> int:
        """How many a whole document has."""
        return len(self.opening) + len(self.closing) + (self.start is not None) + (self.end is not None)

    @property
    def room(self) -> int:
        """The most text that a row holds."""
        return self.length - len(self.opening) - len(self.closing)

    @property
    def packing(self) -> Packing:
        return Packing(self.room, self.special_tokens, first_room=self.room - (self.start is not None))

    def __call__(self, text: Text, ends: bool) -> PackedRow:
        """`ends` says whether a document ends with the text."""
        firsts = [0, *((text.starts[1:] & DOCUMENT).nonzero()[0] + 1).tolist()]
        begins = [flags & (DOCUMENT | BREAK) == DOCUMENT for flags in text.starts[firsts].tolist()]
        ids, is_text = np.empty(self.length, np.int64), np.zeros(self.length, np.bool_)
        bounds, end_places = [0], []
        for first, stop, begun, ended in zip(
            firsts, [*firsts[1:], len(text)], begins, [*begins[1:], ends], strict=True
        ):
            before = (*self.opening, self.start) if begun and self.start is not None else self.opening
            at = bounds[-1] + len(before)
            free, size, after = self.length - at - len(self.closing), stop - first, self.closing
            if ended and self.end is not None:
                if size < free:
                    after = (self.end, *after)
                    end_places.append(at + size)
                else:
                    size -= 1  # The end token follows the last token into the next row.
            if (size := min(size, free)) < 1:
                break
            ids[bounds[-1] : at], ids[at + size : at + size + len(after)] = before, after
            ids[at : at + size], is_text[at : at + size] = text.tokens[first : first + size], True
            bounds.append(at + size + len(after))
            if first + size < stop:
                break
        edges = np.array(bounds)
        document = np.arange(len(edges) - 1).repeat(edges[1:] - edges[:-1])
        tokens = Tokens(ids[: bounds[-1]], document=document, position=np.arange(bounds[-1]) - edges[document])
        return PackedRow(tokens, is_text.nonzero()[0], np.array(end_places, np.int64))


def separated(text: Text, separator: int, size: int, leading: bool = False) -> Text:
    """At most `size` tokens of the text, with a separator between documents that will see each other.

    With `leading`, one also goes before a document that opens the text, as the model remembers the one before.
    """
    opens = (text.starts & DOCUMENT).astype(bool)
    opens[0] &= leading
    if not opens.any():
        return text.cut(0, size)
    places = np.arange(len(text)) + opens.cumsum()
    tokens, starts = np.full(places[-1] + 1, separator), np.full(places[-1] + 1, WORD, np.uint8)
    tokens[places], starts[places] = text.tokens, text.starts
    return Text(tokens[:size], starts[:size])


def text_tokens(tokens: Integers, separator: int) -> int:
    """How far a lane moves on for these tokens of a `separated` text. A corpus holds no special tokens."""
    return max(1, int(np.count_nonzero(tokens != separator)))


def joined_documents(parts: Sequence[Tokens]) -> Tokens:
    """One sequence in which each part is a document, so that none sees another."""
    ids = np.concatenate([part.ids for part in parts])
    rank, document, segment, position = np.empty((4, len(ids)), np.int64)
    start = 0
    for number, part in enumerate(parts):
        span = slice(start, start := start + len(part.ids))
        rank[span], document[span], segment[span] = part.rank, number, part.segment
        position[span] = np.arange(len(part.ids))
    return Tokens(ids, rank=rank, document=document, segment=segment, position=position)
