"""Filling in the middle (Bavarian et al., 2022): next-token prediction on documents whose middle is moved last."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from maskwork.batch import Example, Integers
from maskwork.config import Section
from maskwork.errors import UserError
from maskwork.objectives.base import Objective, ObjectiveContext, Window
from maskwork.objectives.causal import NextTokenRows
from maskwork.objectives.cloze import Probability
from maskwork.rows import Vocabulary
from maskwork.rows.packing import DOCUMENT, Text
from maskwork.rows.vocabulary import HOW_TO_ADD

_MARKS = 3
_LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""


class InfillingSettings(Section):
    """The settings of `fill_in_the_middle`."""

    fim_rate: Probability = 0.5
    """Share of the documents whose middle is moved to the end."""
    spm_rate: Probability = 0.5
    """Share of those in which the suffix comes before the prefix."""


class TextCutter:
    """Cuts a text's tokens in three.

    Where the tokenizer spells any piece of a text exactly, the cuts are between characters and the parts are tokenised
    anew, which teaches finishing half a token. Others would put a space at a cut, so theirs are between tokens.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        parts = ("inter", "esting, ", " and\n")
        self.by_character = vocabulary.decode(np.concatenate(list(map(vocabulary.encode, parts)))) == "".join(parts)

    def __call__(self, tokens: Integers, shares: list[float]) -> list[Integers]:
        """The prefix, middle and suffix. The two `shares`, in rising order, say how far along the cuts are."""
        if not self.by_character:
            return np.split(tokens, [int(share * (len(tokens) + 1)) for share in shares])
        start, stop = self._whole_characters(tokens)
        text = self.vocabulary.decode(tokens[start:stop])
        cuts = (0, *(int(share * (len(text) + 1)) for share in shares), len(text))
        prefix, middle, suffix = (self.vocabulary.encode(text[first:last]) for first, last in pairwise(cuts))
        return [np.concatenate((tokens[:start], prefix)), middle, np.concatenate((suffix, tokens[stop:]))]

    def _whole_characters(self, tokens: Integers) -> tuple[int, int]:
        """The range that is left without the tokens of a character that the window has cut, at either end."""
        decode, start, stop = self.vocabulary.decode, 0, len(tokens)
        while start < stop and decode(tokens[start : start + _LONGEST_CHARACTER]).startswith("\ufffd"):
            start += 1
        while start < stop and decode(tokens[max(start, stop - _LONGEST_CHARACTER) : stop]).endswith("\ufffd"):
            stop -= 1
        return start, stop


class FillInTheMiddle(Objective):
    """Reorders some of a row's documents. Each is shortened until it fits, and the rest of it is read next."""

    shortest_window = 2

    def __init__(self, context: ObjectiveContext, settings: InfillingSettings) -> None:
        self.settings, self.rows = settings, NextTokenRows(context, "fill_in_the_middle")
        self.window, self.predictions = self.rows.packer.room + 1, context.length
        self.packing = self.rows.packer.packing
        if not context.vocabulary.fim:
            raise UserError(
                "fill_in_the_middle needs the tokens <fim_prefix>, <fim_suffix> and <fim_middle>, which this tokenizer "
                f"lacks. {HOW_TO_ADD}"
            )
        if context.length <= self.rows.packer.special_tokens + _MARKS:
            raise UserError(
                f"fill_in_the_middle needs data.seq_len of at least {self.rows.packer.special_tokens + _MARKS + 1}."
            )
        self.marks = np.array(context.vocabulary.fim)
        if not context.estimating:
            self.cut = TextCutter(context.vocabulary)

    def __call__(self, window: Window, rng: np.random.Generator) -> Example:
        packer, last = self.rows.packer, len(window) - 1
        ends = np.append(np.flatnonzero(window.starts[1:] & DOCUMENT) + 1, last)
        pieces, read, room = [], 0, packer.length - packer.special_tokens
        opening = window.starts[0]  # What starts at the next piece.
        while room > 0 and read < last:
            text = window.tokens[read : min(ends[ends.searchsorted(read, "right")], read + room)].astype(np.int64)
            reordered = self._reordered(text, room, rng)
            ids, used = reordered or (text, len(text))
            pieces.append(_piece(ids, opening))
            read, room = read + used, room - len(ids) - packer.special_tokens
            # A middle ends where its suffix begins, even if the document goes on.
            opening = DOCUMENT if reordered else window.starts[read]
        example = self.rows(Text.joined([*pieces, _piece(window.tokens[read : read + 1], opening)]))
        return replace(example, hidden=example.hidden & ~np.isin(example.labels, self.marks), consumed=read)

    def _reordered(self, text: Integers, room: int, rng: np.random.Generator) -> tuple[Integers, int] | None:
        """At most `room` ids for the beginning of the text, and how much of it they hold. None if it stays as it is."""
        coin, order, *shares = rng.random(4).tolist()
        if coin >= self.settings.fim_rate:
            return None
        before_prefix, before_suffix, before_middle = self.marks[:, None]
        used = min(len(text), room - _MARKS)
        while used > 0:
            prefix, middle, suffix = self.cut(text[:used], sorted(shares))
            if order < self.settings.spm_rate:
                ids = np.concatenate((before_prefix, before_suffix, suffix, before_middle, prefix, middle))
            else:
                ids = np.concatenate((before_prefix, prefix, before_suffix, suffix, before_middle, middle))
            if len(ids) <= room:
                return ids, used
            used -= len(ids) - room
        return None


def _piece(ids: Integers, opening: int) -> Text:
    starts = np.zeros(len(ids), np.uint8)
    starts[0] = opening
    return Text(ids, starts)
